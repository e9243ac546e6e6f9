"""Transformers of sizes that a seed draws, on 1 to 8 H100s, with sharded and unsharded params.

    "$(experiments/gpu/setup)" -m experiments.gpu.drawn [SEED]

It compiles jaxnn's training step and the baseline's, and compares their estimated costs.
"""

import itertools
import statistics
import sys

from experiments.benchmarks.common import drawing, header, row
from experiments.gpu import h100, work
from experiments.gpu.estimate import estimate

draw, speeds, memories = drawing(int(sys.argv[1]) if sys.argv[1:] else 2), [], []
header("Transformer", "Tokens", "Devices", "Params", "Estimated speed", "Memory")
for devices, is_sharded in itertools.product((1, 2, 4, 8), (True, False)):
    heads = draw(8, 24)
    sizes = 128 * draw(125, 400), 64 * heads, draw(4, 12), heads
    batch = {"rows": devices * draw(8, 32), "steps": 128 * draw(4, 16)}
    programs = work.transformer(h100.mesh(devices), *sizes, **batch, is_sharded=is_sharded)
    ours, theirs = (estimate(compile()) for compile in programs)
    speeds.append(theirs.seconds / ours.seconds)
    memories.append(ours.memory / theirs.memory)
    cells = sizes, "{rows} x {steps}".format(**batch), devices, "sharded" if is_sharded else "whole"
    row(*cells, f"{speeds[-1]:.2f}", f"{memories[-1]:.2f}")
mean = statistics.geometric_mean
print(f"\nSpeed over the baseline's: {mean(speeds):.2f} on average, {min(speeds):.2f} at worst.")
print(f"Memory over the baseline's: {mean(memories):.2f} on average, {max(memories):.2f} at worst.")
