"""Seeded mutation fuzzing of everything that reads outside bytes. Only clean refusals may result.

From tests/: python -m system.fuzzing TARGET SECONDS
"""

import contextlib
import csv
import itertools
import logging
import random
import re
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np
import pandas as pd
from support import file_writers
from support.commands import ROOT, config_of, read_table, schema_of, write
from support.file_writers import FILES
from support.simulated_ring import Network, federation_of, identity_of, unflushed

from p2p_gnb.config.element import Element
from p2p_gnb.config.formula import parse_conversion
from p2p_gnb.config.loader import Config
from p2p_gnb.config.schema import MAX_MAGNITUDE
from p2p_gnb.config.schema_section import plain_schema, read_schema
from p2p_gnb.config.template import draft_yaml, to_yaml
from p2p_gnb.errors import InputError
from p2p_gnb.node.plan import agreed
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.records import HEADER_BYTES, SIGNATURE_BYTES
from p2p_gnb.tables import sources
from p2p_gnb.tables.drafting.draft import draft
from p2p_gnb.tables.drafting.verdict import DraftPurpose
from p2p_gnb.tables.grid import ReadOptions
from p2p_gnb.tables.text import delimited
from p2p_gnb.util.sodium import derive

TOKENS = [
    *(text.encode() for text in "\"',;:|\t\n\r {}[]&*!%#-?<>@`.0é中\0\x85\u2028\ufeff"),
    *(
        b"\xff",
        b"\xc3",
        b"\r\n",
        b"\n  ",
        b": ",
        b"- ",
        b"&a ",
        b"*a",
        b"<<: ",
        b"---\n",
        b"!!set ",
    ),
    *(
        b"%YAML 1.3\n",
        b'"\\ud800"',
        b'"\\UFFFFFFFF"',
        b"1e999",
        b"-1",
        b"nan",
        b"9" * 5000,
        b"null",
    ),
    *(b"1.234", b"1,5", b"sep=", b'""', b"? ", b"TRUE", b"Total", b"nan(1)"),
]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        start, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        new = rng.choice(
            [b"", rng.randbytes(1), rng.choice(TOKENS), data[other : other + rng.randrange(60)]]
        )
        data[start : start + rng.choice([0, 0, 1, 1, 4, 30, rng.choice([2, len(data)])])] = new
    return bytes(data)


def reshaped(rng, value):
    """Change one value somewhere in a decoded body, so that the result is still msgpack."""
    if isinstance(value, list) and value and rng.random() < 0.85:
        place = rng.randrange(len(value))
        return [*value[:place], reshaped(rng, value[place]), *value[place + 1 :]]
    odd = [0, 1, 255, -1, 2**62, 2**64 - 1, 0.5, None, True, "\x1b\n", b"", bytes(32), [], {}]
    return rng.choice(
        [*odd, rng.randbytes(32), value * 2, value[:-1] if hasattr(value, "__len__") else 7]
    )


def fuzz_records(rng):
    """Damage records, sign most of them again, and hand them to the decoder and to live peers."""
    while True:
        with tempfile.TemporaryDirectory() as folder, unflushed():
            federation = federation_of("abcdr", relays="r", quorum=3)
            ring = Network(Path(folder), federation, rng.random())
            ring.think_s = rng.choice([0.1, 9])
            ring.start()
            for _ in range(12):
                ring.settle(rng.choice([0.02, 1, 4]))
                for raw in rng.choices(sorted(ring.sent), k=8) if ring.sent else []:
                    yield _try_record(rng, ring, raw)
            ring.settle()
            assert not ring.running


def _try_record(rng, ring, raw):
    start = records._body_at(raw)
    payload, body = raw[HEADER_BYTES:start], raw[start:-SIGNATURE_BYTES]
    payload = mutated(rng, payload) if payload and rng.random() < 0.3 else payload
    if rng.random() < 0.2:
        raw = mutated(rng, raw)
    else:
        body = (
            mutated(rng, body)
            if rng.random() < 0.5
            else msgpack.packb(reshaped(rng, msgpack.unpackb(body)))
        )
        signed = raw[: HEADER_BYTES - 1] + rng.randbytes(1) + payload + body
        raw = signed + identity_of(ring.names[raw[:32]]).sign(derive("record", signed))
    for name, process in [*ring.running.items()][:: rng.choice([1, -1])][:1]:
        if any(process in ends for ends in ring._links.values()):
            process.machine.receive(
                process.dialled, mutated(rng, records.encode(((raw,), 1, 1, raw))), ring.now
            )
            ring.inject(name, raw)
    try:
        records.decode(raw, ring.names)
    except records.Malformed:
        return "refused"
    return "read"


