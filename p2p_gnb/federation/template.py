"""The commented `peers.yaml` that `init` prints."""

from collections.abc import Iterable, Mapping

from p2p_gnb.federation.schema_section import plain_schema
from p2p_gnb.federation.writing import flow
from p2p_gnb.schema import Schema
from p2p_gnb.text import printable

_HEAD = """\
# A draft made from one site's table. Every site will see the names and values listed here, so
# read it before you share it. Add any classes and categories that only other sites have.
"""
_TAIL = """
model:
  kind: naive-bayes

evaluation:
  holdout: 0.3    # the share of its rows that a site tests on, if it has no --test table

privacy:
  min_count: 3    # stop rather than release a mean over fewer rows than this

timeout: 10m      # how long to wait for the others, at each wait

# Each site runs `p2p-gnb keygen NAME --address HOST:PORT` and sends the entry that it prints.
# Paste the entries below. Their order is the ring.
peers:
"""


def commented(schema: Schema, notes: Iterable[str], remarks: Mapping[str, str]) -> str:
    lines = [_HEAD, *(f"# Note: {printable(note)}." for note in notes), "schema:"]
    plain = plain_schema(schema)
    features = plain.pop("features")
    lines += [f"  {key}: {flow(value)}" for key, value in plain.items()]
    lines.append("  features:       # a bare name is a number")
    for column, feature in zip(schema.features, features, strict=True):
        remark = f"    # {remarks[column.name]}" if column.name in remarks else ""
        lines.append(f"    - {flow(feature)}{remark}")
    return "\n".join([*lines, _TAIL])
