"""Once all cells are in: checks the columns, describes them, and builds the table."""

import numpy as np

from jaxnn._core.types import Json, Unchecked
from jaxnn.tabular._reader import dates
from jaxnn.tabular._reader.body import Body
from jaxnn.tabular._reader.cells import quoted
from jaxnn.tabular._reader.columns import MISSING_CODE, Column
from jaxnn.tabular._reader.features import Coded, Table, feature_names
from jaxnn.tabular._reader.numbers import either
from jaxnn.tabular._reader.problems import Problems
from jaxnn.tabular._reader.totals import rows_of_totals
from jaxnn.tabular._reader.vocabulary import matched, vocabulary


def assemble(
    body: Body, schema: Json, *, drop_unlabelled: bool, day_first: bool | None
) -> Table | None:
    """None: `body.problems` has the reasons."""
    if not sum(map(len, body.lines)):
        return None
    lines = np.concatenate([np.asarray(block, np.int32) for block in body.lines])
    problems = body.problems
    answer = next((column for column in body.columns if column.is_label), None)
    # An unnamed, empty column is a spreadsheet's margin.
    features = [column for column in body.columns if not (column.is_label or column.is_kept)]
    features = [c for c in features if c.name != "" or c.kind is not None] or features
    is_data = ~rows_of_totals(body.columns, lines, problems, may_go=not body.keeps_blanks)
    if schema is None:
        _look_for_second_header([*filter(None, [answer]), *features], lines, problems)
    if answer:
        is_data &= _labelled(answer, lines, is_data & (not drop_unlabelled), problems)
    kept: Unchecked = slice(None) if is_data.all() else is_data
    order, lookups = _Order(features, day_first), {}
    for column in [*features, *filter(None, [answer])]:
        given, column.entry = column.entry, column.entry or _entry(column)
        if column.kind == "text":
            lookups[column] = _categories(column, kept, problems, is_new=not given)
        elif column.kind == "date":
            lookups[column] = order.features(column, problems)
        else:
            _check_numbers(column, body, is_new=not given)
    if problems.message():
        if problems.count_at(lines[0]) > 1 and not problems.last_advice:
            problems.last_advice = "the first row may hold units. If it does, remove it."
        return None
    if schema is None:
        written = {"delimiter": body.numbers.delimiter, "decimal": body.numbers.known_mark}
        schema = {
            "label": answer and answer.entry,
            "columns": [column.entry for column in features],
            "header": body.head.names is not None,
            "width": body.head.width,
        } | {name: value for name, value in written.items() if value}
    y = answer.whole()[kept] if answer else None
    if answer and y is not None:
        y = lookups[answer][0, y].astype(np.int32) if answer in lookups else y[:, None]
    values = _values(features, lookups, len(lines))[kept]
    x: Unchecked = Coded(values, schema)
    missing = sum(np.count_nonzero(np.isnan(values[:, span.coded.start])) for span in x.spans)
    classes = schema["label"] and schema["label"]["classes"]
    copied = {
        column.name or f"column {column.position}": np.array([*column.codes, ""], object)[
            column.whole()[kept]
        ].tolist()
        for column in body.columns
        if column.is_kept
    }
    aside = filter(None, (column.whole() for column in body.ignored))
    ignored = tuple(column._replace(values=column.values[kept]) for column in aside)
    examples = {column.position: column.examples for column in body.columns if not column.is_kept}
    return Table(
        x, y, classes, feature_names(schema), schema, int(missing), copied, ignored, examples
    )


def _entry(column: Column) -> Json:
    entry = {"name": column.name, "position": column.position}
    optional = {"unit": column.unit, "missing": column.missing}
    values = {"classes" if column.is_label else "categories": None}
    return entry | values | {name: value for name, value in optional.items() if value is not None}


def _labelled(
    answer: Column, lines: np.ndarray, must: np.ndarray, problems: Problems
) -> np.ndarray:
    values = answer.whole()
    gaps = values == MISSING_CODE if answer.kind == "text" else np.isnan(values)
    for line in lines[gaps & (must | gaps.all())].tolist():
        problem = "the label is missing. Fill it in, set the option drop_unlabelled, or set the "
        problem += "option label to the right column."
        problem += " For a footer, set the option skip_footer." * bool(line == lines[-1])
        problem += " If the row holds units, remove it." * bool(line == lines[0])
        problems.add(line, answer.title, problem, "label")
    return np.asarray(~gaps)


def _check_numbers(column: Column, body: Body, *, is_new: bool) -> None:
    if column.doubt and not body.numbers.point_is_proved and body.numbers.shown != {"."}:
        body.problems.add(column.doubt[0], column.title, either(column.doubt[1]))
    if column.unit and column.bare:
        (line, cell), others = column.bare, "other cells" if is_new else "the schema's numbers"
        problem = (
            f"{quoted(cell)} has no {column.unit}, but {others} do, so it could be on another "
            "scale. Write all the numbers in one way."
        )
        body.problems.add(line, column.title, problem)


