"""Compiles jaxnn's programs and the baselines for H100s, and prints their estimated costs.

    "$(experiments/gpu/setup)" -m experiments.gpu [WORK ...]

It needs no GPU, and times nothing.
"""

import sys

from experiments.benchmarks.common import header, row
from experiments.gpu import h100, work
from experiments.gpu.estimate import estimate

one = h100.mesh()
WORKS = {
    "transformer": lambda: work.transformer(one, 50_304, 768, 12, 12),
    "train_step": lambda: work.train_step(one, 50_304, 768, 12, 12),
    "llama_8b": lambda: work.sharded_llama(h100.mesh(8), work.LLAMA_8B),
    "llama_70b": lambda: work.sharded_llama(h100.mesh(8, hosts=8), work.LLAMA_70B),
    "bert": lambda: work.bert(one, 768, 12, 12),
    "vit": lambda: work.vit(one, 768, 12, 12),
    "resnet": lambda: work.resnet(one, [3, 4, 6, 3], 64),
    "scoring": lambda: work.scoring(one, [784, 128, 128, 10]),
}
chosen = sys.argv[1:] or [*WORKS, "token"]
if unknown := set(chosen) - {*WORKS, "token"}:
    sys.exit(f"there is no work {unknown.pop()!r}. Choose from {', '.join(WORKS)} and token.")

header("Work", "Estimated ms", "Over the baseline's", "GiB", "The baseline's", "Kernels", "Its")
for name in filter(WORKS.__contains__, chosen):
    ours, theirs = (estimate(compile()) for compile in WORKS[name]())
    times = f"{ours.seconds * 1e3:.1f}", f"{ours.seconds / theirs.seconds:.2f}"
    memory = (f"{each.memory / 2**30:.1f}" for each in (ours, theirs))
    row(name, *times, *memory, ours.kernels, theirs.kernels)
if "token" in chosen:
    for rows in (1, 32):
        compiled, held = work.token(one, work.LLAMA_1B, rows)
        share = estimate(compiled).traffic / held
        print(f"A token for {rows} rows moves {share:.2f} times the weights and the cache.")
