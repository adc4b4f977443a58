"""The peers of a federation, their addresses, and the settings that they must agree on."""

import ipaddress
import json
import re
from typing import Any, NamedTuple

from p2p_gnb.config.keys import format_key
from p2p_gnb.config.settings import SHARED
from p2p_gnb.errors import InputError
from p2p_gnb.util.sodium import derive
from p2p_gnb.util.text import trimmed, without_marks

SITE = "site"
ANALYST = "analyst"

MIN_MEMBERS = 2
LONGEST_SILENCE_S = 600.0  # time enough to restart a node, or its machine
WORKING_TIMEOUTS = 100  # a peer that is still working is waited for this many times the timeout

_MIN_LINK_TIMEOUT_S = 1.0
_MAX_LINK_TIMEOUT_S = 15.0

_NAME = re.compile(r"\w(?:[\w .-]{0,62}\w)?")
_RESERVED_NAMES = ("previous", "peers.yaml")  # these sit beside the folders that names are given to
_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):([0-9]{1,5})")


class Address(NamedTuple):
    """A TCP host and port. The host is a name, or an IPv4 or IPv6 address."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse HOST:PORT, or raise a ValueError such as "does not have a valid host"."""
        match = _ADDRESS.fullmatch(text.strip().lower().removeprefix("tcp://"))
        if not match or not 0 < int(match[3]) < 65536:
            raise ValueError('is not HOST:PORT, such as clinic.example.org:5555 or "[::1]:5555"')
        try:
            host = str(ipaddress.IPv6Address(match[1])) if match[1] else match[2]
            _encoded(host)
        except ValueError:
            raise ValueError("does not have a valid host") from None
        return cls(host, int(match[3]))

    @classmethod
    def parse_dialled(cls, text: str) -> "Address":
        """Parse an address that other sites will connect to, which cannot be a wildcard."""
        address = cls.parse(text)
        if address.host in ("0.0.0.0", "::"):
            raise ValueError("cannot be dialled: give the name or address that other sites use")
        return address

    @property
    def to_resolve(self) -> tuple[bytes, int]:
        """The host and port in the form that the socket module takes."""
        return _encoded(self.host), self.port

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, or None if it is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        ip = self.ip
        return ip.is_loopback if ip else self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _encoded(host: str) -> bytes:
    return host.encode() if host.isascii() else host.encode("idna")  # a codec that is slow to load


class Peer(NamedTuple):
    """One entry of `peers`.

    A peer without an address only dials out. A relay holds no data: it only forwards messages. An
    analyst holds none either, but proposes studies to a standing federation and gets their results.
    """

    name: str
    public_key: bytes
    address: Address | None = None
    relay: bool = False
    analyst: bool = False

    @property
    def is_site(self) -> bool:
        """Whether this peer holds data."""
        return not (self.relay or self.analyst)

    @property
    def role(self) -> str:
        if self.is_site:
            return SITE
        return "relay" if self.relay else ANALYST


class Federation(NamedTuple):
    """The peers, in ring order, and all that they have agreed in `peers.yaml`.

    `quorum` is the fewest sites that may go ahead without the rest, and None means every site.
    `settings` are the sections that shape the totals, as plain data with every default spelt out.
    Unless it `awaits_all`, a quorum goes ahead without waiting out the timeout for absent sites.
    """

    peers: tuple[Peer, ...]
    settings: dict[str, Any]
    name: str = ""
    quorum: int | None = None
    timeout_s: float = 600.0
    awaits_all: bool = True

    @property
    def sites(self) -> list[Peer]:
        """The peers that hold data."""
        return [peer for peer in self.peers if peer.is_site]

    @property
    def silence_s(self) -> float:
        """How long a member may be silent before it counts as lost.

        It is capped, because a long `timeout` is meant for sites that have yet to arrive.
        """
        return min(self.timeout_s, LONGEST_SILENCE_S)

    @property
    def longest_wait_s(self) -> float:
        """How long any one wait may last, even if the other peers report that they are working."""
        return WORKING_TIMEOUTS * self.timeout_s

    @property
    def link_timeout_s(self) -> float:
        """How long a link stays open after the process at its other end stops responding."""
        return min(max(self.timeout_s / 2, _MIN_LINK_TIMEOUT_S), _MAX_LINK_TIMEOUT_S)

    @property
    def tolerated_losses(self) -> int:
        """How many times a run may start again without a member that it has lost.

        Subtracting the sums with and without it would show that member's totals, so this is 0
        unless the sites have agreed to `site_totals: shared`.
        """
        shared = self.settings.get("privacy", {}).get("site_totals") == SHARED
        return len(self.sites) - self.quorum if shared and self.quorum else 0

    def section_digests(self) -> dict[str, bytes]:
        """Return a digest of each section that all peers must agree on, by its key.

        The file's layout, the addresses and the timeout are left out, and so may differ.
        """
        peers = [
            [peer.name, peer.public_key.hex(), ANALYST if peer.analyst else peer.relay]
            for peer in self.peers
        ]
        sections = {
            "federation": self.name,
            "peers": peers,
            "quorum": self.quorum,
            **self.settings,
        }
        return {k: derive("section", json.dumps(value).encode()) for k, value in sections.items()}

    def peer_with(self, public_key: bytes) -> Peer:
        """Return the peer that has this public key, which is the site's own."""
        for peer in self.peers:
            if peer.public_key == public_key:
                return peer
        raise InputError(
            "this site's key is not listed in peers.yaml",
            f"put `public_key: {format_key(public_key)}` in this site's entry, at every site",
        )

    def dial_order(self, me: Peer) -> list[Peer]:
        """Return the other peers that have an address, in ring order from the one after `me`."""
        index = self.peers.index(me)
        return [peer for peer in self.peers[index + 1 :] + self.peers[:index] if peer.address]


def parse_name(text: str) -> str:
    """Return the name of a peer or an analysis, if it is also fit to name a folder."""
    text = trimmed(text)
    if not _NAME.fullmatch(without_marks(text)):
        raise ValueError(
            "may hold up to 64 letters and digits, with spaces, dots and hyphens between them"
        )
    if text.lower() in _RESERVED_NAMES:
        raise ValueError("is reserved")
    return text
