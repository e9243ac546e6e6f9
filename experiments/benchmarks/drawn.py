"""Each kind of work at eight sizes that a seed draws, so that no rule can be tuned for them."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
import optax

import jaxnn
from experiments.benchmarks import common, language, layers, losses, networks, padding
from experiments.benchmarks.common import Draw, Works, drawing, header, race, row

COUNT = 8


def transformer(draw: Draw) -> tuple[str, networks.Case]:
    width, depth, time, vocabulary = 16 * draw(4, 16), draw(2, 6), draw(32, 256), draw(60, 8000)
    batch = max(4, draw(768, 4096) // time)
    title = f"{depth} x {width}, {batch} x {time} steps, vocabulary {vocabulary}"
    return title, networks.transformer(vocabulary, width, depth, batch, time)


def cnn(draw: Draw) -> tuple[str, networks.Case]:
    first, size, batch = 4 * draw(3, 12), draw(24, 64), draw(24, 128)
    channels = [2 * draw(1, 2) - 1, *(first << i for i in range(draw(2, 3)))]
    title = f"{common.title(channels)}, {size} x {size}, batch {batch}"
    return title, networks.cnn(channels, size, batch)


def recurrent(draw: Draw) -> tuple[str, networks.Case]:
    kind, sizes = ("LSTM", "GRU")[draw(1, 4) > 2], (draw(8, 128), draw(32, 256))
    batch, time = draw(16, 128), draw(20, 150)
    title = f"{kind} {sizes[0]}-{sizes[1]}, {batch} x {time} steps"
    return title, networks.recurrent(kind, *sizes, batch, time)


def training(network: Callable[[Draw], tuple[str, networks.Case]], seed: int) -> None:
    """Times `fit` against PyTorch, and gives the share of a large matmul's rate that it reaches."""
    if not common.torch_and_device():
        return print("It needs the bench extra.")
    header("Size", "jaxnn ms", "vs PyTorch", "Share of the matmul rate")
    draw, ratios, rate = drawing(seed), [], common.matmul_rate()
    for _ in range(COUNT):
        title, case = network(draw)
        count, params = layers.batches_for(case), jax.eval_shape(case.model.init, jax.random.key(0))
        flops = count * jaxnn.plan(case.model, params, *case.data(1), optimizer=layers.ADAM).flops
        times = race(layers.contestants(case, count, ["torch"])[0], rounds=3)
        ratios.append(times["torch"] / times["jaxnn"])
        share = flops / times["jaxnn"] / rate
        row(title, f"{times['jaxnn'] * 1e3:.4g}", f"{ratios[-1]:.2f}", f"{share:.0%}")
    _summary(ratios)


def _loss(draw: Draw) -> Works:
    classes = draw(2, 1000)
    rows = draw(10**5, 2 * 10**6) // classes
    logits = jax.random.normal(jax.random.key(0), (rows, classes))
    labels = jax.random.randint(jax.random.key(1), (rows,), 0, classes)
    functions = jaxnn.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels
    ours, theirs = (partial(losses.with_gradient(each), logits, labels) for each in functions)
    np.testing.assert_allclose(ours()[1], theirs()[1], rtol=1e-4, atol=1e-6 / rows)
    return f"{classes} classes, {rows} rows", ours, theirs


def _mixed(draw: Draw) -> Works:
    width, rows, longest = 16 * draw(2, 8), draw(500, 3000), draw(64, 384)
    random, model = np.random.default_rng(rows), padding.encoder(width)
    typical = longest / draw(4, 14)
    lengths = (typical * random.lognormal(0, 0.85, rows)).round().clip(1, longest).astype(int)
    ids = random.integers(padding.VOCABULARY, size=(rows, longest))
    predict = partial(jaxnn.predict, model, model.init(jax.random.key(0)))
    title = f"width {width}, {rows} rows of {lengths.mean():.0f} in {longest}"
    return (
        title,
        partial(predict, jaxnn.Padded(ids, lengths)),
        partial(predict, ids[:, : round(lengths.mean())]),
    )


# For each, what it is measured against. The figure is jaxnn's speed as a multiple of that one's.
KINDS: dict[str, tuple[str, Callable[[Draw], Works]]] = {
    "loss": ("optax", _loss),
    "mixed_lengths": ("no padding", _mixed),
}


def speed(kind: str, seed: int) -> None:
    against, make = KINDS[kind]
    header("Size", "jaxnn ms", f"vs {against}")
    draw, ratios = drawing(seed), []
    for _ in range(COUNT):
        title, ours, theirs = make(draw)
        once = min(common.seconds(ours) for _ in range(2))
        calls, rounds = math.ceil(0.02 / once), 3 if once > 0.2 else 7
        times = race({"jaxnn": ours, "other": theirs}, rounds, calls)
        ratios.append(times["other"] / times["jaxnn"])
        row(title, f"{times['jaxnn'] * 1e3:.4g}", f"{ratios[-1]:.2f}")
    _summary(ratios)


def _summary(ratios: list[float]) -> None:
    row(
        "Geometric mean, and worst",
        "",
        f"{statistics.geometric_mean(ratios):.2f}, {min(ratios):.2f}",
    )


def _dense_network(draw: Draw) -> tuple[str, networks.Case]:
    sizes, batch = [draw(50, 800), *[draw(128, 1024)] * 2, 10], draw(64, 512)
    return common.title(sizes), networks.Case(
        jaxnn.mlp(sizes), None, None, (batch, sizes[0]), (batch,), 10
    )


def low_precision(seed: int) -> None:
    """Times `fit` under `LowPrecision` against `fit` of the same model in float32."""

    def works(draw: Draw) -> Iterator[Works]:
        for network in (_dense_network, transformer, cnn, recurrent) * 2:
            case = network(draw)[1]
            narrow, count = (
                case._replace(model=jaxnn.LowPrecision(case.model)),
                layers.batches_for(case),
            )
            fits = (layers.contestants(each, count, [])[0]["jaxnn"] for each in (narrow, case))
            yield network.__name__.strip("_").replace("_", " "), *fits

    common.compare(works(drawing(seed)))


def replying(name: str, time: int, steps: int, is_ours: bool) -> float:
    """The seconds of the first reply of a model that is loaded."""
    ids = np.random.default_rng(0).integers(100, 4000, (1, time))
    if is_ours:
        ours = jaxnn.hub.load(name)
        return common.seconds(partial(jaxnn.generate, ours.model, ours.params, ids, steps=steps))
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    options = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False}
    return common.seconds(partial(theirs.generate, torch.tensor(ids), **options))


def first_reply(seed: int) -> None:
    if not common.optional("transformers"):
        return print("It needs the bench extra.")
    header("Size", "jaxnn ms", "vs transformers")
    draw, ratios = drawing(seed), []
    for name in ["openai-community/gpt2", language.CHAT] * (COUNT // 2):
        sizes = name, draw(10, 200), draw(24, 128)
        code = f"import {__name__} as m; print(m.replying(*{sizes}, {{}}))"
        ours, theirs = (float(common.python("-c", code.format(flag))) for flag in (True, False))
        ratios.append(theirs / ours)
        row("{}, {} and {} tokens".format(*sizes), f"{ours * 1e3:.0f}", f"{ratios[-1]:.2f}")
    _summary(ratios)
