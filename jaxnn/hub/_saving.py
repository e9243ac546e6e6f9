"""`save`: a model in the form that transformers, sentence-transformers or timm opens."""

import contextlib
import dataclasses
import json
import os
import pathlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxnn import parts
from jaxnn._core import paths
from jaxnn._core.arrays import common_float_dtype
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import AnyArray, FilePath, Json, PyTree, Unchecked
from jaxnn._files import disk
from jaxnn._model.fields import fields
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import all_layers, holds_layers, parts_of, unedited
from jaxnn.hub import _chat, _config, _generating, _images, _sentences, _tokenizer
from jaxnn.hub._checkpoint import INDEX, WEIGHTS
from jaxnn.hub._family import Site, sites, written_prefix
from jaxnn.hub._heads import Answers, Classifier
from jaxnn.hub._loading import ADAPTER
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._source import NotBuilt, parsed
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._edits import FrozenArrays, LoRA
from jaxnn.layers._stacked import Repeat
from jaxnn.layers._wrappers import Frozen, LowPrecision, Remat

_EARLIER_WEIGHTS = INDEX, "model-*-of-*.safetensors"
# If an earlier model has left one of these in the folder, it would be read with the new one.
_READ_WITH_A_MODEL = (
    *(_tokenizer.TOKENIZER, _tokenizer.SETTINGS, _tokenizer.SPECIAL, _tokenizer.ADDED, ADAPTER),
    *(_chat.TEMPLATE, _generating.FILE, _images.PROCESSOR, _sentences.MODULES),
)
# Fields that change training or the first params alone.
_NOT_OF_INFERENCE = {
    *("weight_init", "rate", "dropout", "attention_dropout", "drop_path", "momentum", "balance"),
    *("max_length", "problem", "pad_id", "_numbered"),
}


def save(folder: FilePath, pretrained: Pretrained) -> None:
    """Writes a checkpoint that the library which made the original opens, and `load` too.

    LoRA is merged into the weights that are written. If writing fails, the folder stays as it was.

    Args:
        folder: It is made if need be. Only files that the new ones replace are deleted.
        pretrained: From `load`, with new params, state, model, labels, stop or tokenizer by
            `dataclasses.replace`.

    Raises:
        ValueError: The model was edited in a way that its config cannot describe, or the folder
            has another model's file that would be read with this one.
    """
    config, origin = described(pretrained), pretrained._origin
    model, params = pretrained.model, pretrained.params
    if any(isinstance(place.layer, LoRA) for place in all_layers(model)):
        model, params = parts.merge_lora(model, params)
    prefix = written_prefix(origin.family, origin.head)
    arrays = {"params": params, "state": pretrained.state}
    tensors = tensors_of(sites(model, origin.names(config), prefix), arrays)
    for copy, original in (origin.family.ties or {}).items():
        if copy in tensors:  # Untied. transformers still has a place for the original.
            tensors.setdefault(original.format(base=prefix), tensors[copy])
    dtype = common_float_dtype(*jax.tree.leaves(params))  # The others load all in one type.
    tensors |= {name: array.astype(dtype) for name, array in origin.pooler.items()}
    if not _config.is_timm(config):
        config = {key: value for key, value in config.items() if key != "torch_dtype"}
        config["dtype"] = dtype.name

    config, for_generating = _with_stops(pretrained, config)
    files = origin.files | for_generating | _tokenizer_files(pretrained, config)
    files["config.json"] = as_json(config)
    for name in _READ_WITH_A_MODEL:
        if name not in files and os.path.exists(pathlib.Path(folder, name)):
            raise ValueError(
                f"{os.fspath(folder)} has a {name}, which this model lacks, and which would be "
                "read with it. Choose another folder, or take that file away."
            )
    with disk.atomic_write_folder(folder, _EARLIER_WEIGHTS) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True, parents=True)
            (draft / name).write_bytes(content)
        for inner in [*_sentences.weight_folders(origin.files), ""]:
            in_folder = {
                n.removeprefix(inner): tensors.pop(n) for n in list(tensors) if n.startswith(inner)
            }
            write_tensors(draft / inner / WEIGHTS, in_folder)


def _with_stops(pretrained: Pretrained, config: Json) -> tuple[Json, dict[str, bytes]]:
    """The config, and any file of options for generating, with the stops as they are now."""
    origin = pretrained._origin
    if any(map(np.ndim, pretrained.stop if isinstance(pretrained.stop, list | tuple) else [])):
        raise ValueError("a checkpoint's stops are single ids, so a sequence cannot be saved.")
    stop = None if pretrained.stop is None else np.ravel(pretrained.stop).tolist() or None
    stored = _generating.stop_ids(_config.completed(config, origin.family), origin.files)
    if stop == (stored and list(stored)):
        return config, {}
    options = parsed(_generating.FILE, origin.files.get(_generating.FILE, b"{}"))
    options = {key: value for key, value in options.items() if key != "_from_model_config"}
    ends = {"eos_token_id": stop[0] if stop and len(stop) == 1 else stop}
    files = {_generating.FILE: as_json(options | ends)} if _generating.FILE in origin.files else {}
    return config | ends, files