def fuzz_config(rng):
    documented = (ROOT / "docs/configuration.md").read_text().split("```yaml\n")[1].split("```")[0]
    whole = to_yaml(federation_of("abcd", relays="d", dial_out="a"))
    full = whole[: whole.index("quorum")] + documented[documented.index("timeout") :]
    seeds = [whole, full, full + "model: {priors: {absent: 0.5, present: 0.5}}\n"]
    study = (ROOT / "docs/studies.md").read_text().split("```yaml\n")[1].split("```")[0]
    seeds.append(whole[: whole.index("quorum")] + study)
    while True:
        path = write("fuzzed.yaml", mutated(rng, rng.choice(seeds).encode()))
        try:
            federation = agreed(Config.load(path))[0]
        except InputError as error:
            assert "fuzzed.yaml" in error.message
            yield "refused"
            continue
        again = agreed(Config.load(write("again.yaml", to_yaml(federation))))[0]
        assert again.section_digests() == federation.section_digests()
        yield "read"


SCHEMA = schema_of("{label: y, classes: [a, é], features: [x, {name: k, categories: [1, 中]}]}")
FRAME = pd.DataFrame(
    {"x": [1.5, None, -2e3, 7], "k": [*"1中11"], "n": ['"q", r', "", "s", ""], "y": [*"aéaé"]}
)
STATISTICAL = "spss", "stata", "sas", "sas transport"


def fuzz_tables(rng):
    """Both parsers must also agree on every file: on its values, or on its refusal."""
    seeds = [FRAME.to_csv(index=False).encode(), FRAME.drop(columns="n").to_csv().encode()] * 3
    titled = "Title\n" + FRAME.to_csv(sep=";", decimal=",")
    seeds += [titled.encode(encoding) for encoding in ("gbk", "utf-16", "euc_jp")]
    seeds += [
        FRAME.to_csv(quotechar="'", quoting=csv.QUOTE_ALL).encode(),
        FRAME.drop(columns="n").to_csv(sep=" ").encode(),
        (FRAME.to_csv() + "Total,-1991.5,,,\n").encode(),
        "x,k,y,n,\n,,,p,q\n1,1,a,2,3\n2,中,é,4,5\n".encode(),
    ]
    seeds += [FILES[kind](FRAME).read_bytes() for kind in FILES if kind not in STATISTICAL]
    books = [file_writers.xlsx(file_writers.cells_of(FRAME), ["B4:B5"]), FILES["ods"](FRAME)]
    books = [{name: z.read(name) for name in z.namelist()} for z in map(zipfile.ZipFile, books)]
    while True:
        if rng.random() < 0.1:  # inside the archive, whose checksums would stop it all
            parts = rng.choice(books)
            name = next(name for name in parts if name.endswith(("sheet1.xml", "content.xml")))
            path = file_writers.zipped(parts | {name: mutated(rng, parts[name])}, "fuzzed")
        else:
            path = write("fuzzed", mutated(rng, rng.choice(seeds)))
        columns, outcomes = rng.choice([(), (), (), ("x", "k", "n", "y")]), []
        for small_bytes in (0, 1 << 30):
            with mock.patch.object(delimited, "SMALL_BYTES", small_bytes):
                outcomes.append(_try_table(path, columns))
        assert outcomes[0] == outcomes[1], path.read_bytes()
        yield "refused" if outcomes[0] == "refused" else "read"


def fuzz_statistical(rng):
    """Slow, as ReadStat runs in a process of its own, which these files may crash."""
    seeds = [FILES[kind](FRAME).read_bytes() for kind in STATISTICAL]
    while True:
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.choice([1, 2, 8])):  # in place, since most fields are found by offset
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path = write("fuzzed", bytes(data) if rng.random() < 0.8 else mutated(rng, data))
        yield "refused" if _try_table(path) == "refused" else "read"


