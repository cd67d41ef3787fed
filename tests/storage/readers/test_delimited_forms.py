"""One table, as people and programs save it."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.storage.readers.table_helpers import TINY_MEMORY, gather, open_text, read_text
from tileknn.errors import InputError
from tileknn.storage.location import Location
from tileknn.storage.readers.formats.csv.reader import open_delimited
from tileknn.storage.readers.source import Request
from tileknn.storage.readers.tables.text_file import PIECE_BYTES

CLEAN = "mass,length,kind\n1250.5,2,Adélie\n-0.25,40,x\n3,0.125,Adélie\n"
FEATURES = [[1250.5, 2], [-0.25, 40], [3, 0.125]]
LABELS = ["Adélie", "x", "Adélie"]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, _, BODY = CLEAN.partition("\n")
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def zipped(*members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.writestr(zipfile.ZipInfo(name), CLEAN)
    return content.getvalue()


PACKED = {
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped("table.csv", "__MACOSX/._table.csv"),
}
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "".join(f"  {line.replace(',', '    ')} \n" for line in CLEAN.splitlines()),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in SEMICOLONS.split()),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "thousands points": SEMICOLONS.replace("1250,5", "1.250,5"),
    "thousands spaces": SEMICOLONS.replace("1250,5", "1\u00a0250,5"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": SEMICOLONS.encode("utf-32"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "padded": CLEAN.replace(",", ", "),
    "padded and quoted": CLEAN.replace(",", ", ").replace("x", '"x"'),
    "empty rows": "\n" + CLEAN.replace("x\n", "x\n\n  \n,,\n") + ",,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "title": "Penguins of 2024\n\n" + CLEAN,
    "title from a spreadsheet": "Penguins;;\nRows:;3;\n;;\n" + SEMICOLONS,
    "two header rows": "size,size,\n" + CLEAN,
    "remarks": "# one, two, three\n# made on 1 May\n" + CLEAN,
    "NumPy's header": "# " + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    **PACKED,
}


@pytest.mark.parametrize("label", ["kind", "-1"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(tmp_path, form, label):
    table = read_text(tmp_path, FORMS[form], roles={"label": label})
    assert (table.features, table.columns) == (FEATURES, {"label": LABELS})
    assert table.layout.feature_names == ("mass", "length")
    assert table.layout.untyped and not table.warnings


@pytest.mark.parametrize("above", ["", "# made on 1 May\n", "Penguins,,\n", "Penguins\n\n"])
def test_without_a_header_no_row_is_lost(tmp_path, above):
    table = read_text(tmp_path, above + BODY, roles={"label": -1})
    assert (table.features, table.columns) == (FEATURES, {"label": LABELS})
    assert (table.layout.feature_names, table.layout.roles) == (None, {"label": "-1"})
    assert bool(table.warnings) == above.startswith("Penguins")


@pytest.mark.parametrize("first", ["0,1,2", "0,1,kind", "400,high,402", "2019,2020,2021"])
def test_a_doubtful_header_needs_an_option(tmp_path, first):
    content = f"{first}\n5,6,a\n7,8,a\n" if "kind" in first else f"{first}\n5,6,1\n7,8,1\n"
    with pytest.raises(InputError, match=r"line 1: .* `--header` or `--no-header`"):
        read_text(tmp_path, content, roles={"label": "-1"})
    assert read_text(tmp_path, content, roles={"label": "-1"}, header=True).features == [[5, 6], [7, 8]]
    rows = read_text(tmp_path, content, roles={"label": "-1"}, header=False, skip_bad_rows=True).features
    assert len(rows) == 3


@pytest.mark.parametrize(
    ("first", "is_doubtful"),
    [
        ("400.5,402.1,403.9", True),
        ("7157,1956,672,3845", True),
        ("0.11,0.15,0.24,0.3,0.42,0.5,0.77,0.81", True),
        ("0.1,0.5,0.7", False),
        ("0,0,0,0", False),
        ("99,99,99", False),
        ("31.5,28.2,30.9", False),
    ],
)
def test_a_first_line_of_numbers_that_is_unlike_the_rows_may_be_a_header(tmp_path, first, is_doubtful):
    rows = np.random.default_rng(0).random((30, first.count(",") + 1)).round(3).tolist()
    content = "\n".join([first, *(",".join(map(str, row)) for row in rows)])
    if is_doubtful:
        with pytest.raises(InputError, match="`--header` or `--no-header`"):
            read_text(tmp_path, content)
        assert read_text(tmp_path, content, header=True).features == rows
    assert read_text(tmp_path, content, header=False if is_doubtful else None).features[1:] == rows


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("a,kind\n1,3;4;5\n2,6;7;8\n", ["3;4;5", "6;7;8"]),
        ("a;kind\n1;3,4,5\n2;6,7,8\n", ["3,4,5", "6,7,8"]),
        ("a,kind\n1,room 101 202\n2,room 7 8\n", ["room 101 202", "room 7 8"]),
    ],
)
def test_numbers_inside_labels_do_not_choose_the_separator(tmp_path, content, labels):
    table = read_text(tmp_path, content, roles={"label": "-1"})
    assert (table.features, table.columns["label"]) == ([[1], [2]], labels)


@pytest.mark.parametrize("mark", ["#", "# "])
def test_an_id_is_not_taken_for_a_remark(tmp_path, mark):
    assert read_text(tmp_path, f"{mark}1,5\n{mark}2,6\nx,7\n", roles={"id": 0}).features == [[5], [6], [7]]


def test_a_role_given_by_name_shows_a_numeric_header(tmp_path):
    table = read_text(tmp_path, "400,402,kind\n5,6,a\n", roles={"label": "kind"})
    assert (table.features, table.layout.feature_names) == ([[5, 6]], ("400", "402"))


@pytest.mark.parametrize(
    ("content", "point", "comma"), [("a;b\n1.234;5\n", 1.234, 1234), ('a,b\n"1,234",5\n', 1234, 1.234)]
)
def test_a_doubtful_decimal_mark_needs_an_option(tmp_path, content, point, comma):
    with pytest.raises(InputError, match=r"line 2: '1.234' .* `--decimal point`"):
        read_text(tmp_path, content)
    assert read_text(tmp_path, content, decimal="point").features == [[point, 5]]
    assert read_text(tmp_path, content, decimal=",").features == [[comma, 5]]


def test_a_late_number_with_the_other_mark_is_not_guessed_at(tmp_path):
    with pytest.raises(InputError, match=r"line 302, column 'a' \('1.234'\).*`--decimal`"):
        read_text(tmp_path, "a;b\n" + "1,5;2\n" * 300 + "1.234;2\n")


def test_one_column_of_decimal_commas_is_not_taken_for_two(tmp_path):
    with pytest.raises(InputError, match=r"line 2 \(2 cells where the header has 1, with `--separator "):
        read_text(tmp_path, "a\n1,5\n2,5\n")
    with pytest.raises(InputError, match="2 cells where the header has 1"):
        read_text(tmp_path, "a\n1 000\n2 000\n")
    assert read_text(tmp_path, "a\n1,5\n2,5\n", separator=";").features == [[1.5], [2.5]]


@pytest.mark.parametrize(("separator", "mark"), [",.", ";,", "\t."])
def test_the_first_decimal_on_line_500000(tmp_path, separator, mark):
    content = "a|b\n" + "1|2\n" * 499_998 + f"3{mark}25|4\n" + "1|2\n" * 100_000 + f"0{mark}5|4\n"
    features = gather(open_text(tmp_path, content.replace("|", separator), memory=2**26)).array
    assert (len(features), features[499_998, 0], features[-1, 0]) == (600_000, 3.25, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("shift", range(-2, 2))
def test_the_first_accent_comes_late_and_at_the_edge_of_a_piece(tmp_path, encoding, shift):
    start = "a,kind\n" + "1,x\n" * (PIECE_BYTES // 2 - 4) + "2,"
    last = "y" * (2 * PIECE_BYTES - len(start) + shift) + "é"
    table = read_text(
        tmp_path, f"{start}{last}\n3,é\n".encode(encoding), roles={"label": "kind"}, encoding=encoding
    )
    assert table.columns["label"][-2:] == [last, "é"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("rows", [0, 100_000])
@pytest.mark.parametrize(("encoding", "label"), [("gbk", "甲"), ("cp1252", "é")])
def test_an_older_encoding_is_never_guessed(tmp_path, encoding, label, rows, end):
    content = (f"a,kind{end}" + f"1,x{end}" * rows + f"2,{label}{end}").encode(encoding)
    with pytest.raises(InputError, match=f"line {rows + 2}: .*`--encoding`.*{encoding}"):
        read_text(tmp_path, content, roles={"label": "kind"})
    for options in ({"encoding": encoding}, {"usual": {"encoding": encoding}}):
        assert read_text(tmp_path, content, roles={"label": "kind"}, **options).columns["label"][-1] == label


def test_a_remembered_encoding_garbles_no_unicode(tmp_path):
    options = {"roles": {"label": "kind"}, "usual": {"encoding": "cp1252"}}
    with pytest.raises(InputError, match="`--encoding utf-8` or `--encoding cp1252`"):
        read_text(tmp_path, CLEAN, **options)
    assert read_text(tmp_path, CLEAN, encoding="utf-8", **options).columns["label"] == LABELS
    assert read_text(tmp_path, CLEAN.encode("utf-8-sig"), **options).columns["label"] == LABELS
    options["usual"] = {"encoding": "utf-16-le"}
    assert read_text(tmp_path, CLEAN, **options).columns["label"] == LABELS


def test_a_named_encoding_is_used_and_checked(tmp_path):
    content = "a,kind\n1,x\n2,猫\n".encode("shift_jis")
    assert read_text(tmp_path, content, roles={"label": 1}, encoding="shift_jis").columns["label"][1] == "猫"
    with pytest.raises(InputError, match="line 3: the text is not valid utf-8"):
        read_text(tmp_path, content, encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (bytes(range(256)), {}, "is binary"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", {}, "workbook"),
        (zipped("[Content_Types].xml", "xl/workbook.xml"), {}, "workbook"),
        (zipped("a.csv", "b.csv"), {}, "holds 2 files"),
        (b"", {}, "is empty"),
        (b"\n,,\n", {}, "is empty"),
        (CLEAN, {"separator": "ab"}, "`--separator` takes"),
        (BODY.replace("x", "1").replace("Adélie", "2"), {"decimal": "dot"}, "`--decimal` takes"),
        (CLEAN, {"encoding": "klingon"}, "`--encoding klingon`"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, options, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path, content, **options)


@pytest.mark.parametrize("form", PACKED)
def test_a_compressed_file_that_is_cut_off_is_never_a_shorter_table(tmp_path, form):
    for length in range(12, len(PACKED[form]), 7):
        with pytest.raises(InputError, match="cut off or damaged"):
            read_text(tmp_path, PACKED[form][:length], roles={"label": "kind"})


def test_a_url_is_read(tmp_path):
    url = f"memory://{tmp_path.name}/table.csv.gz"
    with fsspec.open(url, "wb") as file:
        file.write(PACKED["gzip"])
    assert gather(open_delimited(Location.of(url), Request(drop=("kind",)))).features == FEATURES


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_estimate_of_rows_is_near(tmp_path, pack):
    content = io.BytesIO()
    np.savetxt(content, np.random.default_rng(0).random((40_000, 3)), delimiter=",")
    assert 30_000 < open_text(tmp_path, pack(content.getvalue())).estimate_rows() < 50_000


texts = st.text(st.sampled_from('ab7 ,;"\n\r\té猫'), min_size=1, max_size=6).filter(str.strip)
numbers = st.floats(-(2.0**53), 2.0**53) | st.sampled_from([1e300, 5e-324, -0.0])


@SEEDED
@given(
    rows=st.lists(st.tuples(texts, numbers, numbers, texts), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_python_writes_comes_back(tmp_path_factory, rows, separator, quoting, encoding):
    content = io.StringIO()
    csv.writer(content, delimiter=separator, quoting=quoting).writerows([("id", "a", "b", "kind"), *rows])
    roles, folder = {"id": "id", "label": "kind"}, tmp_path_factory.getbasetemp()
    table = read_text(folder, content.getvalue().encode(encoding), roles=roles)
    assert table.array.tobytes() == np.array([row[1:3] for row in rows]).tobytes()
    assert table.columns == {"id": [row[0] for row in rows], "label": [row[3] for row in rows]}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blocks_end_between_records_and_keep_count_of_lines(tmp_path, end):
    labels = [f'a,{end}{end}"{row}"' if row % 3 else f'{row}" disk' for row in range(60_000)]
    cells = ['"' + label.replace('"', '""') + '"' if end in label else label for label in labels]
    content = f"a,kind{end}" + "".join(f"{row},{cell}{end}" for row, cell in enumerate(cells))
    options = {"roles": {"label": "kind"}, "memory": TINY_MEMORY, "skip_bad_rows": True}
    table = read_text(tmp_path, content + "NA,x", **options)
    assert table.columns["label"] == [*labels, "x"]
    assert f"line {content.count(end) + 1}, column 'a'" in table.bad_rows[0].place


@settings(SEEDED, max_examples=200)
@given(form=st.sampled_from(list(FORMS)), data=st.data())
def test_altered_bytes_end_in_finite_numbers_or_our_error(tmp_path_factory, form, data):
    content = bytearray(FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode())
    at = data.draw(st.integers(0, len(content) - 1))
    replacement = data.draw(st.binary(max_size=2) | st.sampled_from([b'"', b"\r", b"\n", b",", b"#", b" "]))
    content[at : data.draw(st.sampled_from([at, at + 1, None]))] = replacement
    try:
        table = read_text(tmp_path_factory.getbasetemp(), bytes(content), roles={"label": "kind"})
    except InputError:
        return
    assert np.isfinite(table.array).all()
    if form in ("gzip", "bzip2", "xz", "zip"):  # These carry a checksum.
        assert table.features == FEATURES
