"""`read_table`, and the arrays that it builds from the columns."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Path
from jaxnn._tables import roles
from jaxnn._tables.body import read_body
from jaxnn._tables.cells import Numbers, quoted
from jaxnn._tables.columns import MISSING_CODE, Column
from jaxnn._tables.head import Head, read_head
from jaxnn._tables.roles import ColumnKey, Schema
from jaxnn._tables.separator import find_separator
from jaxnn._tables.source import opened

MAX_ONE_HOT_CELLS = 2**30
_HEAD_CHARACTERS = 2**18


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """What `read_table` returns.

    Args:
        x: Float64 features of shape `(rows, features)`, NaN where missing.
        y: Int32 indices into `classes`, float64 targets of shape `(rows, 1)`, or None.
        classes: The classes' names, in numeric order if all are numbers. None for other targets.
        feature_names: One for each column of `x`. A category's is `column=category`.
        schema: Plain JSON data that makes another file read in the same way.
        missing_cells: How many of the file's feature cells are missing.
    """

    x: np.ndarray
    y: np.ndarray | None
    classes: list[str] | None
    feature_names: list[str]
    schema: Schema = dataclasses.field(repr=False)
    missing_cells: int


def read_table(
    path: Path,
    *,
    label: ColumnKey | None = -1,
    target: str = "class",
    ignore: Iterable[ColumnKey] = (),
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    schema: Schema | None = None,
    categorical: Iterable[ColumnKey] = (),
    decimal: str | None = None,
) -> Table:
    """Reads a delimited text file. What is unclear raises a ValueError with the line and column.

    Args:
        path: A local file, which may be gzipped.
        label: The label column's name or position from 0. None reads no labels.
        target: `"class"`, or `"number"` for regression.
        ignore: Columns to leave out, such as ids.
        header: Whether the first row holds names. None looks at the rows.
        delimiter: One character, where `" "` is any run of white space. None looks at the rows.
        encoding: The text's encoding.
        schema: Another table's `schema`. It fixes the features, their order and categories, the
            label column (which may be absent) and the classes.
        categorical: Columns to read as text even though they hold numbers.
        decimal: `"."` or `","`, for a file in which `1,234` could be either number.
    """
    checks.choice("target", target, ["class", "number"])
    checks.choice("decimal", decimal, [None, ".", ","])
    header = None if header is None else checks.flag("header", header)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, but got {delimiter!r}.")
    ignore, categorical = roles.as_keys(ignore), roles.as_keys(categorical)
    expected = [label, *ignore, *categorical]
    if schema is not None:
        expected += [entry["name"] for entry in _entries(schema)]
    known = {key.lower() for key in expected if isinstance(key, str)}
    with opened(path, encoding) as source:
        first, text = source.block(_HEAD_CHARACTERS)
        while text.count("\n") < 30 and (more := source.block(_HEAD_CHARACTERS)[1]):
            text += more
        if not text.strip():
            raise ValueError("the file has no rows.")
        delimiter = delimiter or find_separator(text)
        head = read_head(source.records(first, text, delimiter), header, known)
        if schema is None:
            features, answer = roles.from_options(head, label, target, ignore, categorical)
        else:
            features, answer = roles.from_schema(head, schema, label is not None, ignore)
        read_body(source, head, [*features, *filter(None, [answer])], delimiter, Numbers(decimal))
        if schema is None:
            # An unnamed, empty column is a spreadsheet's margin.
            features = [c for c in features if c.name != "" or c.is_text is not None] or features
            schema = _describe(head, features, answer)
        x, missing = _features(features, schema)
        classes = schema["label"] and schema["label"]["classes"]
        y = _labels(answer, classes) if answer else None
    return Table(x, y, classes, _feature_names(schema), schema, missing)


def _entries(schema: Any) -> list[dict[str, Any]]:
    checks.arrays_in("schema", schema, ["columns", "label", "header", "width"])
    return [*schema["columns"], *filter(None, [schema["label"]])]


def _describe(head: Head, features: list[Column], answer: Column | None) -> Schema:
    rows = sum(map(len, features[0].blocks))

    def entry(column: Column, values: str) -> dict[str, Any]:
        vocabulary = column.vocabulary(rows) if column.is_text else None
        return {"name": column.name, "position": column.position, values: vocabulary}

    return {
        "label": answer and entry(answer, "classes"),
        "columns": [entry(column, "categories") for column in features],
        "header": head.names is not None,
        "width": head.width,
    }


def _feature_names(schema: Schema) -> list[str]:
    names: list[str] = []
    for entry in schema["columns"]:
        name, categories = entry["name"] or f"column {entry['position']}", entry["categories"]
        names += [name] if categories is None else [f"{name}={value}" for value in categories]
    return names


def _features(columns: list[Column], schema: Schema) -> tuple[np.ndarray, int]:
    """The feature matrix, and the number of missing cells."""
    vocabularies = [entry["categories"] for entry in schema["columns"]]
    rows, one_hot = sum(map(len, columns[0].blocks)), sum(map(len, filter(None, vocabularies)))
    if rows * one_hot > MAX_ONE_HOT_CELLS:
        raise ValueError(
            f"{rows:,} rows of {one_hot:,} categories pass the limit of {MAX_ONE_HOT_CELLS:,} "
            "cells. Name the text columns with the most values in the option ignore."
        )
    recodings = list(map(_category_codes, columns, vocabularies))
    x, missing, start = np.empty((rows, one_hot + vocabularies.count(None))), 0, 0
    while columns[0].blocks:  # Each block is let go as it is copied.
        parts = []
        for column, vocabulary, recoding in zip(columns, vocabularies, recodings, strict=True):
            block = column.blocks.pop(0)
            if block.dtype.kind == "f":  # Numbers, or missing cells above a column's first word.
                gaps = np.isnan(block)
                parts.append(np.broadcast_to(block, (len(vocabulary or [None]), len(block))))
            else:
                gaps = block == MISSING_CODE
                flags = np.arange(len(vocabulary))[:, None] == recoding[block]
                parts.append(np.where(gaps, np.nan, flags))
            missing += int(np.count_nonzero(gaps))
        x[start : start + len(block)] = np.concatenate(parts).T
        start += len(block)
    return x, missing


def _category_codes(column: Column, vocabulary: list[str] | None) -> np.ndarray:
    recoding, unseen = column.recoding(vocabulary or [])
    if unseen:
        problem = f"unseen categories become all zeros: {', '.join(map(quoted, unseen[:5]))}"
        problem += ", ..." if len(unseen) > 5 else ""
        column.warn(unseen[0], problem)
    return recoding


def _labels(column: Column, classes: list[str] | None) -> np.ndarray:
    values = np.concatenate(column.blocks)
    if classes is None:
        return values[:, None]
    recoding, unknown = column.recoding(classes)
    if unknown:
        raise column.error(
            column.first_lines[unknown[0]],
            f"the class {quoted(unknown[0])} is not among the schema's, which start with "
            f"{', '.join(map(quoted, classes[:10]))}. Mend the label, or train with this class.",
        )
    return recoding[values]
