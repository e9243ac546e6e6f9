"""Validates the columns once all rows have been read, and builds the `Table` and its schema.

The schema is a JSON description of the table, with one entry per column. If the user passed the
schema of an earlier table, the columns are checked against it. Otherwise a new schema is made.

Text and date columns hold an integer code per row. Each gets a lookup table of shape
`(features, codes + 1)` that converts the codes to features. Its last column is NaN, which
`MISSING_CODE` (-1) selects.

Errors are collected in `Problems`, whose `add` takes an optional last argument that groups similar
errors.
"""

from typing import cast

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.cells import quote_cell
from jaxnn.tabular._reader.collector import RowCollector
from jaxnn.tabular._reader.columns import MISSING_CODE, ColumnReader
from jaxnn.tabular._reader.features import CompactFeatures, get_feature_names
from jaxnn.tabular._reader.numbers import describe_ambiguity
from jaxnn.tabular._reader.problems import Problems
from jaxnn.tabular._reader.table import Table
from jaxnn.tabular._reader.totals import find_total_rows
from jaxnn.tabular._reader.vocabulary import build_vocabulary, match_vocabulary, resolve_markers

_RowSelection = slice | np.ndarray  # A boolean mask, or `slice(None)` to avoid a copy.
_PANDAS_ADVICE = "pandas may have made it missing, so read the file with keep_default_na=False."


def build_table(
    collector: RowCollector, schema: Json, *, drop_unlabelled: bool, day_first: bool | None
) -> Table | None:
    """Returns the table, or None if it has no rows or `collector.problems` has errors."""
    if not sum(map(len, collector.lines)):
        return None
    lines = np.concatenate([np.asarray(block, np.int32) for block in collector.lines])
    columns, problems = collector.columns, collector.problems
    label = next((column for column in columns if column.is_label), None)
    # A "kept" column is one that the `keep` option returns as unparsed text.
    features = [column for column in columns if not (column.is_label or column.is_kept)]
    # An unnamed, empty column is a spreadsheet's margin.
    features = [c for c in features if c.name != "" or c.kind is not None] or features

    if schema is None:
        resolve_markers(columns)
    # Rows of totals, as at the end of a spreadsheet, are not data.
    is_data = ~find_total_rows(columns, lines, problems, may_drop=not collector.keep_blank_rows)
    if schema is None:
        _check_second_header([label, *features] if label else features, lines, problems)
    if label:
        is_data &= _check_labels(label, lines, is_data & (not drop_unlabelled), problems)
    rows: _RowSelection = slice(None) if is_data.all() else is_data

    date_converter = _DateConverter(features, day_first)
    lookups = {}
    for column in [*features, label] if label else features:
        is_new = not column.entry  # Whether the column has no entry in an earlier schema.
        if is_new:
            column.entry = _make_entry(column)
        if column.kind == "text":
            lookups[column] = _make_category_lookup(column, rows, problems, is_new=is_new)
        elif column.kind == "date":
            lookups[column] = date_converter.make_lookup(column, problems)
        else:
            _check_numbers(column, collector, is_new=is_new)
    if problems.message():
        if problems.count_at(lines[0]) > 1 and not problems.final_note:
            problems.final_note = "the first row may hold units. If it does, remove it."
        return None

    if schema is None:
        layout, parser = collector.layout, collector.parser
        schema = {"label": label and label.entry, "columns": [c.entry for c in features]}
        schema |= {"header": layout.names is not None, "width": layout.width}
        optional = {"delimiter": parser.delimiter, "decimal": parser.known_mark}
        schema |= {name: value for name, value in optional.items() if value}
    y = None
    if label:
        labels = label.to_array()[rows]
        y = lookups[label][0, labels].astype(np.int32) if label in lookups else labels[:, None]
    # "Compact" means one category index per text column, instead of a one-hot encoding. Each span
    # gives the place of one table column in that matrix.
    x = CompactFeatures(_stack_features(features, lookups, len(lines))[rows], schema)
    missing_cells = sum(np.count_nonzero(np.isnan(x.values[:, s.compact.start])) for s in x.spans)
    ignored = filter(None, (reader.finish() for reader in collector.ignored))
    return Table(
        x=cast(np.ndarray, x),  # `Table` expands it to an array on first access.
        y=y,
        classes=schema["label"] and schema["label"]["classes"],
        feature_names=get_feature_names(schema),
        schema=schema,
        missing_cells=int(missing_cells),
        kept={c.name or f"column {c.position}": _get_cells(c, rows) for c in columns if c.is_kept},
        _ignored=tuple(column._replace(values=column.values[rows]) for column in ignored),
        _examples={column.position: column.examples for column in columns if not column.is_kept},
    )


def _make_entry(column: ColumnReader) -> Json:
    """Returns a column's schema entry. Its categories or date features are filled in later."""
    entry: Json = {"name": column.name, "position": column.position}
    entry["classes" if column.is_label else "categories"] = None
    not_missing = sorted(column.not_missing) or None
    optional = {"unit": column.unit, "missing": column.missing, "not_missing": not_missing}
    return entry | {name: value for name, value in optional.items() if value is not None}


