"""`read_table` gives the same result however a table's text file is formatted."""

import csv
import gzip
import io

import numpy as np
import pytest

X = [[5.1, 3.5], [4.9, -3.0], [0.25, 10.0], [7.0, 3.25], [6.5, 2.0], [1.5, 0.5]]
ROWS = [f"{a},{b},{name}" for (a, b), name in zip(X, ["cat", "dog"] * 3, strict=True)]
BODY = "\n".join(ROWS) + "\n"
CLEAN = "length,width,kind\n" + BODY


def map_lines(text, change):
    return "".join(change(i, line) + "\n" for i, line in enumerate(text.splitlines()))


FORMATS = {
    "clean": lambda t: t,
    "semicolons": lambda t: t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "pipes": lambda t: t.replace(",", "|"),
    "runs of spaces": lambda t: map_lines(t, lambda i, s: " " + s.replace(",", " " * (1 + i % 3))),
    "doubled tabs": lambda t: t.replace(",", "\t").replace("\t10", "\t\t10"),
    "decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": lambda t: t.replace(",", "\t").replace(".", ","),
    "decimal commas and spaces": lambda t: t.replace(",", " ").replace(".", ","),
    "quoted decimal commas": lambda t: FORMATS["quoted"](t).replace(".", ","),
    "bom": lambda t: "\ufeff" + t,
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "no final line end": str.rstrip,
    "quoted": lambda t: map_lines(t, lambda i, s: '"' + s.replace(",", '","') + '"'),
    "padded": lambda t: t.replace(",", " , "),
    "padded quotes": lambda t: FORMATS["quoted"](t).replace(",", ", "),
    "blank rows": lambda t: "\n" + t.replace("\n", "\n\n", 2) + ",,\n  \n",
    "trailing separators": lambda t: t.replace("\n", ",,\n"),
    "title": lambda t: "Pets of 2024\n\n" + t,
    "padded title": lambda t: "Pets,,\n,,\n" + t,
    "excel hint": lambda t: "sep=;\n" + t.replace(",", ";"),
    "exponents": lambda t: t.replace("10.0", "1E+01").replace("0.25", ".25"),
    "unicode minus": lambda t: t.replace("-", "\u2212"),
    "utf-16": lambda t: t.encode("utf-16"),
    "gzip": lambda t: gzip.compress(t.encode()),
}


def assert_has_expected_data(table):
    assert (table.x.dtype, table.y.dtype) == (np.float64, np.int32)
    assert (table.x.tolist(), table.y.tolist(), table.classes) == (X, [0, 1] * 3, ["cat", "dog"])


@pytest.mark.parametrize("reformat", FORMATS.values(), ids=FORMATS)
def test_every_format_is_read_with_and_without_a_header(read, reformat):
    assert_has_expected_data(read(reformat(BODY)))
    assert_has_expected_data(table := read(reformat(CLEAN)))
    assert table.feature_names == ["length", "width"]


@pytest.mark.parametrize(("corner", "name"), [('"",', '"{}"'), ("", '"r{}"'), (",", "{}.0")])
def test_row_names_are_not_a_feature(read, corner, name):
    text = map_lines(CLEAN, lambda i, s: (f"{name.format(i)}," if i else corner) + s)
    assert_has_expected_data(read(text))


def test_another_encoding_needs_to_be_named(read):
    content = CLEAN.replace("length", "länge").encode("cp1252")
    with pytest.raises(ValueError, match=r"line 1, column \d.*encoding"):
        read(content)
    assert read(content, encoding="cp1252").feature_names[0] == "länge"


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_survive_the_csv_writer_in_many_blocks(read, monkeypatch, seed):
    monkeypatch.setattr("jaxnn.tabular._reader.read._FIRST_BLOCK_CHARACTERS", 500)
    monkeypatch.setattr("jaxnn.tabular._reader.collector._BLOCK_CHARACTERS", 300)
    rng, delimiter = np.random.default_rng(seed), ",;\t"[seed % 3]
    x = rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-8, 8, (200, 3))
    x[rng.random(x.shape) < 0.02] = np.nan
    classes = sorted(["plain", "été", 'a "b", c;', "two\nlines"][: 2 + seed % 4])
    y, file = rng.integers(len(classes), size=200), io.StringIO()
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(["a", "label", "b", "c"])
    for row, label in zip(x.tolist(), y, strict=True):
        cells = [rng.choice(["", "NA", "?"]) if np.isnan(v) else repr(v) for v in row]
        cells = [c.replace(".", ",") for c in cells] if seed % 6 == 1 else cells
        writer.writerow([cells[0], classes[label], *cells[1:]])
    table = read(file.getvalue(), label="label")
    np.testing.assert_array_equal(table.x, x)
    assert (table.y.tolist(), table.classes) == (y.tolist(), classes)
