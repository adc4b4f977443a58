"""Telling a file's format by its first bytes, so that even a refusal can say what it is."""

import csv
import re

from p2p_gnb.errors import InputError
from p2p_gnb.tables.cells import either_number
from p2p_gnb.tables.stored import Stored
from p2p_gnb.tables.text import encodings

TEXT, PARQUET, WORKBOOK = "text", "parquet", "workbook"

_EXPORT = "export the table as CSV or Parquet"
_UNPACK = "unpack it first"
_MARKUP = rb"(?i)\s*"
_PLAINLY_A_HEADER = re.compile(rb'[\w" ]+[,;\t|][ -~\t]*[\r\n]')

# The statistical formats are named as pyreadstat's functions are.
_READ = {
    PARQUET: rb"PAR1\x15",
    WORKBOOK: rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "sav": rb"\$FL[23].{60}([\x02\x03]\0\0\0|\0\0\0[\x02\x03])",
    "dta": rb"<stata_dta><header>|[\x66-\x73][\x01\x02]\x01[^\0]{0,88}\0",  # a zero ends its label
    "sas7bdat": rb"\0{12}(\xc2\xea\x81\x60.{12}|\0{16})\x18\x1f\x10\x11",
    "xport": rb"HEADER RECORD\*{7}LIB(RARY|V8  ) HEADER RECORD!{7}",
}
# The pattern, what the file is, and what to do. No table's header begins like any of these.
_UNREAD = (
    (rb".{40}ASCII SPSS PORT FILE", "an SPSS portable file", "save it as .sav or CSV"),
    (rb"\x1c\0{7}ENCRYPTEDSAV", "an encrypted SPSS file", "save it without a password"),
    (rb"SQLite format 3\0", "an SQLite database", "give `node` sqlite:///FILE and --query"),
    (rb"BZh[1-9]1AY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (rb"\x1f\x8b", "packed twice", _UNPACK),
    (rb"7z\xbc\xaf", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb".{257}ustar[\0 ]", "a tar archive", _UNPACK),
    (rb"PK\x05\x06", "an empty zip archive", "check the file"),
    (rb"RD[ABX][23]\n|[BX]\n\0\0\0[\2\3]", "an R data file", "in R, use write.csv"),
    (rb"ARROW1\0|FEA1[^ -~]", "an Arrow (Feather) file", _EXPORT),
    (rb"ORC[^ -~]", "an ORC file", _EXPORT),
    (rb"Obj\x01", "an Avro file", _EXPORT),
    (rb"MATLAB [57]\.[0-9] MAT", "a MATLAB file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array", _EXPORT),
    (rb"\x80[\2-\5]", "a Python pickle", _EXPORT),
    (rb".{8}DUCK[^ -~]", "a DuckDB database", _EXPORT),
    (rb"\0\x01\0\0Standard (?:Jet|ACE) DB", "an Access database", _EXPORT),
    (rb"\*\*COMPRESSED\*\*", "a SAS CPORT file", "in SAS, export it as XPORT or CSV"),
    (rb"%PDF-", "a PDF document", _EXPORT),
    (rb"\{\\rtf", "an RTF document", _EXPORT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", _EXPORT),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the file with `git lfs pull`"),
    (
        _MARKUP + rb"(?><!--.*?-->\s*)*<(?:!doctype html|html|head|meta|body|table|div|style)[\s>]"
        rb"|mime-version:",
        "a web page (HTML)",
        "if it shows the table, open it in a spreadsheet program and save it as .xlsx or CSV",
    ),
    (_MARKUP + rb"<\?xml ", "an XML document", _EXPORT),
    (_MARKUP + rb'(?:\[\s*)?(?:\{\s*"[^"\n]*"\s*:|\[\s*\[)', "JSON", _EXPORT),
)


def format_of(stored: Stored) -> str:
    start = stored.start(4096)
    wide, mark_bytes = encodings.from_start(start)
    if wide and mark_bytes:
        start = start[mark_bytes:].decode(wide, "ignore").encode()
    if _PLAINLY_A_HEADER.match(start):  # compiling the rest would slow every node's start
        return TEXT
    for kind, pattern in _READ.items():
        if re.match(pattern, start, re.DOTALL):
            return kind
    for pattern, what, hint in _UNREAD:
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{stored.name} is {what}, which p2p-gnb does not read", hint)
    return TEXT


def is_delimited(start: bytes) -> bool:
    """Whether a text's first lines have the same number of cells, and a number in one of them."""
    encoding, mark_bytes = encodings.from_start(start)
    text = start[mark_bytes:].decode(encoding or "ascii", "replace")
    lines = [line for line in text.splitlines() if line][:5]
    for delimiter in ",;\t|":
        rows = list(csv.reader(lines, delimiter=delimiter))
        widths = {len(row) for row in rows}
        has_number = any(either_number(cell) is not None for row in rows for cell in row)
        if len(rows) > 1 and len(widths) == 1 and widths != {1} and has_number:
            return True
    return False
