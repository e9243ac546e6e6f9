"""What it costs to load a published model, and to generate with it. It downloads four."""

import itertools
import json
import os
from functools import partial

import jax
import numpy as np

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, race, row
from jaxnn import hub

NAMES = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER_DECODERS = "google-t5/t5-small", "openai/whisper-tiny"
_OURS = "from jaxnn import hub; hub.load({!r}, dtype={!r})"
_THEIRS = """
import transformers as t
t.AutoModelForCausalLM.from_pretrained({0!r}, dtype={1!r}), t.AutoTokenizer.from_pretrained({0!r})
"""


def growth(folder: str, dtype: str) -> float:
    """In multiples of the params, with the tokenizer."""
    jax.numpy.zeros(1).block_until_ready()
    before = common.reset_peak()
    params = jax.block_until_ready(hub.load(folder, dtype=dtype).params)
    return (common.peak_megabytes() - before) * 1e6 / sum(a.nbytes for a in jax.tree.leaves(params))


def race_to_generate(name: str, rows: int, beams: int) -> dict[str, float]:
    """The seconds for 32 new tokens, after 40 tokens of text or 5 seconds of sound."""
    import torch
    import transformers

    ours, random = hub.load(name), np.random.default_rng(0)
    theirs = getattr(transformers, ours.config["architectures"][0]).from_pretrained(name)
    source = random.integers(100, 4000, (rows, 40))
    inputs = {"input_ids": torch.tensor(source)}
    if "whisper" in name:
        source = ours.prepare_audio(random.normal(0, 0.1, (rows, 80_000)), 16_000)
        inputs = {"input_features": torch.tensor(source).mT, "language": "en"}
    prompts, given = ([ours.start], {"source": source}) if ours.start else (source, None)
    options = ours.generation | {"given": given, "steps": 32, "stop": None, "beams": beams}
    their_options = {"min_new_tokens": 32, "max_new_tokens": 32, "num_beams": beams}
    works = {
        "jaxnn": partial(jaxnn.generate, ours.model, ours.params, prompts, **options),
        "peer": partial(theirs.generate, **inputs, **their_options),
    }
    return race(works, rounds=3)


def beam_search() -> None:
    header("Model", "Rows", "32 tokens with 4 beams, warm: jaxnn s", "vs transformers")
    for name, rows in itertools.product((*ENCODER_DECODERS, NAMES[0]), (1, 4)):
        times = race_to_generate(name, rows, beams=4)
        row(name, rows, f"{times['jaxnn']:.2f}", common.ratio(times, "peer"))


def translating() -> None:
    header("Model", "Rows", "32 tokens, warm: jaxnn s", "vs transformers", "Peak of loading")
    for name, rows in itertools.product(ENCODER_DECODERS, (1, 4)):
        times = race_to_generate(name, rows, beams=1)
        peak = common.python("-c", f"import {__name__} as m; print(m.growth({name!r}, 'float32'))")
        row(name, rows, f"{times['jaxnn']:.2f}", common.ratio(times, "peer"), f"{float(peak):.2f}")


def largest_share(folder: str) -> float:
    mesh = jax.make_mesh((8,), ("devices",), devices=jax.devices("cpu"))
    leaves = jax.tree.leaves(hub.load(folder, mesh=mesh).params)
    return sum(a.addressable_shards[0].data.nbytes for a in leaves) / sum(a.nbytes for a in leaves)


def loading() -> None:
    from huggingface_hub import hf_hub_download

    header(
        "Model",
        "Type",
        "Peak over the params",
        "Process s",
        "transformers s",
        "On each of 8 devices",
    )
    for name in NAMES:
        hub.load(name)
        folder = os.path.dirname(hf_hub_download(name, "config.json"))
        code = f"import jax; jax.config.update('jax_num_cpu_devices', 8); import {__name__} as m"
        share = float(common.python("-c", f"{code}; print(m.largest_share({folder!r}))"))
        for dtype in ("float32", "bfloat16"):
            code = f"from {__name__} import growth; print(growth({folder!r}, {dtype!r}))"
            peak = json.loads(common.python("-c", code))
            scripts = [_OURS, _THEIRS] if common.optional("transformers") else [_OURS]
            works = {
                script: partial(common.python, "-c", script.format(folder, dtype))
                for script in scripts
            }
            times = race(works, rounds=3)
            seconds = [f"{times[each]:.1f}" if each in times else "-" for each in (_OURS, _THEIRS)]
            row(name.split("/")[1], dtype, f"{peak:.2f}", *seconds, f"1/{1 / share:.2f}")