def _try_table(path, columns=()):
    """Any draft of it must load, too."""
    found = None
    with contextlib.suppress(InputError):
        found = draft([sources.find(str(path), ReadOptions(columns))], "y", DraftPurpose.SHARING)
    if found:
        text = draft_yaml(
            found.schema, Config().with_kinds(["naive-bayes"]), True, *found.comments()
        )
        assert config_of(text).schema() == found.schema, text
    try:
        rows = read_table(path, SCHEMA, columns=columns)
        return repr([array.tolist() for array in rows if array is not None])
    except InputError as error:
        assert "fuzzed" in error.message
        return "refused"


FORMULAS = [
    *("x / (n - 2) ** 2", "log(x) + exp(n) - sqrt(abs(-x))", "min(x, n, 3) * max(k, 1e30)"),
    *("k in [1, '2'] and not w == 'é'", "missing(w) or `a b` >= .5", "w != k", "x", "f + 1"),
]
WORDS = re.findall(r"\w+|'.'|\*\*|[<>=!]=|\S", " ".join([*FORMULAS, "y 0 9 not in < ''"]))
CELLS = "x,n,k,w,a b,y\n1.5,2,1,é,0,a\n,1e30,2,,-1,b\n-3,0,,NA,999,a\n0,-2,1,2,1e-300,\n"


def fuzz_formulas(rng):
    """As a feature, a condition or a conversion. Any that is read must mean the same when it has
    been written out again, and in a model that has none of its inputs."""
    path = write("fuzzed.csv", CELLS)
    while True:
        text = rng.choice(FORMULAS)
        for _ in range(rng.choice([0, 1, 1, 2, 4])):
            word, other = rng.choice(re.findall(r"\w+|\S", text)), rng.choice(FORMULAS)
            text = text.replace(word, rng.choice([rng.choice(WORDS), f"({other})"]), 1)
        if rng.random() < 0.4:
            text = mutated(rng, text.encode()).decode(errors="replace")
        started = time.process_time()
        try:
            _try_formula(rng, path, text)
            yield "read"
        except InputError as error:
            assert re.match("fuzzed|--convert", error.message) and error.hint, text
            yield "refused"
        assert time.process_time() - started < 1, text


def _try_formula(rng, path, text):
    role = rng.choice(["feature", "category", "condition", "conversion"])
    made = {"name": "made", "formula": text if role in ("feature", "category") else "x"}
    made |= {"categories": [0, 1]} if role == "category" else {}
    others = ["x", {"name": "k", "categories": [1, 2]}, {"name": "f", "formula": "1 / x"}]
    plain = {"label": "y", "classes": [*"ab"], "missing": [999], "features": [made, *others]}
    plain |= {"where": [text]} if role == "condition" else {}
    convert = (parse_conversion(f"x = {text}"),) if role == "conversion" else ()
    schema = read_schema(Element.of(plain, "schema", "fuzzed"))
    with warnings.catch_warnings(action="error"):
        values = read_table(path, schema, convert=convert).values
    assert not (np.abs(values) > MAX_MAGNITUDE).any(), text
    part = schema._replace(features=schema.features[:1], where=())
    for each in (schema, part):
        assert read_schema(Element.of(plain_schema(each), "schema", "fuzzed")) == each, text
    if role in ("feature", "category"):
        np.testing.assert_array_equal(read_table(path, part).values[0], values[0], text)


TARGETS = {
    "records": fuzz_records,
    "config": fuzz_config,
    "tables": fuzz_tables,
    "statistical": fuzz_statistical,
    "formulas": fuzz_formulas,
}


def fuzz(target, cases):
    return Counter(itertools.islice(TARGETS[target](random.Random(0)), cases))


if __name__ == "__main__":
    logging.disable()
    until = time.monotonic() + float(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        outcomes = TARGETS[sys.argv[1]](random.Random(1))
        print(dict(Counter(itertools.takewhile(lambda _: time.monotonic() < until, outcomes))))
