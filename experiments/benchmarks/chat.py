"""A published chat model in 16 bits, turn by turn, scoring texts and learning preferences."""

import json
import statistics
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, peak_megabytes, race, row, seconds
from experiments.benchmarks.language import CHAT
from jaxnn import hub, parts

RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(100, 4000, n) for n in RANDOM.lognormal(3.7, 0.7, 64).astype(int) + 2]


def _in_a_process(call: str) -> Any:
    code = f"import json, {__name__} as m; print(json.dumps(m.{call}))"
    return json.loads(common.python("-c", code))


def replying(dtype: str) -> list[float]:
    """The first call's seconds, a warm one's, and the process's peak."""
    model, ids = hub.load(CHAT, dtype=dtype), RANDOM.integers(100, 4000, (1, 37))
    reply = partial(jaxnn.generate, model.model, model.params, ids, steps=16)
    return [seconds(reply), statistics.median(seconds(reply) for _ in range(5)), peak_megabytes()]


def _theirs() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")


def _their_totals(model: Any, texts: list[np.ndarray]) -> Any:
    import torch

    padded = jaxnn.pad(texts)
    ids, real = torch.tensor(padded.values).long(), torch.tensor(np.asarray(padded.real_steps))
    logits = model(ids, attention_mask=real, use_cache=False).logits[:, :-1]
    return (logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0] * real[:, 1:]).sum(1)


def scoring(is_ours: bool) -> list[float]:
    """A warm call's seconds, the process's peak, what scoring adds to that, and the total score."""
    if is_ours:
        model, ids = hub.load(CHAT), jaxnn.pad(TEXTS)

        def score() -> float:
            return float(jaxnn.log_probs(model.model, model.params, ids).values.sum())
    else:
        theirs = _theirs().requires_grad_(False)

        def score() -> float:
            return sum(
                float(_their_totals(theirs, TEXTS[i : i + 8]).sum()) for i in range(0, 64, 8)
            )

    before, total = peak_megabytes(), score()
    return [seconds(score), peak_megabytes(), peak_megabytes() - before, total]


def _turns(model: hub.Pretrained) -> None:
    both, ids = (model.model, model.params), RANDOM.integers(100, 4000, (1, 520))
    carry = jaxnn.advance(*both, ids[:, :500], room=600)[1]
    works = {
        "carry": partial(jaxnn.generate, *both, ids[:, 500:], steps=16, carry=carry),
        "none": partial(jaxnn.generate, *both, ids, steps=16),
    }
    np.testing.assert_array_equal(*(work().values[:, -16:] for work in works.values()))

    def one_by_one() -> Any:
        kept = carry
        for i in range(500, 515):
            logits, kept = jaxnn.advance(*both, ids[:, i : i + 1], kept)
        return logits

    short = partial(jaxnn.generate, *both, ids[:, 500:], steps=1, carry=carry)
    times = race(works | {"advance": one_by_one, "short": short}, rounds=3)
    gain, slowness = (
        times["none"] / times["carry"],
        times["advance"] / (times["carry"] - times["short"]),
    )
    row("20 more tokens after 500, and a reply of 16: speed with `carry`", f"{gain:.2f}")
    row("`advance` of one token: time over that for one of `generate`", f"{slowness:.2f}")


def _dpo(ours: hub.Pretrained) -> None:
    import peft
    import torch

    key, adam = jax.random.key(0), optax.adam(1e-4)
    texts = {name: [RANDOM.integers(100, 4000, n) for n in (96, 70)] for name in "ab"}
    model, params = parts.add_lora(ours.model, ours.params, ["query", "value"], rank=8, key=key)
    model, pairs = jaxnn.LogProbs(model), {name: jaxnn.pad(each) for name, each in texts.items()}
    state = jaxnn.init_train_state(model, params, adam, key=key)

    def loss(scores: Any, reference: Any) -> Any:
        margin = scores["a"].filled(0).sum(axis=1) - scores["b"].filled(0).sum(axis=1)
        return -jax.nn.log_sigmoid(0.1 * (margin - reference))

    theirs = peft.get_peft_model(_theirs(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.Adam([p for p in theirs.parameters() if p.requires_grad], fused=True)

    def peer() -> None:
        optimizer.zero_grad()
        a, b = _their_totals(theirs, texts["a"] + texts["b"]).chunk(2)
        (-torch.nn.functional.logsigmoid(0.1 * (a - b)).mean()).backward()
        optimizer.step()

    options = {"loss": loss, "optimizer": adam, "key": key, "epochs": 3, "progress": False}
    works = {
        "jaxnn": lambda: jaxnn.fit(model, state, pairs, np.zeros(2), **options).params,
        "peer": lambda: [peer() for _ in range(3)],
    }
    times = race(works, rounds=2)
    row("A DPO step with LoRA on two pairs: speed over PEFT's", common.ratio(times, "peer"))


def costs() -> None:
    header("Work", "Result")
    narrow, wide = (_in_a_process(f"replying({dtype!r})") for dtype in ("bfloat16", "float32"))
    for name, a, b in zip(("first call", "warm", "peak memory"), narrow, wide, strict=True):
        row(f"16 tokens in bfloat16 over float32: {name}", f"{a / b:.2f}")
    _turns(model := hub.load(CHAT))
    if not common.optional("peft"):
        return
    ours, theirs = (_in_a_process(f"scoring({is_ours})") for is_ours in (True, False))
    np.testing.assert_allclose(ours[3], theirs[3], rtol=1e-4)
    row(
        "`log_probs` of 64 texts: speed over transformers' batches of 8",
        f"{theirs[0] / ours[0]:.2f}",
    )
    row("The same: the process's peak memory over theirs", f"{ours[1] / theirs[1]:.2f}")
    row("The same: what scoring adds to that peak", f"{ours[2]:.0f} and {theirs[2]:.0f} MB")
    _dpo(model)
