"""Probit regression, defined outside the package. Its entry in `FAMILIES` is all it needs."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri

from p2p_gnb.analyses.regression.families import Binomial


class ProbitLoss(NamedTuple):
    event: int

    def loss_and_slopes(self, scores, batch):
        sign = np.where(batch.labels == self.event, 1, -1)
        return -log_ndtr(sign * scores), -sign * mills_ratio(sign * scores)

    def curvatures(self, scores, batch):
        z = np.where(batch.labels == self.event, scores, -scores)
        return mills_ratio(z) * (mills_ratio(z) + z)


def mills_ratio(z):
    return np.exp(-z * z / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)


class Probit(Binomial):
    title, ratio, estimator = "Probit regression for the chance", "", ""

    def loss(self, terms, summary):
        super().loss(terms, summary)
        self.start = round(ndtri(summary.rows[terms.schema.event] / self.rows), 9)  # on any CPU
        return ProbitLoss(terms.schema.event)

    @staticmethod
    def predicted(linear):
        return log_ndtr(linear) - log_ndtr(-linear)
