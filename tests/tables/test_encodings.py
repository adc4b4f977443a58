"""Tables in the code pages that sites export, read without being told which."""

import sys

import pytest
from support import heard, read_table, schema_of, write

from p2p_gnb.errors import InputError
from p2p_gnb.tables.text.code_pages import guess
from p2p_gnb.tables.text.encodings import NAMES, parse_name

WORDS = [  # a code page, a label, a feature and two classes
    "cp1252 état Größe guéri décédé",
    "cp1250 płeć ciśnienie mężczyzna żona",
    "iso8859_2 pohlaví výška muž žena",
    "cp852 pohlaví výška muž žena",
    "cp850 état Größe guéri décédé",
    "mac_roman état Größe guéri décédé",
    "cp1251 исход возраст здоров болен",
    "koi8_r исход возраст здоров болен",
    "cp866 исход возраст здоров болен",
    "cp1253 έκβαση ηλικία ναι όχι",
    "cp1254 sonuç yaş sağ ölü",
    "cp1255 תוצאה גיל כן לא",
    "cp1256 النتيجة العمر نعم لا",
    "cp1257 būklė amžius gyvas mirė",
    "cp874 ผล อายุ ใช่ ไม่",
    "cp932 結果 ポイント① あり なし",  # the second byte of ポ is a bar
    "euc_jp 結果 年齢 あり なし",
    "cp949 결과 나이 양성 음성",
    "cp950 診斷 年齡 陰性 陽性",
    "gb18030 性别 年龄 男 女",
]


def table(header, *cells):
    return f"{header}\n" + "".join(f"{cell},{n}.5\n" for n, cell in enumerate(cells * 5))


@pytest.mark.parametrize("delimiter", ",|")
@pytest.mark.parametrize("line", WORDS, ids=lambda line: line.split()[0])
def test_the_schemas_words_settle_the_code_page(line, delimiter):
    page, label, feature, *classes = words = line.split()
    data = table(f"{label},{feature}", *classes).replace(",", delimiter).encode(page)
    schema = schema_of(f"{{label: {label}, classes: {classes}, features: [{feature}]}}")
    labels = read_table(write("t.csv", data), schema).labels
    assert [schema.class_names[at] for at in labels] == classes * 5
    assert guess(data, words) == (page, True)


@pytest.mark.parametrize(
    ("page", "header", "label"),
    [("cp1251", " ИСХОД ,вес", "исход"), ("cp932", "結果 年齢", "結果"), ("cp950", "癌,x", "癌")],
)
def test_the_label_alone_settles_it(page, header, label):
    assert guess(table(header, "a").encode(page), [label]) == (page, True)


def test_part_of_a_word_settles_nothing():
    assert guess(table("y,durée", "a").encode("cp1252"), ["й"]) == ("cp1252", False)


def test_a_tie_is_sure_only_if_the_readings_agree():
    assert guess(table("état,x", "a").encode("cp1252"), ["état"]) == ("cp1252", True)
    assert guess(table("état,x", "très").encode("cp1252"), ["état"]) == ("cp1252", False)
    assert guess(table("ból,płeć", "mężczyzna").encode("cp1250"), ["ból"]) == ("cp1250", False)


def test_of_readings_that_agree_the_one_that_can_write_the_other_words_is_kept():
    assert guess(table("y,x", "férfi").encode("cp1250"), ["férfi", "nő"]) == ("cp1250", True)


@pytest.mark.parametrize(
    ("page", "text"),
    [
        *[("cp1252", text) for text in ("µ", "°C", "kg/m²", "âge", "não", "Größe", "cœur", "år")],
        *[("gb18030", text) for text in ("身高", "胆固醇", "男,女", "正常,未知", "小路,大街")],
        ("cp1250", "płeć,ciśnienie,długość"),
        ("cp1251", "возраст,индекс,курение,исход"),
        ("cp932", "年齢,体格,喫煙,なし"),
        ("cp949", "나이,체중,흡연,결과,콜레스테롤"),
        ("cp950", "年齡,血型,診斷"),
    ],
)
def test_without_words_it_is_a_guess(page, text):
    assert guess(table(text, "a").encode(page), ["y"]) == (page, False)


def test_the_choice_reads_bytes_beyond_the_sample():
    data = ("結果,x\n" + "あり,1\n" * 30_000).encode("cp932") + b"\x82,1\n"
    page, sure = guess(data, ["結果"])
    assert data.decode(page)
    assert not sure


@pytest.mark.parametrize("note", ["Größe", "вес", "年龄", "나이", "résumé"])
@pytest.mark.parametrize("damage", [b"\xa0", "Müller".encode("cp1252"), "身高".encode("gbk")])
def test_damaged_utf8_is_refused_by_line(note, damage):
    path = write("t.csv", f"y,x,{note}\na,1,\n".encode() + b"b,2," + damage + b"\n")
    with pytest.raises(InputError, match=r"(?i)line 3: not utf-8"):
        read_table(path, schema_of("{label: y, classes: [a, b], features: [x]}"))


def test_utf8_and_settled_tables_do_without_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)
    schema = schema_of("{label: y, classes: [a, b], features: [x]}")
    assert read_table(write("t.csv", "y,x,исход\na,1,\n"), schema).rows == 1
    assert guess("исход\n".encode("cp1251"), ["исход"]) == ("cp1251", True)


@pytest.mark.parametrize("name", NAMES.values())
def test_a_name_that_is_shown_can_be_given_back(name):
    assert parse_name(name)


def test_a_guess_is_called_a_guess_and_what_is_settled_is_not():
    path = write("t.csv", "年齢,x,y,結果\n1,2,a,a\n".encode("cp932"))
    with heard() as said:
        read_table(path, schema_of("{label: 結果, classes: [a, b], features: [x]}"))
    assert "t.csv: Shift-JIS, separated" in "".join(said) and "guess" not in "".join(said)
    with heard() as said:
        read_table(path, schema_of("{label: y, classes: [a, b], features: [x]}"))
    assert "(a guess): if that garbles it, give --encoding" in "".join(said)
    with pytest.raises(InputError, match="if the names are garbled, give --encoding"):
        read_table(path, schema_of("{label: y, classes: [a, b], features: [体重]}"))