def _get_cells(column: ColumnReader, rows: _RowSelection) -> list[str]:
    """Returns the text of a text column's cells, with "" for a missing cell."""
    return np.array([*column.codes, ""], object)[column.to_array()[rows]].tolist()


def _check_labels(
    label: ColumnReader, lines: np.ndarray, needs_label: np.ndarray, problems: Problems
) -> np.ndarray:
    """Returns which rows have a label, and records a problem for each row that needs one."""
    values = label.to_array()
    is_missing = values == MISSING_CODE if label.kind == "text" else np.isnan(values)
    set_missing = f"set the option missing to {{{label.name or label.position!r}: "
    for cell in () if label.entry else sorted(label.not_missing & label.codes.keys()):
        problem = f"{cell!r} could be a class or a missing label. If it is a class, "
        problem += f"{set_missing}[]}}. If not, {set_missing}[{cell!r}]}}."
        problems.add(label.first_lines[cell], label.title, problem)
    for line in lines[is_missing & (needs_label | is_missing.all())].tolist():
        problem = "the label is missing. "
        if label.kind == "text" and (markers := sorted(label.markers - {""})):
            problem += f"If {' or '.join(map(repr, markers))} is a class, {set_missing}[]}}. "
        elif label.kind == "text" and problems.line_noun == "row":
            problem += f"If a class is called NA or None, {_PANDAS_ADVICE} "
        problem += "If the row has no label, fill it in, set the option drop_unlabelled, or set "
        problem += "the option label to the right column."
        if line == lines[-1]:
            problem += " For a footer, set the option skip_footer."
        if line == lines[0]:
            problem += " If the row holds units, remove it."
        problems.add(line, label.title, problem, "label")
    return np.asarray(~is_missing)


def _check_numbers(column: ColumnReader, collector: RowCollector, *, is_new: bool) -> None:
    """Records a problem if the point in `1.234` may separate thousands, or if units are mixed."""
    parser, problems = collector.parser, collector.problems
    # A cell such as `1,234.5` also shows that the decimal mark is a point.
    point_is_decimal = parser.saw_decimal_point or parser.marks_from_commas == {"."}
    if column.first_ambiguous and not point_is_decimal:
        line, cell = column.first_ambiguous
        problems.add(line, column.title, describe_ambiguity(cell))
    if column.unit and column.first_unitless:
        line, cell = column.first_unitless
        others = "other cells" if is_new else "the schema's numbers"
        problem = (
            f"{quote_cell(cell)} has no {column.unit}, but {others} do, so it could be on another "
            "scale. Write all the numbers in one way."
        )
        problems.add(line, column.title, problem)


def _check_second_header(
    columns: list[ColumnReader], lines: np.ndarray, problems: Problems
) -> None:
    """Records a problem if the first data row looks like a second header.

    Such a row has no number or date, and each of its words occurs only once in its column. That is
    suspicious in a column whose values occur 5 times on average.
    """
    suspects = []
    for column in columns:
        first = column.to_array()[0]
        if np.isnan(first) or (column.kind in ("text", "date") and first == MISSING_CODE):
            continue
        if column.kind != "text" or np.count_nonzero(column.to_array() == first) > 1:
            return
        if 5 * len(column.codes) <= len(lines) and column.is_inferred:  # Not declared as text.
            suspects.append(column)
    if len(suspects) > 1 or any(column.is_label and len(columns) > 1 for column in suspects):
        first_cell = next(iter(suspects[-1].codes))
        problem = (
            f"{quote_cell(first_cell)} is in no other row, so this row looks like a "
            "second header. Remove it, or if it is data, name the column in the option categorical."
        )
        problems.add(lines[0], suspects[-1].title, problem)


def _make_category_lookup(
    column: ColumnReader, rows: _RowSelection, problems: Problems, *, is_new: bool
) -> np.ndarray:
    """Returns the lookup table from a text column's codes to indices of categories or classes.

    With `is_new`, this also finds the categories and stores them in the column's schema entry.
    """
    key = "classes" if column.is_label else "categories"
    if is_new:
        column.entry[key] = build_vocabulary(column, column.to_array()[rows], problems)
    index_of = match_vocabulary(column, column.entry[key])
    unseen = [] if is_new else [cell for cell, index in index_of.items() if index < 0]
    if column.is_label:
        for cell in unseen:
            listed = ", ".join(map(quote_cell, column.entry[key][:10]))
            problem = (
                f"the class {quote_cell(cell)} is not among the schema's, which start with "
                f"{listed}. Fix the label, or train with it."
            )
            problems.add(column.first_lines[cell], column.title, problem, "class")
    elif unseen and not problems.message():
        listed = ", ".join(map(quote_cell, unseen[:5])) + (", ..." if len(unseen) > 5 else "")
        problem = f"unseen categories become all zeros: {listed}"
        problems.warn(column.first_lines[unseen[0]], column.title, problem)
    # `pandas.read_csv` turns a category such as `NA` into a missing cell.
    absent = sorted(column.not_missing.intersection(column.entry[key]) - column.codes.keys())
    if absent and problems.line_noun == "row" and "" in column.markers and column.missing is None:
        row = int(np.argmin(column.to_array()))
        problems.warn(row, column.title, f"if this was {quote_cell(absent[0])}, {_PANDAS_ADVICE}")
    return np.array([[*index_of.values(), np.nan]])


