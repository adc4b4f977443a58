"""Questions about another peer, answered from the records that this one holds."""

from p2p_gnb.ring.protocol.gossip import Gossip
from p2p_gnb.ring.protocol.records import (
    B,
    Confirmation,
    Finish,
    Hello,
    Proposal,
    Rank,
    Record,
    Stop,
)


def said(gossip: Gossip, kind: type[B], name: str, number: int) -> B | None:
    """Return the peer's latest record of a kind, if made under the hello with that number."""
    record = gossip.held(kind).get(name)
    return record.body if record and record.number == number else None


def has_ended(gossip: Gossip, name: str, number: int) -> bool:
    return bool(said(gossip, Finish, name, number) or said(gossip, Stop, name, number))


def has_restarted(gossip: Gossip, name: str, number: int) -> bool:
    hello = gossip.held(Hello).get(name)
    return hello is not None and hello.number > number


def has_confirmed_higher(gossip: Gossip, name: str, number: int, rank: Rank) -> bool:
    confirmation = said(gossip, Confirmation, name, number)
    return confirmation is not None and rank_confirmed(confirmation) > rank


def rank_confirmed(confirmation: Confirmation) -> Rank:
    """A higher number wins, and then the proposer earlier in the ring."""
    return confirmation.number, -confirmation.position


def confirmation_of(gossip: Gossip, proposal: Record[Proposal]) -> Confirmation:
    position = list(gossip.names.values()).index(proposal.author)
    return Confirmation(proposal.digest, proposal.body.number, position)


def seated(gossip: Gossip, proposal: Proposal) -> dict[str, int]:
    """Return the names of a proposal's members, each with the number of its hello."""
    return {gossip.names.get(seat.member, ""): seat.number for seat in proposal.seats}


def unconfirmed(gossip: Gossip, members: dict[str, int], run: bytes) -> list[str]:
    held = gossip.held(Confirmation)
    return [name for name in members if name not in held or held[name].body.run != run]