def _look_for_second_header(columns: list[Column], lines: np.ndarray, problems: Problems) -> None:
    """A first row with no number or date, whose words never come again where all others do."""
    lone = []
    for column in columns:
        first = column.whole()[0]
        if np.isnan(first) or (column.kind in ("text", "date") and first == MISSING_CODE):
            continue
        if column.kind != "text" or np.count_nonzero(column.whole() == first) > 1:
            return
        if 5 * len(column.codes) <= len(lines) and column.is_guessed:
            lone.append(column)
    if len(lone) > 1 or any(column.is_label and len(columns) > 1 for column in lone):
        problem = (
            f"{quoted(next(iter(lone[-1].codes)))} is in no other row, so this one looks like a "
            "second header. Remove it, or if it is data, name the column in the option categorical."
        )
        problems.add(lines[0], lone[-1].title, problem)


def _categories(column: Column, kept: Unchecked, problems: Problems, *, is_new: bool) -> np.ndarray:
    """Each code's index among the entry's values. The last is for `MISSING_CODE`."""
    field, codes = "classes" if column.is_label else "categories", column.whole()[kept]
    if is_new:
        column.entry[field] = vocabulary(column, codes, problems)
    index = matched(column, column.entry[field])
    unseen = [] if is_new else [cell for cell, i in index.items() if i < 0]
    for cell in unseen if column.is_label else ():
        problem = (
            f"the class {quoted(cell)} is not among the schema's, which start with "
            f"{', '.join(map(quoted, column.entry[field][:10]))}. Mend the label, or train with it."
        )
        problems.add(column.first_lines[cell], column.title, problem, "class")
    if unseen and not column.is_label and not problems.message():
        some = ", ".join(map(quoted, unseen[:5])) + (", ..." if len(unseen) > 5 else "")
        problem = f"unseen categories become all zeros: {some}"
        problems.warn(column.first_lines[unseen[0]], column.title, problem)
    return np.array([[*index.values(), np.nan]])


class _Order:
    """Whether the day comes first: by the option, the column, the others, or else the schema."""

    def __init__(self, columns: list[Column], given: bool | None) -> None:
        self.given = given
        self.moments = {c: list(map(dates.fields, c.codes)) for c in columns if c.kind == "date"}
        self.shown = {
            column: [m.order for m in moments if m and m.order is not None][:1]
            for column, moments in self.moments.items()
        }

    def features(self, column: Column, problems: Problems) -> np.ndarray:
        anywhere = {order for orders in self.shown.values() for order in orders}
        clues = [self.given, *self.shown[column], *(anywhere if len(anywhere) == 1 else ())]
        first = next((clue for clue in clues if clue is not None), column.entry.get("day_first"))
        found = [moment or dates.Moment(0, 0, None, 0) for moment in self.moments[column]]
        parts = column.entry.setdefault("date", dates.parts_for(found))
        has_turned = self.given is None and column.entry.get("day_first") not in (None, first)
        for cell, moment in zip(column.codes, self.moments[column], strict=True):
            line = column.first_lines[cell]
            if moment is None or moment.has_date != (parts[0] == "days"):
                problems.add(line, column.title, column.stray(cell), "stray")
            elif dates.may_be_a_century_late(cell, moment):
                problem = "would be far in the future. Write the years with four digits."
                problems.add(line, column.title, f"{quoted(cell)} {problem}", "century")
            elif moment.day_first != moment.month_first and (
                first is None or (has_turned and moment.order is None)
            ):
                why = ", since the schema has the other order than this file" * has_turned
                problem = f"could have the day or the month first{why}. Set the option day_first."
                problems.add(line, column.title, f"{quoted(cell)} {problem}")
                break
            elif moment.order not in (None, first):
                problem = f"is no date with the {'day' if first else 'month'} first."
                problem += " Mend it, or see the option day_first."
                problems.add(line, column.title, f"{quoted(cell)} {problem}", "order")
        if first is not None:
            column.entry.setdefault("day_first", first)
        return np.pad(dates.features(found, first, parts), [(0, 0), (0, 1)], constant_values=np.nan)


def _values(columns: list[Column], lookups: dict[Column, np.ndarray], rows: int) -> np.ndarray:
    for column in lookups:
        column.whole()
    width = sum(len(lookups[column]) if column in lookups else 1 for column in columns)
    values, start = np.empty((rows, width)), 0
    while columns[0].blocks:  # Each block is let go as it is copied.
        blocks = {column: column.blocks.pop(0) for column in columns}
        parts = [
            lookups[c][:, block] if c in lookups else block[None] for c, block in blocks.items()
        ]
        values[start : (start := start + parts[0].shape[1])] = np.concatenate(parts).T
    return values
