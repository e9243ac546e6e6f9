"""Published language models at work, against transformers, sentence-transformers and PEFT."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, race, ratio, row, seconds
from jaxnn import hub, parts

CHAT, SENTENCES = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 48


def _report(name: str, times: dict[str, float]) -> None:
    row(name, f"{times['jaxnn']:.2f}", f"{times['peer']:.2f}", ratio(times, "peer"))


def _generation(ours: hub.Pretrained, theirs: Any) -> None:
    import torch

    random = np.random.default_rng(0)

    def works(rows: int, time: int, steps: int = STEPS) -> dict[str, Any]:
        ids = random.integers(100, 4000, (rows, time))
        tensor, exactly = torch.tensor(ids), {"min_new_tokens": steps, "max_new_tokens": steps}
        options = {"attention_mask": torch.ones_like(tensor), "do_sample": False, **exactly}
        return {
            "jaxnn": lambda: jaxnn.generate(ours.model, ours.params, ids, steps=steps).values,
            "peer": lambda: theirs.generate(tensor, **options).numpy(),
        }

    first = works(1, 37)
    _report("48 tokens, first call", {name: seconds(work) for name, work in first.items()})
    np.testing.assert_array_equal(first["jaxnn"](), first["peer"]())
    further = [works(1, time) for time in (12, 25, 38, 44, 57, 70, 83, 101)]
    totals = {name: sum(seconds(each[name]) for each in further) for name in first}
    _report("Eight further prompts of 12 to 101 tokens", totals)
    weights = [np.asarray(leaf).reshape(-1) for leaf in jax.tree.leaves(ours.params)]
    tensors = [torch.tensor(leaf) for leaf in weights]
    reading = {"reading": lambda: [float(t.sum()) for _ in range(STEPS) for t in tensors]}
    _report("48 tokens, warm", times := race(first | reading, rounds=3))
    row(
        "The same, against summing the weights 48 times",
        "",
        f"{times['reading']:.2f}",
        ratio(times, "reading"),
    )
    _report("Eight rows at once, warm", race(works(8, 37), rounds=3))
    _report("A prompt of 512 tokens, warm", race(works(1, 512, steps=1), rounds=5))


def _lora(ours: hub.Pretrained, theirs: Any) -> None:
    import peft
    import torch

    key, ids = jax.random.key(0), np.random.default_rng(0).integers(100, 4000, (4, 129))
    targets = ["blocks/attention/query", "blocks/attention/value"]
    model, params = parts.add_lora(ours.model, ours.params, targets, rank=8, key=key)
    adam = optax.adam(1e-4)
    start = jaxnn.init_train_state(model, params, adam, key=key)
    x, y, steps = np.tile(ids[:, :-1], (4, 1)), np.tile(ids[:, 1:], (4, 1)), 4
    options = {"key": key, "epochs": 1, "batch_size": 4, "progress": False}

    adapted = peft.get_peft_model(theirs, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    trained = [p for p in adapted.parameters() if p.requires_grad]
    optimizer, tensor = torch.optim.Adam(trained, 1e-4, fused=True), torch.tensor(ids)

    def peer() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            logits = adapted(tensor[:, :-1], use_cache=False).logits
            torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), tensor[:, 1:].flatten()
            ).backward()
            optimizer.step()

    works = {
        "jaxnn": lambda: jaxnn.fit(model, start, x, y, optimizer=adam, **options).params,
        "peer": peer,
    }
    times = race(works, rounds=2)
    _report("A LoRA step, 4 x 128 tokens", {name: time / steps for name, time in times.items()})


def _embedding() -> None:
    import sentence_transformers

    ours, theirs = hub.load(SENTENCES), sentence_transformers.SentenceTransformer(SENTENCES)
    random, words = np.random.default_rng(0), __doc__.lower().split()
    counts = random.lognormal(2.3, 0.7, 2000).round().clip(1, 100).astype(int)
    texts = [" ".join(random.choice(words, count)) for count in counts]
    works = {
        "jaxnn": lambda: jaxnn.predict(ours.model, ours.params, ours.encode(texts)),
        "peer": partial(theirs.encode, texts),
    }
    np.testing.assert_allclose(works["jaxnn"](), works["peer"](), atol=1e-4)
    _report("Embedding 2,000 sentences, warm", race(works, rounds=2))


def speed() -> None:
    if not all(map(common.optional, ("transformers", "peft", "sentence_transformers"))):
        return print("It needs the bench extra.")
    import transformers

    ours = hub.load(CHAT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")
    header("Work", "jaxnn s", "The peer's s", "vs the peer")
    _generation(ours, theirs)
    _lora(ours, theirs)
    _embedding()
