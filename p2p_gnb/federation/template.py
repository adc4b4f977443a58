"""The commented `peers.yaml` that `init` prints."""

from collections.abc import Iterable, Mapping

from p2p_gnb.federation.config import STUDY_FOLDS, Config
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Schema
from p2p_gnb.federation.schema_section import plain_schema
from p2p_gnb.federation.yaml_text import block
from p2p_gnb.text import printable

_HEAD = """\
# A draft made from one site's table. Every site will see the names and values listed here, so
# read it before you share it. Add any classes and categories that only other sites have.
"""
_EVALUATIONS = {
    "model": "holdout: 0.3    # the share of a site's rows to test on, unless it gives --test",
    "study": f"folds: {STUDY_FOLDS}        # each row is tested by a model that has not seen it",
}
_TAIL = """
privacy:
  min_count: 3    # the default: no total may describe fewer people than this

timeout: 10m      # how long to wait for the others to arrive

# Each site runs `p2p-gnb keygen NAME --address HOST:PORT` and sends the entry that it prints.
# Paste the entries below. Their order is the ring.
peers:
"""


def commented(
    schema: Schema, config: Config, tests: bool, notes: Iterable[str], remarks: Mapping[str, str]
) -> str:
    """`config` has the analyses. Unless it `tests` them all, the draft has no `evaluation`."""
    lines = [_HEAD, *(f"# Note: {printable(note)}." for note in notes)]
    plain = plain_schema(schema, to_run=True)
    features = plain.pop("features")
    lines += [*block("schema", plain), "  features:       # a bare name is a number"]
    for column, feature in zip(schema.features, features, strict=True):
        remark = f"    # {remarks[column.name]}" if column.name in remarks else ""
        lines.append(f"    - {flow(feature)}{remark}")
    key = "study" if config.has("study") else "model"
    lines += ["", *block(key, config.root.plain()[key])]
    if tests:
        lines += ["", "evaluation:", f"  {_EVALUATIONS[key]}"]
    return "\n".join([*lines, _TAIL])
