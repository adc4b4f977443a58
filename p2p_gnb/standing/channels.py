"""Channels: the ring messages of several runs over the same links, kept apart by study.

A peer has an *endpoint* in every channel that some peer is using. That is its own ring machine if
it is running that study, and otherwise the ring's gossip alone, which only forwards. So the ring
sees just what it sees under `node`: links that come and go, and relays.

Each endpoint has a random *token*, and a peer tells its neighbours its tokens. A message carries
the token of the endpoint that it is for. When an endpoint is replaced, its links therefore seem to
drop and come back, and messages for the old one are lost, just as if the peer had restarted.

A neighbour that runs `node` knows nothing of this. Its link belongs to the channel `PLAIN`.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from p2p_gnb.config.peers import Federation
from p2p_gnb.ring.protocol.gossip import Gossip, LinkId, Send
from p2p_gnb.ring.protocol.records import Malformed, decode_typed, encode
from p2p_gnb.ring.protocol.signer import Entropy, patience_s

PLAIN = b""

# The first byte of a message.
TOKENS = b"C"
RING = b"R"

_TOKEN_BYTES = 8


class ChannelLink(NamedTuple):
    """One channel's share of a link, to the far end's endpoint that has this `token`."""

    link: LinkId
    peer: str
    token: bytes


class Endpoint(Protocol):
    """What takes in one channel's messages at this peer."""

    def link_up(self, link: ChannelLink, peer: str, /) -> None: ...

    def link_down(self, link: ChannelLink, /) -> None: ...

    def receive(self, link: ChannelLink, data: bytes, /) -> object: ...


class ChannelToken(NamedTuple):
    """The token of the sender's endpoint in the channel of one study."""

    channel: bytes
    token: bytes


class _Tokens(NamedTuple):
    tokens: tuple[ChannelToken, ...]


class _FarEnd:
    def __init__(self, peer: str, is_serving: bool) -> None:
        self.peer = peer
        self.is_serving = is_serving
        self.tokens = {} if is_serving else {PLAIN: b""}
        self.is_told = False  # whether it has been sent this peer's present tokens


class _OpenChannel(NamedTuple):
    endpoint: Endpoint
    token: bytes
    links: dict[LinkId, ChannelLink]


class Channels:
    """This peer's open channels, and what they have yet to send."""

    def __init__(self, federation: Federation, name: str, entropy: Entropy) -> None:
        self._federation = federation
        self._name = name
        self._entropy = entropy
        self._far_ends: dict[LinkId, _FarEnd] = {}
        self._open: dict[bytes, _OpenChannel] = {}
        self._forwarders: dict[bytes, Gossip] = {}
        self._sends: list[Send] = []

    @property
    def has_plain_links(self) -> bool:
        return not all(far.is_serving for far in self._far_ends.values())

    @property
    def is_forwarding(self) -> bool:
        return bool(self._forwarders)

    def link_up(self, link_id: LinkId, peer: str, is_serving: bool) -> None:
        self._far_ends[link_id] = _FarEnd(peer, is_serving)
        if not is_serving:  # now, since its first message may come before the next step
            self._forward(PLAIN)
        self._connect(link_id)

    def link_down(self, link_id: LinkId) -> None:
        self._far_ends[link_id].tokens = {}
        self._connect(link_id)
        del self._far_ends[link_id]

    def _connect(self, link_id: LinkId) -> None:
        """Tell each endpoint if its share of this link has come up, gone down or been replaced."""
        far = self._far_ends[link_id]
        for channel, (endpoint, _, links) in self._open.items():
            token = far.tokens.get(channel)
            if link_id in links and links[link_id].token != token:
                endpoint.link_down(links.pop(link_id))
            if link_id not in links and token is not None:
                links[link_id] = ChannelLink(link_id, far.peer, token)
                endpoint.link_up(links[link_id], far.peer)

    def receive(self, link_id: LinkId, data: bytes) -> None:
        far = self._far_ends[link_id]
        if not far.is_serving:
            if PLAIN in self._open:
                self._deliver(self._open[PLAIN], link_id, data)
        elif data[:1] == RING:
            for channel in self._open.values():
                if channel.token == data[1 : 1 + _TOKEN_BYTES]:
                    self._deliver(channel, link_id, data[1 + _TOKEN_BYTES :])
        elif data[:1] == TOKENS:
            with suppress(Malformed):
                far.tokens = dict(decode_typed(_Tokens, data[1:]).tokens)
                self._connect(link_id)

    def _deliver(self, channel: _OpenChannel, link_id: LinkId, data: bytes) -> None:
        if link := channel.links.get(link_id):
            channel.endpoint.receive(link, data)

    def open(self, channel: bytes, endpoint: Endpoint) -> None:
        """Give a channel to this endpoint, in place of any other."""
        self.close(channel)
        self._open[channel] = _OpenChannel(endpoint, self._entropy(_TOKEN_BYTES), {})
        for link_id in self._far_ends:
            self._connect(link_id)

    def close(self, channel: bytes) -> None:
        self._open.pop(channel, None)
        self._forwarders.pop(channel, None)
        self.tell_again()

    def forward_only(self, channels: Collection[bytes]) -> None:
        """Forward in these channels, if they have no endpoint yet, and in no others."""
        for channel in list(self._forwarders):
            if channel not in channels:
                self.close(channel)
        for channel in channels:
            self._forward(channel)

    def _forward(self, channel: bytes) -> None:
        if channel not in self._open:
            gossip = Gossip(self._federation, self._name, patience_s(self._federation))
            self.open(channel, gossip)
            self._forwarders[channel] = gossip

    def tell_again(self) -> None:
        for far in self._far_ends.values():
            far.is_told = False

    def send(self, link: ChannelLink, data: bytes) -> None:
        if far := self._far_ends.get(link.link):
            self._tell(link.link, far)  # first, or the far end would not know the sender
            self._sends.append(
                Send(link.link, RING + link.token + data if far.is_serving else data)
            )

    def _tell(self, link_id: LinkId, far: _FarEnd) -> None:
        if far.is_serving and not far.is_told:
            far.is_told = True
            tokens = tuple(ChannelToken(name, each.token) for name, each in self._open.items())
            self._sends.append(Send(link_id, TOKENS + encode(_Tokens(tokens))))

    def flush(self, now: float) -> Iterator[Send]:
        """Yield the messages that are now due, in the order in which they must be sent."""
        for gossip in self._forwarders.values():
            for link, data in gossip.flush(now):
                assert isinstance(link, ChannelLink)
                self.send(link, data)
        for link_id, far in self._far_ends.items():
            self._tell(link_id, far)
        yield from self._sends
        self._sends = []
