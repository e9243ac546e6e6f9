"""Builds published models from jaxnn's public layers, and loads their weights.

    python experiments/pretrained.py distilbert/distilgpt2 [--compare]

The model is a name on the Hugging Face hub, or a folder with config.json and model.safetensors.
It may be a GPT-2, a Llama such as HuggingFaceTB/SmolLM2-135M-Instruct, or timm/resnet18.a1_in1k.
--compare checks the logits and the text against transformers or timm, and times both.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

import jaxnn
from jaxnn import Activation, Attention, Dense, Residual, Sequential

PROMPTS = ["The capital of France is", "Once", "A neural network learns by changing its"]


class LanguageModel(jaxnn.Composite):
    """The embedding's table also gives the logits."""

    vocabulary: int
    width: int
    body: jaxnn.Layer

    def parts(self):
        return {"table": jaxnn.Embedding(self.vocabulary, self.width), "body": self.body}

    def call(self, run, ids):
        return run("body", run("table", ids)) @ run.params["table"]["weight"].T


class Gated(jaxnn.Composite):
    width: int
    inner: int

    def parts(self):
        up, down = (
            Dense(*sizes, use_bias=False)
            for sizes in [(self.width, self.inner), (self.inner, self.width)]
        )
        return {"gate": up, "up": up, "down": down}

    def call(self, run, x):
        return run("down", jaxnn.silu(run("gate", x)) * run("up", x))


