"""Tests of `read_table` on synthetic files that imitate real ones that are easy to misread."""

import decimal
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import jaxnn
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "tables"
assert_equal = np.testing.assert_array_equal


def read_fixture(name, **options):
    """Reads the file of this name, with any extension, from tests/fixtures/tables."""
    return jaxnn.read_table(next(FIXTURES.glob(f"{name}.*")), **options)


def test_a_schema_remembers_how_its_table_was_written():
    schema = read_fixture("comma-train").schema
    assert_equal(read_fixture("comma-new", schema=schema).x, [[3100, 31], [2250, 40]])
    assert_equal(
        read_fixture("empty-row-new", schema=schema).x, [[2.5, 31], [np.nan, np.nan], [4.5, 40]]
    )
    assert_equal(
        read_fixture("booleans-new", schema=read_fixture("booleans-train").schema).x,
        [[0, 1, 2.5], [1, 0, 3.5]],
    )


@pytest.mark.parametrize(
    ("name", "options", "message", "fix", "shape"),
    [
        ("thousands", {}, "line 2.*option decimal", {"decimal": ","}, (24, 2)),
        ("dates-ambiguous", {}, "line 2.*option day_first", {"day_first": True}, None),
        ("units-mixed", {}, "line 3.*'g'.*'kg'", {"ignore": ["mass"]}, (24, 1)),
        ("open-ended", {}, r"line 13.*'3\+'", {"categorical": ["children"]}, (24, 5)),
        ("unlabelled", {}, "option drop_unlabelled", {"drop_unlabelled": True}, (22, 2)),
    ],
)
def test_ambiguity_raises_and_the_suggested_option_resolves_it(name, options, message, fix, shape):
    with pytest.raises(ValueError, match=message):
        read_fixture(name, **options)
    actual = read_fixture(name, **options, **fix).x.shape
    assert actual == shape or (shape is None and actual[0] == 24)


def test_one_error_lists_every_problem():
    with pytest.raises(ValueError, match=r"\nline 5,.*\nline 10,.*\nline 17,"):
        read_fixture("three-problems")


def test_a_date_gives_the_same_features_in_every_format():
    first, *others = (read_fixture(f"dates-{name}") for name in ("repeated", "day-first", "words"))
    for other in others:
        assert_equal(other.x, first.x)
    assert first.x[1, 0] - first.x[0, 0] == 17 and first.schema["columns"][0]["categories"] is None
    timed = read_fixture("dates-unique")
    assert timed.x.shape[1] > first.x.shape[1]
    np.testing.assert_allclose(timed.x[1, 0] - timed.x[0, 0], 17 + 1 / 24)


def test_amounts_are_numbers_and_keep_their_unit(read):
    assert_equal(read_fixture("units").x[:2, 0], [74, 88.5])
    assert_equal(read_fixture("currency").x[:2, 0], [700, 1250.5])
    assert_equal(read_fixture("percent").x[0], [2.9, 2])
    with pytest.raises(ValueError, match=r"'kW'.*'bhp'"):
        read("power,age\n55 kW,3\n", schema=read_fixture("units").schema)


def test_the_option_missing_replaces_the_usual_cells_and_is_remembered():
    table = read_fixture("region-na", missing={"region": [""]})
    assert (table.schema["columns"][0]["categories"], table.missing_cells) == (
        ["APAC", "EU", "NA"],
        6,
    )
    schema = read_fixture("sentinel", missing={"depth": ["-999"]}).schema
    assert_equal(read_fixture("sentinel", schema=schema).x[:2, 0], [12.5, np.nan])


def test_categories_keep_their_spelling():
    codes = read_fixture("codes").classes
    assert len(codes) == 6 and {"4.1", "4.10", "annex"} < set(codes)
    jobs = read_fixture("single-quotes").schema["columns"][0]["categories"]
    assert jobs == ["clerk", "retired, early", "self employed"]


def test_a_repeated_header_is_dropped_and_excel_unicode_text_is_read():
    with pytest.warns(UserWarning, match="repeats the header"):
        table = read_fixture("header-again")
    assert (len(table), table.classes) == (24, ["no", "yes"])
    assert_equal(read_fixture("unicode-text").x[0], [2.9, 20])


def test_a_callers_decimal_context_has_no_effect(read):
    with decimal.localcontext(prec=2):
        assert read("x,y\n1,1001\n2,1002\n").classes == ["1001", "1002"]


def test_kept_cells_are_as_written_and_follow_their_rows(read):
    text = "id,x,y\n007,1,a\nNA,2,\n1e3,3,b\n,4,a\n"
    table = read(text, ignore=["id"], keep=["id", "x"], drop_unlabelled=True)
    assert table.kept == {"id": ["007", "1e3", ""], "x": ["1", "3", "4"]}
    assert_equal(table.x, [[1], [3], [4]])