class _DateConverter:
    """A converter of date columns to features, which decides whether the day is written first."""

    def __init__(self, columns: list[ColumnReader], day_first: bool | None) -> None:
        self._day_first_option = day_first
        self._timestamps = {c: list(map(dates.parse, c.codes)) for c in columns if c.kind == "date"}
        # For each column, the order that its first unambiguous date implies, or None.
        self._implied_day_first = {
            column: next((t.day_first for t in timestamps if t and t.day_first is not None), None)
            for column, timestamps in self._timestamps.items()
        }

    def _decide_day_first(self, column: ColumnReader) -> bool | None:
        """Consults the option, the column's dates, the other columns and the schema, in order."""
        if self._day_first_option is not None:
            return self._day_first_option
        if self._implied_day_first[column] is not None:
            return self._implied_day_first[column]
        orders_in_table = set(self._implied_day_first.values()) - {None}
        if len(orders_in_table) == 1:
            return orders_in_table.pop()
        return column.entry.get("day_first")

    def make_lookup(self, column: ColumnReader, problems: Problems) -> np.ndarray:
        """Checks a date column, completes its schema entry, and returns its lookup table."""
        day_first = self._decide_day_first(column)
        # Invalid cells, which are reported below, count as 1 January 1970.
        placeholder = dates.Timestamp(0, 0, hours=None, utc_offset=0)
        timestamps = [timestamp or placeholder for timestamp in self._timestamps[column]]
        is_new = "date" not in column.entry
        # "date" lists the names of the column's features, such as "days" and "year sin".
        names = column.entry.setdefault("date", dates.choose_features(timestamps))
        self._check_cells(column, day_first, problems)
        # Beside `1:05:30`, the cell `59:30` has minutes and seconds, and not hours and minutes.
        if is_new and names[0] == "hours" and any(cell.count(":") == 2 for cell in column.codes):
            for cell, timestamp in zip(column.codes, timestamps, strict=True):
                if cell.count(":") == 1 and (timestamp.hours or 0) > 24:
                    problem = f"{quote_cell(cell)} could be hours or minutes. Write all as h:mm:ss."
                    problems.add(column.first_lines[cell], column.title, problem, "duration")
        if day_first is not None:
            column.entry.setdefault("day_first", day_first)
        features = dates.compute_features(timestamps, day_first, names)
        return np.pad(features, [(0, 0), (0, 1)], constant_values=np.nan)

    def _check_cells(
        self, column: ColumnReader, day_first: bool | None, problems: Problems
    ) -> None:
        expects_date = column.entry["date"][0] == "days"  # As opposed to only a time of day.
        schema_agrees = column.entry.get("day_first") in (None, day_first)
        contradicts_schema = self._day_first_option is None and not schema_agrees
        for cell, timestamp in zip(column.codes, self._timestamps[column], strict=True):
            line = column.first_lines[cell]
            if timestamp is None or timestamp.has_date != expects_date:
                problems.add(line, column.title, column.describe_invalid_cell(cell), "invalid")
            elif dates.may_be_a_century_late(cell, timestamp):
                problem = "would be far in the future. Write the years with four digits."
                problems.add(line, column.title, f"{quote_cell(cell)} {problem}", "century")
            elif timestamp.days_if_day_first != timestamp.days_if_month_first and (
                day_first is None or (contradicts_schema and timestamp.day_first is None)
            ):
                problem = "could have the day or the month first"
                if contradicts_schema:
                    problem += ", since the schema has the other order than this file"
                problem += ". Set the option day_first."
                problems.add(line, column.title, f"{quote_cell(cell)} {problem}")
                break
            elif timestamp.day_first not in (None, day_first):
                problem = f"is not a valid date with the {'day' if day_first else 'month'} first."
                problem += " Fix it, or see the option day_first."
                problems.add(line, column.title, f"{quote_cell(cell)} {problem}", "order")


def _stack_features(
    columns: list[ColumnReader], lookups: dict[ColumnReader, np.ndarray], num_rows: int
) -> np.ndarray:
    """Returns the matrix of all columns' features, with one category index per text column.

    This empties the columns: each block of rows is freed once copied, to limit peak memory.
    """
    width = sum(len(lookups[column]) if column in lookups else 1 for column in columns)
    values = np.empty((num_rows, width))
    start = 0
    while columns[0].blocks:
        features = []
        for column in columns:
            block = column.blocks.pop(0)
            features.append(lookups[column][:, block] if column in lookups else block[None])
        stop = start + features[0].shape[1]
        values[start:stop] = np.concatenate(features).T
        start = stop
    return values
