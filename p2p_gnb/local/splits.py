"""Dealing one table's rows out to peers."""

import math
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Ints


class Split(NamedTuple):
    kind: str = "even"
    alpha: float = 0.0
    column: str = ""

    @classmethod
    def parse(cls, text: str) -> "Split":
        kind, _, detail = text.partition(":")
        if kind in ("even", "by-class") and not detail:
            return cls(kind)
        if kind == "column" and detail:
            return cls(kind, column=detail)
        if kind == "dirichlet":
            try:
                alpha = float(detail)
            except ValueError:
                alpha = math.nan
            if not 1e-3 <= alpha <= 1e6:
                raise ValueError("needs an ALPHA from 0.001 to 1000000, as in dirichlet:0.5")
            return cls(kind, alpha)
        raise ValueError("is not even, by-class, dirichlet:ALPHA or column:NAME")

    @property
    def is_by_class(self) -> bool:
        return self.kind in ("by-class", "dirichlet")

    def owners(self, labels: Ints, classes: int, peers: int, seed: int) -> Ints:
        """Return each row's peer. With one seed, training and test rows are skewed alike."""
        rng = np.random.default_rng(seed)
        shares = rng.dirichlet([self.alpha] * peers, classes) if self.alpha else None
        order = rng.permutation(len(labels))
        owners = np.empty(len(labels), np.int64)
        owners[order] = np.arange(len(labels)) % peers
        if not self.is_by_class:
            return owners
        for label in range(classes):
            rows = order[labels[order] == label]
            if shares is None:  # whole classes; where peers outnumber them, several share one
                holders = np.arange(label % peers, peers, classes if classes < peers else peers)
                owners[rows] = holders[np.arange(len(rows)) % len(holders)]
            else:
                places = (np.arange(len(rows)) + 0.5) / max(len(rows), 1)
                owners[rows] = np.searchsorted(np.cumsum(shares[label])[:-1], places)
        return owners
