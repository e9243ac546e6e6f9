"""The errors that `read_table` raises for malformed or ambiguous files."""

import gzip

import pytest

import jaxnn

GOOD = "a,b,label\n" + "".join(f"{i}.5,{i % 7},{i % 2}\n" for i in range(99))


@pytest.mark.parametrize(
    "in_later_block", [False, True], ids=["in the first block", "in a later block"]
)
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,0,4", "column 3: the row has 4 cells"),
        ("1,0", "column 2: the row has 2 cells"),
        ('1,"2,0', "column 1: a quote is opened"),
        ('1,"2,0\n3,4,1\n5,6",1', "column 1: a quote is opened"),
        ("1,two,0", r"column 1 \('b'\): 'two' is not a plain number"),
        ("1,nan(broken),0", r"column 1 .*'nan\(broken\)'"),
        ("1,inf,0", "column 1 .*'inf'"),
        ("1,1e999,0", "column 1 .*too large"),
        ("1,1_000,0", "column 1 .*'1_000'"),
        ("1,0x10,0", "column 1 .*'0x10'"),
        ("1,2,", "column 2 .*label is missing"),
        ("1,2,NA", "column 2 .*label is missing"),
        ("-,-,-", "column 2 .*'-' is not a plain number"),
        ("1,2,oops", "column 2 .*'oops' is not a plain number"),
        ('1,"1,234",0', "column 1 .*option decimal"),
    ],
)
@pytest.mark.parametrize("rest", ["", "7,8,1\n" * 3], ids=["last", "inner"])
def test_the_error_gives_the_line_and_column_of_a_bad_row(
    read, monkeypatch, in_later_block, row, message, rest
):
    if in_later_block:
        monkeypatch.setattr("jaxnn.tabular._reader.read._FIRST_BLOCK_CHARACTERS", 300)
    with pytest.raises(ValueError, match=f"line 101, {message}"):
        read(f"{GOOD}{row}\n{rest}")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no rows"),
        ("a,b,label\n", {}, "header and no rows"),
        (GOOD, {"label": "a"}, "99 distinct values in 99 rows.*option label"),
        (GOOD, {"label": "c"}, "The columns are 'a', 'b', 'label'"),
        (GOOD, {"label": 3}, "no column 3"),
        (GOOD.replace(".5", "x"), {}, "column 0 .*option ignore"),
        (GOOD.replace("a,b", "a,a"), {}, "all named 'a'"),
        (GOOD.replace("a,b,label", "a,2020,label"), {}, "could be a header or data"),
        (GOOD.replace("a,b,label", "0,1,2"), {}, "could be a header or data"),
        (b"PK\x03\x04....", {}, "workbook"),
        (b"\xd0\xcf\x11\xe0....", {}, "workbook"),
        (gzip.compress(GOOD.encode())[:-20], {}, "cut off"),
        ("1," * 100_001 + "1\n", {}, "limit of 100,000"),
        ("x,y\n" + "".join(f"1,c{i}\n" for i in range(50_001)), {}, "limit of 50,000"),
        ("x,y\n" + "".join(f"c{i},1\n" for i in range(10_001)), {}, "limit of 10,000"),
        (GOOD + "1,2," + "x" * 200_000, {}, "line 101 has a cell longer"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_the_error_gives_the_cause_of_a_bad_file(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_the_options_that_errors_suggest_work(read):
    assert len(read(GOOD.replace("a,b,label", "0,1,2"), header=True).x) == 99
    assert read(GOOD + "1,2,more\n", categorical=["label"]).classes == ["0", "1", "more"]


def test_a_path_is_not_a_glob_pattern(tmp_path):
    (tmp_path / "data.csv").write_text(GOOD)
    with pytest.raises(FileNotFoundError):
        jaxnn.read_table(tmp_path / "*.csv")
