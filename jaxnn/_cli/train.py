"""`jaxnn train`."""

import dataclasses
import sys
from argparse import Namespace

import jax

import jaxnn
from jaxnn._cli import figure, files, inspect, output, report
from jaxnn._core.types import Json


def run(options: Namespace) -> None:
    """Train an ensemble on a labelled table, save it, and report its out-of-fold figures."""
    files.check_writable(options.out, options.force, options.file)
    if options.plot:
        files.check_writable(options.plot, options.force, options.file, options.out)
        figure.check_format(options.plot)
    (table, columns), key = files.read_for_training(options), jax.random.key(options.seed)
    output.say_early(
        "\n".join(inspect.what_was_read(table)), sys.stderr if options.json else sys.stdout
    )
    chosen = "seconds", "hidden", "epochs", "learning_rate", "batch_size"
    saved = jaxnn.tabular.train(
        table, key=key, **columns, **{name: vars(options)[name] for name in chosen}
    )
    saved = dataclasses.replace(saved, metadata=saved.metadata | {"seed": options.seed})
    jaxnn.save(options.out, **vars(saved))
    figures = report.of(saved.metadata["out_of_fold"], table.classes)
    if options.plot:
        figure.save(options.plot, saved, table, figures, key)
    told = "training_rows", "held_out_rows", "epochs", "out_of_time", "folds"
    facts = {name: saved.metadata[name] for name in told}
    named = {"group": options.group, "time": options.time}
    for finding in facts["folds"]["found"]:
        named["time" if finding["kind"] == "drift" else "group"] = finding["column"]
    facts["folds"] = facts["folds"] | named
    if options.json:
        size = {"rows": len(table), "features": len(table.feature_names)}
        read = {
            "label": inspect.name_of(table.schema["label"]),
            "missing_cells": table.missing_cells,
        }
        return output.print_json(size | read | facts | figures)
    print(f"\n{_how_trained(saved.metadata, options.seconds)}")
    for finding in facts["folds"]["found"]:
        print(output.printable(finding["text"]))
    print(f"\n{output.printable(_which_rows(facts['folds']))}")
    report.show(figures)
    print(f"\nSaved {output.printable(options.out)}")


def _how_trained(metadata: Json, seconds: float | None) -> str:
    count, epochs = len(metadata["members"]), metadata["epochs"]
    text = f"Blended {count} model{'s' * (count > 1)}, "
    text += f"trained for up to {epochs} epoch{'s' * (epochs > 1)}."
    if metadata["out_of_time"]:
        text += f" The limit of --seconds {seconds:g} ended training early, so more time may help."
    return text


def _which_rows(folds: Json) -> str:
    rows = f"{folds['scored_rows']:,} rows"
    group = "near copies" if folds["group"] is None else f"group of {folds['group']!r}"
    if folds["time"] is not None:
        text = f"On {rows} late in {folds['time']!r}, in {folds['count']} folds, "
        text += "each scored by models of earlier rows"
        return text + ("" if folds["group"] is None else f" with no {group} in common") + ":"
    kind = "random folds" if folds["kind"] == "random" else f"folds that split no {group}"
    return f"On all {rows}, each scored out of fold, in {folds['count']} {kind}:"
