"""Cells such as `NA` that may be categories, and durations such as `1h 25m`."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import jaxnn
from jaxnn._cli import main

NAN = np.nan
assert_equal = np.testing.assert_array_equal


@pytest.fixture(params=["csv", "xlsx", "frame"])
def read_columns(request, tmp_path):
    """Returns a function that reads a dict of columns from a CSV file, a workbook or a frame."""

    def read_columns(columns, **options):
        source = frame = pd.DataFrame(columns)
        if request.param == "csv":
            frame.to_csv(source := tmp_path / "t.csv", index=False)
        elif request.param == "xlsx":
            book = openpyxl.Workbook()
            for row in [list(columns), *zip(*columns.values(), strict=True)]:
                book.active.append(row)
            book.save(source := tmp_path / "t.xlsx")
        return jaxnn.read_table(source, header=True, **options)

    return read_columns


CATEGORIES = [
    ["NA", "EU", "SA"],
    ["NA", "APAC", "EMEA"],
    ["Na", "Cl", "K"],
    ["None", "Mild", "Severe"],
    ["null", "int", "text"],
    ["N/A", "Yes", "No"],
    ["nan", "roti", "rice"],
]


@pytest.mark.parametrize("cells", CATEGORIES, ids="-".join)
def test_a_marker_that_may_be_a_word_is_a_category_now_and_with_the_schema(read_columns, cells):
    table = read_columns({"a": cells, "b": [1, 2, 3]}, label=None)
    assert table.missing_cells == 0 and f"a={cells[0]}" in table.feature_names
    new = read_columns({"a": cells[:1], "b": [1]}, schema=table.schema)
    assert_equal(new.x, table.x[:1])


@pytest.mark.parametrize("cells", [c for c in CATEGORIES if c[0] != "None"], ids="-".join)
def test_such_a_label_raises_and_is_never_dropped(read, cells):
    text = "x,y\n" + "".join(f"{i},{cell}\n" for i, cell in enumerate(cells))
    for drop in (False, True):
        with pytest.raises(ValueError, match=r"line 2.*option missing to \{'y': \[\]\}") as error:
            read(text, drop_unlabelled=drop)
        assert "drop_unlabelled" not in str(error.value)
    assert read(text, missing={"y": []}).classes == sorted(cells)
    assert read(text, missing={"y": cells[:1]}, drop_unlabelled=True).classes == sorted(cells[1:])


def test_the_command_line_shows_the_flag_that_keeps_the_class(tmp_path, capsys):
    (path := tmp_path / "t.csv").write_text("x,y\n1,NA\n2,EU\n3,SA\n")
    assert main(["inspect", str(path), "--no-cache"]) == 1
    assert "set --missing 'y'=. If not, set --missing 'y'='NA'." in capsys.readouterr().err
    assert main(["inspect", str(path), "--no-cache", "--missing", "y="]) == 0
    assert "3 classes: EU, NA, SA" in capsys.readouterr().out


def test_namibia_is_a_country_even_if_numbers_use_na_for_missing(read):
    table = read("land,size\nNA,1\nZA,NA\n,3\nNULL,4\n", label=None)
    assert_equal(table.x, [[1, 0, 1], [0, 1, NAN], [NAN, NAN, 3], [NAN, NAN, 4]])


def test_na_is_not_merged_with_empty_cells(read):
    table = read("region,size\nNA,1\nEurope,2\n,3\n", label=None)
    assert_equal(table.x, [[0, 1, 1], [1, 0, 2], [NAN, NAN, 3]])


@pytest.mark.parametrize(
    "rows",
    [
        "NA,1 male,2 female,3",
        "NA,1 M,2 F,3",
        "NA,1 YES,2 NO,3",
        "null,1 true,2 false,3",
        "N/A,1 red,N/A blue,3",
        "n/a,1 red,2 blue,3 ?,4",
    ],
)
def test_ordinary_markers_are_missing(read, rows):
    text = "\n".join(["a,b", *rows.split()])
    table = read(text, label=None, header=True)
    assert table.x.shape[1] == 3 and np.isnan(table.x[0, :2]).all()
    with pytest.raises(ValueError, match=r"label is missing. If .* is a class.*option missing"):
        read(text, label="a")
    assert len(read(text, label="a", drop_unlabelled=True)) == 2


def test_the_order_of_the_rows_does_not_decide(read, monkeypatch):
    monkeypatch.setattr("jaxnn.tabular._reader.read._FIRST_BLOCK_CHARACTERS", 300)
    table = read("a,b,c,d\n" + "NA,None,N/A,1\n" * 99 + "EU,Mild,red,N/A\n", label=None)
    assert table.feature_names == ["a=EU", "a=NA", "b=Mild", "b=None", "c=red", "d"]
    assert_equal(table.x[[0, -1]], [[0, 1, 0, 1, NAN, 1], [1, 0, 1, 0, 1, NAN]])


def test_a_code_that_only_new_rows_have_is_unseen_except_with_a_released_schema(read):
    schema = read("a,y\nEU,US\nSA,FR\n", header=True).schema
    with pytest.warns(UserWarning, match="unseen.*'NA'"):
        assert_equal(read("a\nNA\n", schema=schema).x, [[0, 0]])
    with pytest.raises(ValueError, match="the class 'NA' is not among"):
        read("a,y\nEU,US\nEU,NA\n", schema=schema, drop_unlabelled=True)
    released = schema | {"columns": [{"name": "a", "position": 0, "categories": ["EU", "SA"]}]}
    assert_equal(read("a\nNA\n", schema=released).x, [[NAN, NAN]])


def test_a_category_that_pandas_made_missing_is_pointed_out(read):
    schema = read("a,y\nEU,1\nNA,2\n").schema
    frame = pd.DataFrame({"a": ["EU", None, "SA"], "y": [1, 2, 1]})
    with pytest.warns(UserWarning, match=r"row 1.*'NA'.*keep_default_na=False"):
        jaxnn.read_table(frame[:2], schema=schema)
    with pytest.raises(ValueError, match=r"row 1.*keep_default_na=False"):
        jaxnn.read_table(frame, label="a")


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize(
    "form",
    [
        "{}h {}m",
        "{} h {} min",
        "{}d {}h",
        "{}h{:02}",
        "{} hours, {} minutes",
        "{} Std. {} Min.",
        "{} days 00:{:02}:00",
        "PT{}H{}M",
        "{}h {}m ago",
        "{} ft {} in",
    ],
)
def test_durations_raise_unless_declared_categorical(read, form, rows):
    cells = [form.format(1 + i % 7, 10 + i % 29) for i in range(rows)] + ["45m", "2h"]
    text = "time;y\n" + "".join(f"{cell};{i % 2}\n" for i, cell in enumerate(cells))
    with pytest.raises(ValueError, match=r"line 2.*durations.*one unit"):
        read(text, header=True)
    assert read(text, header=True, categorical=["time"]).x.shape[1] == len(set(cells))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("45m 2h 50m", "'2h' is in 'h'"),
        ("59:30 1:01:10 48:02", "'59:30' could be hours or minutes"),
        (" ".join(f"{i % 40}{'dh'[i % 2]}" for i in range(99)), "durations"),
        (" ".join(f"{i % 3}時間{i % 59}分" for i in range(400)), "durations"),
        ("1h2 2h2 3h2", "durations"),
    ],
)
def test_two_units_are_never_read_as_one(read, cells, message):
    with pytest.raises(ValueError, match=message):
        read("\n".join(["time", *cells.split()]), label=None, header=True)


def test_one_unit_is_a_number_and_codes_or_bands_are_categories(read):
    def read_cells(*cells):
        return read("\n".join(["a", *cells]), label=None, header=True, delimiter=",").x

    assert_equal(read_cells("45m", "90m"), [[45], [90]])
    assert read_cells("2D", "3D", "2D").shape == read_cells("1st", "2nd", "1st").shape == (3, 2)
    bands = ["< 1 year", "10+ years", *(f"{i} years" for i in range(1, 10))]
    assert read_cells(*bands * 2).shape == (22, 11)
