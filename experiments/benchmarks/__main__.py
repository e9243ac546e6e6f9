"""Checks that the contestants agree, then times them in turn.

    python -m experiments.benchmarks [--seed N] [SECTION ...]

Peers that are not installed are skipped.
"""

import argparse
import os
import platform

import jax

from experiments.benchmarks import (
    calls,
    chat,
    cold,
    drawn,
    evaluation,
    experts,
    formulas,
    functions,
    language,
    layers,
    long_runs,
    losses,
    memory,
    padding,
    published,
    scaling,
    tables,
    training,
    user_code,
)

SECTIONS = {
    "calls": lambda: calls.inference(options.seed),
    "loops": lambda: calls.training(options.seed),
    "eager": lambda: formulas.eager(options.seed),
    "gradients": lambda: formulas.gradients(options.seed),
    "drawn_transformers": lambda: drawn.training(drawn.transformer, options.seed),
    "drawn_cnns": lambda: drawn.training(drawn.cnn, options.seed),
    "drawn_recurrent": lambda: drawn.training(drawn.recurrent, options.seed),
    **{f"drawn_{k}": lambda k=k: drawn.speed(k, options.seed) for k in drawn.KINDS},
    "low_precision": lambda: drawn.low_precision(options.seed),
    "drawn_first_reply": lambda: drawn.first_reply(options.seed),
    "evaluation": evaluation.speed,
    "metrics": evaluation.metrics,
    "losses": losses.speed,
    "memory": evaluation.memory,
    "training": training.speed,
    "sweep": training.sweep,
    "functions": functions.speed,
    "layers": layers.speed,
    "scaling": scaling.costs,
    "user_code": user_code.costs,
    "training_memory": memory.training,
    "long_runs": long_runs.costs,
    "experts": lambda: experts.speed(options.seed),
    "published": published.loading,
    "translating": published.translating,
    "beams": published.beam_search,
    "language": language.speed,
    "chat": chat.costs,
    "padding": padding.costs,
    "cold": cold.starts,
    "tables": tables.speed,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help="any of " + ", ".join(SECTIONS))
parser.add_argument("--seed", type=int, default=2, help="for the sizes. 0 and 1 served for tuning.")
options = parser.parse_args()
chosen = options.sections or list(SECTIONS)
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"no section {unknown.pop()!r}")
device = jax.devices()[0].device_kind
print(
    f"JAX {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores"
)
for name in chosen:
    print(f"\n## {name}\n")
    SECTIONS[name]()