def _tokenizer_files(pretrained: Pretrained, config: Json) -> dict[str, bytes]:
    """What must change for the files to give the tokenizer as it is now."""
    origin, tokenizer = pretrained._origin, pretrained.tokenizer
    if tokenizer is None:
        return {}

    def meaning(each: Unchecked) -> Json:
        return each and json.loads(each.to_str()) | {"padding": None, "truncation": None}

    settings = parsed(_tokenizer.SETTINGS, origin.files.get(_tokenizer.SETTINGS, b"{}"))
    settings = {key: value for key, value in settings.items() if key != "added_tokens_decoder"}
    own = {_tokenizer.TOKENIZER: tokenizer.to_str().encode()}
    as_it_is = settings | {"tokenizer_class": _tokenizer.AS_IT_IS}
    wanted = meaning(tokenizer)
    for files in ({}, *(own | {_tokenizer.SETTINGS: as_json(s)} for s in (settings, as_it_is))):
        with contextlib.suppress(NotBuilt):
            reopened = dataclasses.replace(origin, files=origin.files | files).tokenizer(config)
            if meaning(reopened) == wanted:
                return files
    raise ValueError(
        "this tokenizer would open as another one, since the checkpoint's settings add tokens or "
        "steps to it. Save with tokenizer=None, and write the tokenizer's files yourself."
    )


def as_json(value: Json) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode()


def write_tensors(path: pathlib.Path, tensors: dict[str, np.ndarray]) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # As any new file has it. The library's own is for its owner alone.
    safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
    path.chmod(mode)


def tensors_of(every: Iterable[Site], arrays: PyTree) -> dict[str, np.ndarray]:
    on_host: dict[str, AnyArray] = leaves_by_path(arrays)
    shares = defaultdict[str, list[Site]](list)
    for site in sorted(every, key=lambda site: site.share):
        on_host[site.path] = np.asarray(on_host[site.path])
        shares[site.tensor].append(site)

    def joined(holders: list[Site]) -> np.ndarray:
        if holders[0].stored.read:
            pieces = [_written(site, on_host[site.path][site.block]) for site in holders]
            if len(holders) != holders[0].share[1]:
                raise ValueError(f"several parts write {holders[0].tensor}. Give each its share.")
            return pieces[0] if len(holders) == 1 else np.concatenate(pieces)
        pieces = [on_host[site.path][site.block].transpose(site.axes) for site in holders]
        return pieces[0] if len(holders) == 1 else np.concatenate(pieces, holders[0].output_axis)

    counts = {  # PyTorch's batch norm keeps one, which changes nothing.
        f"{holders[0].module}.num_batches_tracked": np.zeros((), np.int64)
        for name, holders in shares.items()
        if name.endswith(".running_mean")
    }
    return {name: joined(holders) for name, holders in shares.items()} | counts


def _written(site: Site, array: np.ndarray) -> np.ndarray:
    read, write = site.stored.read, site.stored.write
    if read is None or write is None:
        raise ValueError(f"the family reads {site.tensor} by a function, and has no write= for it.")
    tensor = np.asarray(write(array), array.dtype)
    back, rounding = np.float64(read(tensor)), 8 * float(jnp.finfo(array.dtype).eps)
    if np.shape(back) != array.shape or (abs(back - array) > rounding * (1 + abs(array))).any():
        raise ValueError(f"the family's read= does not undo its write= for {site.tensor}.")
    return tensor


def described(pretrained: Pretrained) -> dict[str, Json]:
    """The config of the model as it is now. It raises if there is none."""
    if not isinstance(pretrained, Pretrained):
        raise TypeError(f"pretrained must come from hub.load, but got {type(pretrained).__name__}.")
    origin, model, labels = pretrained._origin, pretrained.model, pretrained.labels
    checked_state(model, pretrained.params, pretrained.state)
    heads = [
        p.layer for p in all_layers(model) if p.path == ("head",) and isinstance(p.layer, Dense)
    ]
    if labels is not None and heads and len(labels) != (count := heads[0].out_features):
        if tuple(labels) != _config.labels_of(pretrained.config):
            raise ValueError(f"there are {len(labels)} labels for a head of {count} classes.")
        labels = _config.numbered_labels(count)  # The head was replaced.
    labels = None if labels is None else tuple(map(str, labels))
    config = _config.with_head(pretrained.config, origin.family, origin.head, labels)
    found, expected = dict(_maths(model, ())), dict(_maths(origin.build(config), ()))
    for path in reversed([*expected, *found]):
        if found.get(path) != expected.get(path):
            raise ValueError(
                f"the part {paths.join(path)!r} is not what the config describes, so other "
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
    kind = Sequential if type(base) in (Answers, Classifier) else type(base)
    settings = {name: value for name, value in settings.items() if value is not None}
    yield path, (kind, settings)
    for name, part in inner.items():
        yield from _maths(part, (*path, "" if name is None else name))
