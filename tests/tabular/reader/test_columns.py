"""How `read_table` turns columns into features and labels, with and without a schema."""

import json

import numpy as np
import pytest

NAN = np.nan
PETS = "id,size,color,kind\n1,2.5,red,cat\n2,NA,blue,dog\n3,4,,cat\n4,#N/A,red,dog\n5,1,red,cat\n"


def test_text_and_missing_cells(read):
    table = read(PETS, ignore=["ID"])
    assert (table.feature_names, table.missing_cells) == (["size", "color=blue", "color=red"], 3)
    np.testing.assert_array_equal(table.x[:3], [[2.5, 0, 1], [NAN, 1, 0], [4, NAN, NAN]])


def test_numeric_classes_merge_and_sort_by_value(read):
    table = read("10,0.5\n1,0.5\n1.0,0.5\n 1,0.5\n9,0.5\n", label=0)
    assert (table.classes, table.y.tolist()) == (["1", "9", "10"], [2, 0, 0, 0, 1])


def test_number_targets_no_labels_and_numeric_categories(read):
    assert read("a,b\n1,2.5\n3,4\n", target="number").y.tolist() == [[2.5], [4]]
    table = read("a,b\n1,2.5\n3,4\n", label=None, categorical=["a"])
    assert table.y is None and table.x.tolist() == [[1, 0, 2.5], [0, 1, 4]]


def test_accents_are_one_class_however_they_are_composed(read):
    assert read("x,y\n1,caf\u00e9\n2,cafe\u0301\n3,tea\n").classes == ["café", "tea"]


@pytest.mark.parametrize("spelling", ["Cat", "cat.", "\uff43at"])
def test_variant_spellings_raise_unless_the_column_is_declared_categorical(read, spelling):
    with pytest.raises(ValueError, match=r"line 4, column 1 .*one value or two"):
        read(text := f"x,y\n1,cat\n2,dog\n3,{spelling}\n")
    assert len(read(text, categorical=["y"]).classes) == 3


def test_a_schema_matches_by_name_and_fixes_the_classes(read):
    schema = json.loads(json.dumps(read(PETS, ignore=[0]).schema))
    table = read("KIND,note,Color,size\ndog,hi,red,7\n", schema=schema)
    assert (table.x.tolist(), table.y.tolist(), table.classes) == ([[7, 0, 1]], [1], ["cat", "dog"])
    with pytest.warns(UserWarning, match="line 2.*'green'"):
        table = read("color,size\ngreen,7\n", schema=schema)
    assert table.x.tolist() == [[7, 0, 0]] and table.y is None
    with pytest.raises(ValueError, match="no column 'color'"):
        read("size,kind\n7,cat\n", schema=schema)
    with pytest.raises(ValueError, match=r"line 2.*'fox'"):
        read("size,color,kind\n7,red,fox\n", schema=schema)


def test_without_a_header_a_schema_matches_by_position(read):
    schema = read("a,1,2\nb,3,4\na,5,6\n", label=0).schema
    assert read("7,8\n", schema=schema).x.tolist() == [[7, 8]]
    assert read("b,7,8\n", schema=schema).y.tolist() == [1]
    with pytest.raises(ValueError, match="4 columns do not match"):
        read("b,7,8,9\n", schema=schema)


def test_other_cells_or_the_decimal_option_resolve_a_thousands_separator(read):
    assert read('x,y\n"1,234",a\n"2,000.5",b\n').x.tolist() == [[1234], [2000.5]]
    assert read("x;y\n1,234;a\n0,5;b\n").x.tolist() == [[1.234], [0.5]]
    assert read("x;y\n1,234;a\n5;b\n", decimal=".").x.tolist() == [[1234], [5]]