FRAME = pd.DataFrame(
    {
        "size": [1.25, None, 3.0, 4.5],
        "color": ["red", "blue", None, "red"],
        "day": pd.to_datetime(["2021-01-20", "2021-02-06", None, "2022-12-31"]),
        "new": [True, False, True, True],
        "kind": ["cat", "dog", "cat", "dog"],
    },
    index=[9, 7, 8, 5],
)


@pytest.mark.parametrize("form", ["frame", "arrow", "parquet", "xlsx"])
def test_every_input_format_gives_the_same_table_as_csv(tmp_path, form):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    FRAME.to_parquet(tmp_path / "t.parquet")
    FRAME.to_excel(tmp_path / "t.xlsx", index=False)
    given = {"frame": FRAME, "arrow": pa.Table.from_pandas(FRAME, preserve_index=False)}
    source, expected = given.get(form, tmp_path / f"t.{form}"), jaxnn.read_table(tmp_path / "t.csv")
    for table in (jaxnn.read_table(source), jaxnn.read_table(source, schema=expected.schema)):
        assert (table.feature_names, table.classes) == (expected.feature_names, expected.classes)
        assert_equal(table.x, expected.x)
        assert_equal(table.y, expected.y)


@pytest.mark.parametrize(
    ("name", "trained_on", "message"),
    [
        ("suffix-mixed", None, "line 2.*'640' has no k"),
        ("suffix-new", "suffix-train", "line 2.*'12000' has no k"),
        ("order-new", "order-train", "line 2.*schema has the other order.*option day_first"),
        ("two-digit-years", None, "line 2.*future.*four digits"),
        ("second-header", None, "line 2.*'Answer'.*second header"),
        ("code-labels", None, "line 3.*'401.10' and '401.1'.*option categorical"),
        ("zero-dates", None, "line 2.*amounts or dates.*'0000-00-00'.*option missing"),
        ("lakhs", None, "line 2.*amounts or dates.*'1,10,000'"),
        ("month-year", None, "line 2.*amounts or dates.*'Jan-10'"),
    ],
)
def test_cells_that_could_be_misread_raise(name, trained_on, message):
    schema = trained_on and read_fixture(trained_on).schema
    with pytest.raises(ValueError, match=message):
        read_fixture(name, schema=schema)


def test_bracketed_negatives_short_rows_local_times_and_declared_cells_are_read():
    assert_equal(read_fixture("brackets").x[:2, 0], [-2.75, 1.2])
    table = read_fixture("short-rows", label="kind", ignore=["remark"])
    assert len(table) == len(read_fixture("short-rows", schema=table.schema)) == 40
    table = read_fixture("local-time")
    hour = table.x[:, [table.feature_names.index(f"at (day {f})") for f in ("sin", "cos")]]
    np.testing.assert_allclose(np.arctan2(*hour.T) / np.pi * 12, 9)
    assert "date" in read_fixture("zero-dates", missing=["0000-00-00"]).schema["columns"][0]
    assert {"401.1", "401.10", "072", "72"} <= set(
        read_fixture("code-labels", categorical=["code"]).classes
    )


def test_typed_tables_with_an_index_categories_or_bytes(tmp_path):
    frame = pd.DataFrame(
        {"age": pd.cut([5, 15, 25, 6], [0, 10, 20, 30]), "y": list("abab")}, [7, 3, 9, 1]
    )
    arrow = pa.table(frame.astype(str))
    with pa.ipc.new_file(tmp_path / "rows.feather", arrow.schema) as file:
        file.write(arrow)
    for source in (frame, pa.table(frame), tmp_path / "rows.feather"):
        table = jaxnn.read_table(source)
        assert table.classes == ["a", "b"] and table.feature_names[0] == "age=(0, 10]"
    viewed = pa.DictionaryArray.from_arrays(
        pa.array([0, 1, None], "uint32"), pa.array("uv", pa.string_view())
    )
    assert_equal(
        jaxnn.read_table(pa.table({"x": viewed}), label=None).x, [[1, 0], [0, 1], [np.nan] * 2]
    )
    with pytest.raises(ValueError, match=r"'blob'.*option ignore"):
        jaxnn.read_table(pa.table({"blob": pa.array([b"\xff"], pa.large_binary()), "y": [1]}))
    frame[["y"]].assign(x=1.5).to_stata(tmp_path / "rows.dta")
    with pytest.raises(ValueError, match="the file is binary"):
        jaxnn.read_table(tmp_path / "rows.dta")


