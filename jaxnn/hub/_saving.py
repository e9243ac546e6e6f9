"""`save`: a model in the form that transformers, sentence-transformers or timm opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

import jax
import numpy as np
import safetensors.numpy

from jaxnn import parts
from jaxnn._core import paths
from jaxnn._core.paths import by_path
from jaxnn._core.types import Json, Leaf, Path, PyTree
from jaxnn._files import disk
from jaxnn._layers.containers import Sequential
from jaxnn._layers.dense import Dense
from jaxnn._layers.edits import FrozenArrays, LoRA
from jaxnn._layers.stacked import Repeat
from jaxnn._layers.wrappers import Frozen, LowPrecision, Remat
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import holds_layers, parts_of, places, unedited
from jaxnn.hub import _config, _images, _sentences, _text
from jaxnn.hub._checkpoint import INDEX, WEIGHTS
from jaxnn.hub._family import Site, sites, written_prefix
from jaxnn.hub._pretrained import Pretrained

# What describes an earlier model in the same folder, and would be read with the new one.
_OUTDATED = INDEX, "model-*-of-*.safetensors", _images.PROCESSOR, *_text.FILES, *_sentences.FILES
# Fields that change training or the first params alone.
_NOT_OF_INFERENCE = {"weight_init", "rate", "dropout", "attention_dropout", "drop_path", "momentum"}


def save(folder: Path, pretrained: Pretrained) -> None:
    """Writes a checkpoint that the library which made the original opens, and `load` too.

    LoRA is merged into the weights that are written. If writing fails, the folder stays as it was.

    Args:
        folder: It is made if need be. Files of other kinds in it are left alone.
        pretrained: From `load`, with new params, state, model or labels by `dataclasses.replace`.

    Raises:
        ValueError: The model was edited in a way that its config cannot describe.
    """
    config, origin = described(pretrained), pretrained._origin
    model, params = pretrained.model, pretrained.params
    if any(isinstance(place.layer, LoRA) for place in places(model)):
        model, params = parts.merge_lora(model, params)
    prefix = written_prefix(origin.family, origin.head)
    arrays = {"params": params, "state": pretrained.state}
    tensors = tensors_of(sites(model, origin.names(config), prefix), arrays)
    for copy, original in (origin.family.ties or {}).items():
        if copy in tensors:  # Untied. transformers still has a place for the original.
            tensors.setdefault(original.format(base=prefix), tensors[copy])
    dtype = jax.tree.leaves(params)[0].dtype
    tensors |= {name: array.astype(dtype) for name, array in origin.pooler.items()}
    if not _config.is_timm(config):
        config = {key: value for key, value in config.items() if key != "torch_dtype"}
        config["dtype"] = dtype.name

    files = origin.files | {"config.json": as_json(config)}
    if pretrained.tokenizer is not None:
        files[_text.TOKENIZER] = pretrained.tokenizer.to_str().encode()
    with disk.replacing_files(folder, _OUTDATED) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True, parents=True)
            (draft / name).write_bytes(content)
        for inner in [*_sentences.weight_folders(origin.files), ""]:
            in_folder = {
                n.removeprefix(inner): tensors.pop(n) for n in list(tensors) if n.startswith(inner)
            }
            write_tensors(draft / inner / WEIGHTS, in_folder)


def as_json(value: Json) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode()


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    safetensors.numpy.save_file(contiguous, path, {"format": "pt"})


def tensors_of(every: Iterable[Site], arrays: PyTree) -> dict[str, np.ndarray]:
    on_host: dict[str, Leaf] = by_path(arrays)
    shares = defaultdict[str, list[Site]](list)
    for site in sorted(every, key=lambda site: site.share):
        on_host[site.path] = np.asarray(on_host[site.path])
        shares[site.tensor].append(site)

    def joined(holders: list[Site]) -> np.ndarray:
        pieces = [on_host[site.path][site.block].transpose(site.axes) for site in holders]
        return pieces[0] if len(holders) == 1 else np.concatenate(pieces, holders[0].output_axis)

    counts = {  # PyTorch's batch norm keeps one, which changes nothing.
        f"{holders[0].module}.num_batches_tracked": np.zeros((), np.int64)
        for name, holders in shares.items()
        if name.endswith(".running_mean")
    }
    return {name: joined(holders) for name, holders in shares.items()} | counts


def described(pretrained: Pretrained) -> dict[str, Json]:
    """The config of the model as it is now. It raises if there is none."""
    if not isinstance(pretrained, Pretrained):
        raise TypeError(f"pretrained must come from hub.load, but got {type(pretrained).__name__}.")
    origin, model, labels = pretrained._origin, pretrained.model, pretrained.labels
    checked_state(model, pretrained.params, pretrained.state)
    heads = [p.layer for p in places(model) if p.path == ("head",) and isinstance(p.layer, Dense)]
    if labels is not None and heads and len(labels) != (count := heads[0].out_features):
        if tuple(labels) != _config.labels_of(pretrained.config):
            raise ValueError(f"there are {len(labels)} labels for a head of {count} classes.")
        labels = _config.numbered_labels(count)  # The head was replaced.
    labels = None if labels is None else tuple(labels)
    config = _config.with_head(pretrained.config, origin.family, origin.head, labels)
    found, expected = dict(_maths(model, ())), dict(_maths(origin.build(config), ()))
    for path in reversed([*expected, *found]):
        if found.get(path) != expected.get(path):
            raise ValueError(
                f"the part {paths.joined(path)!r} is not what the config describes, so other "
                "libraries would compute something else. Use jaxnn.save for such a model."
            )
    return config


def _maths(layer: Layer, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], object]]:
    """Each layer's kind and settings, apart from LoRA and from what only changes how it runs."""
    inner = parts_of(layer)
    if isinstance(layer, Frozen | FrozenArrays | Remat | LowPrecision):
        yield from _maths(layer.layer, path)
        return
    if isinstance(layer, Repeat):
        yield from _maths(Sequential([layer.layer] * layer.times), path)
        return
    base = layer.without_lora() if isinstance(layer, LoRA) else unedited(layer)
    settings = {
        name: value
        for name, value in fields(base).items()
        if name not in _NOT_OF_INFERENCE and not holds_layers(value)
    }
    yield path, (type(base), settings)
    for name, part in inner.items():
        yield from _maths(part, (*path, "" if name is None else name))
