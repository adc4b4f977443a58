"""The contents of `peers.yaml` as checked values."""

import ipaddress
import math
import re
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.federation.keys import format_key
from p2p_gnb.schema import Schema

MIN_MEMBERS = 2
MAX_PEERS = 256
MAX_DURATION_S = 30 * 86400

_NAME = re.compile(r"\w(?:[\w .-]{0,62}\w)?")
_RESERVED_NAMES = ("previous", "peers.yaml")  # they stand beside the peers' folders in `local`
_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):([0-9]{1,5})")
_UNITS_S = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(ms|sec|min|s|m|h|d) *")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip().lower().removeprefix("tcp://"))
        if not match or not 0 < int(match[3]) < 65536:
            raise ValueError('is not HOST:PORT, such as clinic.example.org:5555 or "[::1]:5555"')
        try:
            host = str(ipaddress.IPv6Address(match[1])) if match[1] else match[2]
            host.encode("idna")
        except ValueError:
            raise ValueError("does not have a valid host") from None
        return cls(host, int(match[3]))

    @classmethod
    def parse_dialled(cls, text: str) -> "Address":
        if (address := cls.parse(text)).host in ("0.0.0.0", "::"):
            raise ValueError("cannot be dialled: give the name or address that other sites use")
        return address

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Peer(NamedTuple):
    """A peer without an address only dials out. A relay forwards and is never a member."""

    name: str
    public_key: bytes
    address: Address | None = None
    relay: bool = False


class NaiveBayesSettings(NamedTuple):
    var_smoothing: float = 1e-9
    alpha: float = 1.0
    priors: tuple[float, ...] | None = None
    kind: str = "naive-bayes"


class LogisticSettings(NamedTuple):
    """`max_time` is in seconds."""

    C: float = 1.0
    averaging: str = "gradients"
    tol: float = 1e-10
    max_rounds: int = 1000
    max_time: float | None = None
    kind: str = "logistic"


ModelSettings = NaiveBayesSettings | LogisticSettings


class Evaluation(NamedTuple):
    """With `folds`, nothing is held out."""

    holdout: float = 0.3
    seed: int = 0
    folds: int | None = None


class Privacy(NamedTuple):
    min_count: int | None = None
    epsilon: float | None = None
    delta: float = 1e-6
    budget: float | None = None


class Federation(NamedTuple):
    """`peers` is in ring order. A `quorum` of None means every site."""

    peers: tuple[Peer, ...]
    schema: Schema
    name: str = ""
    quorum: int | None = None
    timeout_s: float = 600.0
    model: ModelSettings = NaiveBayesSettings()
    evaluation: Evaluation = Evaluation()
    privacy: Privacy = Privacy()

    @property
    def is_iterative(self) -> bool:
        """Whether training goes over the rows again in every round."""
        return isinstance(self.model, LogisticSettings)

    @property
    def releases_metrics(self) -> bool:
        """A private run that holds nothing out spends its whole budget on the model."""
        return not self.privacy.epsilon or bool(self.evaluation.holdout or self.evaluation.folds)

    @property
    def sites(self) -> list[Peer]:
        """The peers that hold data."""
        return [peer for peer in self.peers if not peer.relay]

    def peer_with(self, public_key: bytes) -> Peer:
        for peer in self.peers:
            if peer.public_key == public_key:
                return peer
        raise InputError(
            "this key is not listed in peers.yaml",
            f"put `public_key: {format_key(public_key)}` in this site's entry, at every site",
        )

    def dial_order(self, me: Peer) -> list[Peer]:
        """The peers that `me` may dial, nearest first."""
        place = self.peers.index(me)
        return [peer for peer in self.peers[place + 1 :] + self.peers[:place] if peer.address]


def parse_name(text: str) -> str:
    """Check a peer's name, which also names its files and folders."""
    if not _NAME.fullmatch(text):
        raise ValueError(
            "may hold up to 64 letters and digits, with spaces, dots and hyphens between them"
        )
    if text.lower() in _RESERVED_NAMES:
        raise ValueError("is reserved")
    return text


def parse_duration(text: str) -> float:
    """Return the seconds in `90s`, `10m` or `1h30m`. A bare number is seconds."""
    text = text.strip().lower()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    if not text or len(text) > 40 or _DURATION.sub("", text):
        raise ValueError("is not a duration, such as 30s, 10m or 2h")
    seconds = math.fsum(float(size) * _UNITS_S[unit] for size, unit in _DURATION.findall(text))
    if not 0.001 <= seconds <= MAX_DURATION_S:
        raise ValueError("must be more than zero and at most 30 days")
    return seconds