def gpt2(config, tensors):
    def get(name, first="weight"):
        return {first: tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    width, depth = config["n_embd"], config["n_layer"]
    norm = jaxnn.LayerNorm(width, eps=config["layer_norm_epsilon"])
    mix = Sequential([norm, Attention(width, config["n_head"], causal=True)])
    think = Sequential([norm, Dense(width, 4 * width), Activation("gelu"), Dense(4 * width, width)])
    positions = jaxnn.PositionEmbedding(config["n_positions"], width)
    body = Sequential([positions, *[Residual(mix), Residual(think)] * depth, norm])
    params = [{"weight": tensors["wpe.weight"]}]
    for block in (f"h.{i}" for i in range(depth)):
        heads = {
            name: {k: np.split(a, 3, axis=-1)[i] for k, a in get(f"{block}.attn.c_attn").items()}
            for i, name in enumerate(["query", "key", "value"])
        }
        params.append(
            [get(f"{block}.ln_1", "scale"), heads | {"output": get(f"{block}.attn.c_proj")}]
        )
        up, down = get(f"{block}.mlp.c_fc"), get(f"{block}.mlp.c_proj")
        params.append([get(f"{block}.ln_2", "scale"), up, {}, down])
    params = {"table": {"weight": tensors["wte.weight"]}, "body": [*params, get("ln_f", "scale")]}
    return LanguageModel(config["vocab_size"], width, body), params, None


def llama(config, tensors):
    def get(place, names, stored):
        pairs = zip(names, stored, strict=True)
        return {name: {"weight": tensors[f"{place}.{own}_proj.weight"].T} for name, own in pairs}

    if not config["tie_word_embeddings"] or config.get("rope_scaling"):
        raise SystemExit("Only a Llama with tied embeddings and plain rotary positions is built.")
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    norm = jaxnn.RMSNorm(width, eps=config["rms_norm_eps"])
    options = {"kv_heads": config["num_key_value_heads"], "rotary": config["rope_theta"]}
    mix = Attention(width, config["num_attention_heads"], causal=True, use_bias=False, **options)
    halves = [
        Residual(Sequential([norm, own]))
        for own in (mix, Gated(width, config["intermediate_size"]))
    ]
    params, gates = [], ["gate", "up", "down"]
    for block in (f"layers.{i}" for i in range(depth)):
        heads = get(f"{block}.self_attn", ["query", "key", "value", "output"], "qkvo")
        params.append([{"scale": tensors[f"{block}.input_layernorm.weight"]}, heads])
        scale = tensors[f"{block}.post_attention_layernorm.weight"]
        params.append([{"scale": scale}, get(f"{block}.mlp", gates, gates)])
    params = {
        "table": {"weight": tensors["embed_tokens.weight"]},
        "body": [*params, {"scale": tensors["norm.weight"]}],
    }
    return (
        LanguageModel(config["vocab_size"], width, Sequential([*halves * depth, norm])),
        params,
        None,
    )


def resnet18(config, tensors):
    """Each helper gives a layer with its params and state."""

    def joined(kind, *parts, **options):
        layers, params, state = map(list, zip(*parts, strict=True))
        return kind(layers, **options), params, state

    def unit(conv, norm, stride):
        weight = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, _, inputs, outputs = weight.shape
        layer = jaxnn.Conv(
            inputs, outputs, (size, size), stride=stride, padding=size // 2, use_bias=False
        )
        params = {"scale": tensors[f"{norm}.weight"], "bias": tensors[f"{norm}.bias"]}
        state = {"mean": tensors[f"{norm}.running_mean"], "var": tensors[f"{norm}.running_var"]}
        normed = jaxnn.BatchNorm(outputs), params, state
        return joined(Sequential, (layer, {"weight": weight}, {}), normed)

    relu, pool = (Activation("relu"), {}, {}), jaxnn.MaxPool((3, 3), stride=2, padding=1)
    parts = [unit("conv1", "bn1", 2), relu, (pool, {}, {})]
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        shrinks, down = f"{block}.downsample.0.weight" in tensors, f"{block}.downsample"
        first, second = (
            unit(f"{block}.conv{i}", f"{block}.bn{i}", 1 + (shrinks and i == 1)) for i in (1, 2)
        )
        skip = unit(f"{down}.0", f"{down}.1", 2) if shrinks else (Sequential([]), [], [])
        parts += [
            joined(jaxnn.Parallel, joined(Sequential, first, relu, second), skip, merge="add"),
            relu,
        ]
    head = {"weight": tensors["fc.weight"].T, "bias": tensors["fc.bias"]}
    ending = (jaxnn.GlobalPool("mean"), {}, {}), (Dense(512, config["num_classes"]), head, {})
    return joined(Sequential, *parts, *ending)


def fetch(source, name):
    if Path(source).is_dir():
        return str(Path(source, name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(source, name)


def load(source):
    config = json.loads(Path(fetch(source, "config.json")).read_text())
    kind = config.get("model_type") or config["architecture"]
    tensors = {
        name.removeprefix("transformer.").removeprefix("model."): array.astype(np.float32)
        for name, array in load_file(fetch(source, "model.safetensors")).items()
    }
    model, *arrays = {"gpt2": gpt2, "llama": llama, "resnet18": resnet18}[kind](config, tensors)
    return model, *jax.device_put(arrays)


def timed(work):
    """Its result, and the seconds of the quickest call after the first."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        result = jax.block_until_ready(work())
        seconds.append(time.perf_counter() - start)
    return result, min(seconds[1:])


def check(found, expected):
    print(f"largest difference in the logits: {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


def classify(options, model, params, state):
    images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), np.float32)
    logits = np.asarray(jaxnn.predict(model, params, images, state=state))
    print("classes of two images of noise:", logits.argmax(axis=1))
    if options.compare:
        import timm
        import torch

        reference = timm.create_model(
            "resnet18", checkpoint_path=fetch(options.model, "model.safetensors")
        )
        check(logits, reference.eval()(torch.tensor(images).movedim(-1, 1)).detach().numpy())


def write(options, model, params, state):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(fetch(options.model, "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    text, seconds = timed(lambda: jaxnn.generate(model, params, prompts, steps=options.steps))
    rows = [ids[:n] for ids, n in zip(text.values.tolist(), text.lengths.tolist(), strict=True)]
    print(*map(repr, tokenizer.decode_batch(rows)), sep="\n")
    if options.compare:
        import torch
        from transformers import AutoModelForCausalLM

        reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        padded = jaxnn.pad(prompts)
        real = np.asarray(padded.real_steps)
        theirs, exact = (
            reference.to(kind)(torch.tensor(padded.values).long()).logits.detach().numpy()[real]
            for kind in (torch.float32, torch.float64)
        )
        reference.float()
        print(f"transformers in float32 is {abs(theirs - exact).max():.1e} from itself in float64")
        check(np.asarray(jaxnn.predict(model, params, padded))[real], exact)
        # transformers needs the padding in front.
        ids = torch.tensor([[0] * (real.shape[1] - len(own)) + own for own in prompts])
        settings = {"max_new_tokens": options.steps, "eos_token_id": None, "pad_token_id": 0}
        mask = torch.tensor(real).flip(1)
        new, others = timed(
            lambda: reference.generate(ids, attention_mask=mask, do_sample=False, **settings)
        )
        assert new[:, -options.steps :].tolist() == [row[-options.steps :] for row in rows]
        print(f"the same tokens, in {seconds:.2f} s against {others:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()
    loaded = load(options.model)
    with jax.default_matmul_precision("highest"):
        (write if isinstance(loaded[0], LanguageModel) else classify)(options, *loaded)