@pytest.mark.parametrize(
    ("cell", "message"), [("#DIV/0!", "error '#DIV/0!'"), ("=A2*2", "formula"), (None, "merged")]
)
def test_merged_and_error_cells_in_xlsx_raise(cell, message, tmp_path):
    book = openpyxl.Workbook()
    for row in [["a", "b", "y"], [1, 2, "u"], [3, cell, "v"], [5, 6, "u"]]:
        book.active.append(row)
    if cell is None:
        book.active.merge_cells("B2:B3")
    book.save(tmp_path / "rows.xlsx")
    with pytest.raises(ValueError, match=f"line 3, column 1.*{message}"):
        jaxnn.read_table(tmp_path / "rows.xlsx")
    assert_equal(jaxnn.read_table(tmp_path / "rows.xlsx", missing=["NA"]).x[1], [3, np.nan])
    book.create_sheet("note", 0).append(["Read me first"])
    book.save(tmp_path / "rows.xlsx")
    with (
        pytest.warns(UserWarning),
        pytest.raises(ValueError, match=r"'note', 'Sheet'.*option sheet"),
    ):
        jaxnn.read_table(tmp_path / "rows.xlsx")


def test_a_missing_excel_extra_is_named_with_the_real_package(tmp_path, monkeypatch):
    FRAME.to_excel(tmp_path / "rows.xlsx", index=False)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ImportError, match=r"install pure-jaxnn\[excel\]"):
        jaxnn.read_table(tmp_path / "rows.xlsx")


def test_a_hidden_first_sheet_is_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as writer:
        FRAME[:2].to_excel(writer, sheet_name="old", index=False)
        FRAME.to_excel(writer, sheet_name="new", index=False)
        writer.book["old"].sheet_state, writer.book.active = "hidden", 1
    assert len(jaxnn.read_table(tmp_path / "rows.xlsx")) == 4


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("<table:table-cell/>", None),
        ("<table:covered-table-cell/>", "merged"),
        ('<table:table-cell table:formula="of:=1"/>', "no stored value"),
        ('<table:table-cell table:formula="of:=1/0"><p>#DIV/0!</p></table:table-cell>', "DIV/0"),
    ],
)
def test_merged_and_error_cells_in_ods_raise(cell, message, tmp_path):
    def cells(*texts):
        kind = 'office:value-type="string"'
        return "".join(
            f"<table:table-cell {kind}><text:p>{t}</text:p></table:table-cell>" for t in texts
        )

    rows = [cells(*"aby"), cells(*"12u"), cells("3") + cell + cells("v"), cells(*"56u")]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    names = " ".join(f'xmlns:{name}="urn:{name}"' for name in ("office", "table", "text"))
    with zipfile.ZipFile(path := tmp_path / "rows.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="s">{body}</table:table>'
        book.writestr("content.xml", f"<office:document {names}>{table}</office:document>")
    if message is None:
        return assert_equal(jaxnn.read_table(path).x[1], [3, np.nan])
    with pytest.raises(ValueError, match=f"line 3, column 1.*{message}"):
        jaxnn.read_table(path)


ROWS = "name,mass,cost\n" + "".join(f"{'ab'[i % 2]},{i},{i * i}\n" for i in range(1, 10))


def test_totals_that_add_up_are_left_out_unless_predictions_would_shift(read):
    with pytest.warns(UserWarning, match="line 11.*left out"):
        table = read(ROWS + "Total,45,285\n", target="number")
    assert table.feature_names == ["name=a", "name=b", "mass"] and len(table) == 9
    with pytest.raises(ValueError, match=r"line 11.*skip_footer"):
        read(ROWS + "Total,45,285\n", schema=table.schema, label=None)
    assert len(read(ROWS + "Total Recall,2,7\n", target="number", categorical=["name"])) == 10


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (ROWS + "Average,5,31.7\n", {}, "line 11.*summary"),
        (ROWS + ",45,285\n", {}, "line 11.*the sum"),
        (ROWS + "a,5,31.6667\n", {"ignore": ["name"]}, "line 11.*the mean"),
        (ROWS.replace("cost\n", "cost\n,kg,\n"), {}, "may hold units"),
        ("m,y\n70 kg,1\n180,2\n82 kg,3\n", {}, "line 3.*'180' has no kg"),
        (ROWS.replace("a,4", "a\0,4"), {}, "line 5.*NUL"),
        ("x,y\n1,a\n2,a\n", {"target": "class"}, "the same class"),
        ("x,y\n" + "".join(f"1,{i % 30}.5\n" for i in range(99)), {"target": "class"}, "amounts"),
    ],
)
def test_the_error_names_the_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **{"target": "number"} | options)


def test_unusual_but_valid_tables_are_read(read, tmp_path):
    assert read("PAR1,y\n1,a\n2,b\n").feature_names == ["PAR1"]
    bands = "age,y\n" + "".join(f"{i % 12 * 5}-{i % 12 * 5 + 4},{i % 2}\n" for i in range(48))
    assert read(bands).x.shape == (48, 12)
    (folder := tmp_path / "parts").mkdir()
    for i in (0, 2):
        FRAME[i : i + 2].to_parquet(folder / f"{i}.parquet")
    assert_equal(jaxnn.read_table(folder).x, jaxnn.read_table(FRAME).x)
    with pytest.raises(ValueError, match="Parquet"):
        jaxnn.read_table(tmp_path)
