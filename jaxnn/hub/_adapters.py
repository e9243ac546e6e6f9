"""LoRA adapters in PEFT's format."""

import dataclasses
import os
import re
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np

from jaxnn import parts
from jaxnn._core import paths
from jaxnn._core.errors import error_prefix
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import FilePath, Json, Unchecked
from jaxnn._files import disk
from jaxnn._model.structure import all_layers, frozen_leaves
from jaxnn.hub import _config
from jaxnn.hub._base_check import refuse_another_base
from jaxnn.hub._checkpoint import INDEX, WEIGHTS, Checkpoint
from jaxnn.hub._family import Config, Site, prefix_among, sites, written_prefix
from jaxnn.hub._loading import ADAPTER
from jaxnn.hub._pretrained import Pretrained
from jaxnn.hub._saving import as_json, described, tensors_of, write_tensors
from jaxnn.hub._source import Source
from jaxnn.layers._dense import Dense
from jaxnn.layers._edits import FrozenArrays, LoRA
from jaxnn.parts._rebuilding import fill_in

_CONFIG, _WEIGHTS, _ROOT = ADAPTER, "adapter_model.safetensors", "base_model.model."
# The keys that are built, or leave the maths of a trained adapter alone. Any other must be unset.
_KNOWN = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    *("init_lora_weights", "target_modules", "exclude_modules", "modules_to_save", "lora_dropout"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type", "inference_mode"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED: Config = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "orthogonal", "eva"],  # Others alter the base.
}


_TASKS = {
    **{"next_token": "CAUSAL_LM", "classes": "SEQ_CLS", "token_classes": "TOKEN_CLS"},
    **{"answers": "QUESTION_ANS", "features": "FEATURE_EXTRACTION"},
    "embedding": "FEATURE_EXTRACTION",
}


class _Update(NamedTuple):
    """It adds `scale * x @ a @ b`."""

    a: np.ndarray
    b: np.ndarray
    scale: float


def _named_sites(pretrained: Pretrained, prefix: str, *, as_modules: bool) -> list[Site]:
    """With the names of PyTorch's modules, or with those of the checkpoint's file."""
    origin, config = pretrained._origin, pretrained.config
    names = dict(origin.names(config))
    if as_modules and origin.family.module_names:
        names |= origin.family.module_names(_config.completed(config, origin.family), origin.head)
    return list(sites(pretrained.model, names, _ROOT + prefix))


def _rooted(site: Site) -> Site:
    """A head's names have no `{base}`, and so still lack the root."""
    module, tensor = (_ROOT + name.removeprefix(_ROOT) for name in (site.module, site.tensor))
    return site._replace(module=module, tensor=tensor)


def _is_dense_weight(site: Site) -> bool:
    return isinstance(site.layer, Dense) and site.path.endswith("/weight")


def _refuse_tied(pretrained: Pretrained, whole: list[Site]) -> None:
    family = pretrained._origin.family
    is_tied = _config.completed(pretrained.config, family).get("tie_word_embeddings")
    for name in (family.ties or {}).values() if is_tied else ():
        is_trained = any(site.tensor.endswith(name.format(base="")) for site in whole)
        if is_trained and pretrained._origin.head.endswith("_token"):
            raise ValueError(
                f"{name.format(base='')} is trained, and PEFT would untie it from the head."
            )


def load_adapter(pretrained: Pretrained, source: FilePath) -> Pretrained:
    """Adds a LoRA adapter that PEFT or `save_adapter` wrote, as `parts.add_lora` would.

    The adapter and its `modules_to_save` can be trained further, and all else is frozen.

    Args:
        pretrained: The model that the adapter was made for.
        source: A name on the Hugging Face hub, or a folder.

    Raises:
        ValueError: The adapter uses what is not built, such as DoRA, or does not fit the model.
    """
    described(pretrained)
    if any(isinstance(place.layer, LoRA) for place in all_layers(pretrained.model)):
        raise ValueError("the model has an adapter already. Use parts.merge_lora first.")
    files = Source(source)
    with error_prefix(files.name), Checkpoint(files) as tensors:
        config = _checked(files.config(_CONFIG))
        tensors.add_file(_WEIGHTS)
        names = [name.removeprefix(_ROOT) for name in tensors.unused]
        prefix, updates, whole = prefix_among(pretrained._origin.family, names), {}, {}
        held: dict[tuple[str, tuple[int, ...]], Site] = {}
        for as_modules in (True, False):
            for site in map(_rooted, _named_sites(pretrained, prefix, as_modules=as_modules)):
                if site.tensor in tensors:
                    whole[site.path, site.block] = site
                # PEFT stores an adapted head's own weight too. It stays frozen.
                own = site.tensor.replace(site.module, f"{site.module}.base_layer")
                if own in tensors:
                    held[site.path, site.block] = site._replace(tensor=own)
                if _is_dense_weight(site) and f"{site.module}.lora_A.weight" in tensors:
                    updates[site.path, site.block] = _read_update(tensors, site, config)
        tensors.check((held | whole).values())
        _refuse_tied(pretrained, list(whole.values()))
        unused = sorted(name for name in tensors.unused if not name.endswith("batches_tracked"))
        if unused or not updates:
            raise ValueError(
                f"the model has no place for {', '.join(unused[:5]) or 'this adapter'}. LoRA is "
                "built for dense layers, and a classifier needs hub.load(..., classes=, key=)."
            )
        arrays = leaves_by_path({"params": pretrained.params, "state": pretrained.state})
        loaded = {path: np.array(arrays[path]) for path, _ in held | whole}
        for site in (held | whole).values():
            tensors.fill(loaded[site.path], site)
    return _adapted(pretrained, updates, loaded, {path for path, _ in held})


def _checked(config: Config) -> Config:
    for key, value in config.items():
        if value not in _ALLOWED.get(key, [value]) or (key not in _KNOWN and value):
            raise ValueError(f"its config has {key}={value!r}, which jaxnn does not build.")
    return config


def _read_update(tensors: Checkpoint, site: Site, config: Config) -> _Update:
    def setting(patterns: str, plain: str) -> float:
        by_pattern = config.get(patterns) or {}
        module = site.module.removeprefix(_ROOT)
        found = (by_pattern[key] for key in by_pattern if re.match(rf"(.*\.)?({key})$", module))
        return next(found, config.get(plain, 8))

    if site.stored.read:
        raise ValueError(f"the family reads {site.module} by a function, so its LoRA cannot be.")
    rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
    (inputs, outputs), (share, shares) = site.shape, site.share
    shapes = {"A": (rank, inputs), "B": (outputs * shares, rank)}
    for letter, shape in shapes.items():
        name = f"{site.module}.lora_{letter}.weight"
        if name not in tensors or tensors.shape(name) != shape:
            raise ValueError(f"the model and the config need a tensor {name} of shape {shape}.")
    a, b = (tensors.read(f"{site.module}.lora_{ab}.weight").astype(np.float32).T for ab in shapes)
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return _Update(a, np.split(b, shares, axis=1)[share], scale)


def _adapted(
    pretrained: Pretrained,
    updates: dict[tuple[str, tuple[int, ...]], _Update],
    loaded: dict[str, np.ndarray],
    held: set[str],
) -> Pretrained:
    """A `Repeat`'s blocks share a rank. Zeros fill up the smaller, and stay zeros in training."""
    by_part = defaultdict[str, dict[tuple[int, ...], _Update]](dict)
    for (path, index), update in updates.items():
        by_part[path.removesuffix("/weight")][index] = update
    arrays, options = leaves_by_path({"params": pretrained.params, "state": pretrained.state}), {}
    layer_paths = {paths.join(["params", *p.path]): p.path for p in all_layers(pretrained.model)}
    for path, by_block in by_part.items():
        *copies, inputs, outputs = arrays[f"{path}/weight"].shape
        rank, scale = max(len(u.b) for u in by_block.values()), next(iter(by_block.values())).scale
        a, b = (np.zeros((*copies, *s), np.float32) for s in [(inputs, rank), (rank, outputs)])
        for index, update in by_block.items():
            a[index][:, : len(update.b)] = update.a
            b[index][: len(update.b)] = update.b * (update.scale / scale)
        loaded |= {f"{path}/lora_a": a, f"{path}/lora_b": b}
        options[layer_paths[path]] = {"rank": rank, "alpha": scale * rank}
    model, params = parts.with_lora(
        pretrained.model, pretrained.params, options, jax.random.key(0), ()
    )
    assert isinstance(model, FrozenArrays)
    frozen = tuple(path for path in model.arrays if f"params/{path}" not in loaded.keys() - held)
    trees = {"params": params, "state": pretrained.state}
    new = {
        path: jax.device_put(array, getattr(arrays.get(path), "sharding", None))
        for path, array in loaded.items()
    }
    trees = fill_in(trees, leaves_by_path(trees) | new)
    return dataclasses.replace(pretrained, model=dataclasses.replace(model, arrays=frozen), **trees)


def save_adapter(folder: FilePath, pretrained: Pretrained) -> None:
    """Writes a model's LoRA so that PEFT opens it. If that fails, the folder stays as it was.

    Layers that are trained whole, and a fresh classifier, are written as `modules_to_save`.

    Args:
        folder: It is made if need be.
        pretrained: With the model and params from `parts.add_lora` or `load_adapter`.

    Raises:
        ValueError: A frozen param is no longer that of the checkpoint which the adapter would name
            as its base, or the folder holds a whole model.
    """
    described(pretrained)
    if any(os.path.exists(os.path.join(folder, name)) for name in (WEIGHTS, INDEX)):
        raise ValueError(
            f"{os.fspath(folder)} holds a whole model, to which other libraries would then add the "
            "adapter. Give the adapter a folder of its own."
        )
    origin = pretrained._origin
    prefix = written_prefix(origin.family, origin.head)
    every = [_rooted(site) for site in _named_sites(pretrained, prefix, as_modules=True)]
    updates = _updates_by_module(pretrained, every)
    if not updates:
        raise ValueError("the model has no LoRA. Use parts.add_lora, or hub.save.")
    task = _task(pretrained, every, set(updates))
    whole = _whole_modules(pretrained, every, set(updates), with_head=task["task_type"] is not None)
    refuse_another_base(pretrained, {(site.path, site.block) for site in whole})
    tensors = tensors_of(whole, {"params": pretrained.params, "state": pretrained.state})
    # One rank and one scale for all, since servers read no patterns. Zeros fill up the smaller.
    rank, scale = max(len(u.b) for u in updates.values()), next(iter(updates.values())).scale
    for module, update in updates.items():
        gaps = (0, rank - len(update.b)), (0, 0)
        a, b = np.pad(update.a.T, gaps), np.pad(update.b * np.float32(update.scale / scale), gaps)
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T}
    config = task | {
        "peft_type": "LORA",
        "base_model_name_or_path": origin.source,
        "r": rank,
        "lora_alpha": scale * rank,
        "target_modules": [module.removeprefix(_ROOT) for module in updates],
        "modules_to_save": sorted(set(map(_outer_module, whole))) or None,
        "fan_in_fan_out": any(site.module in updates and site.axes == (0, 1) for site in every),
    }
    with disk.atomic_write_folder(folder, ()) as draft:
        (draft / _CONFIG).write_bytes(as_json(config))
        write_tensors(draft / _WEIGHTS, tensors)


def _is_in_classifier(site: Site) -> bool:
    return site.module.removeprefix(_ROOT).split(".")[0] in ("classifier", "score", "qa_outputs")


def _outer_module(site: Site) -> str:
    """PEFT keeps a classifier whole, with all the modules within it."""
    name = site.module.removeprefix(_ROOT)
    return name.split(".")[0] if _is_in_classifier(site) else name


def _task(pretrained: Pretrained, every: list[Site], adapted: set[str]) -> dict[str, Json]:
    """What tells PEFT's `AutoPeftModel` which class to open."""
    origin, config = pretrained._origin, pretrained._complete
    task = _TASKS.get(origin.head)
    if config.get("is_encoder_decoder") and origin.head == "next_token":
        task = "SEQ_2_SEQ_LM"
    takes_text = not (
        origin.family.image_processor or "num_mel_bins" in config or _config.is_timm(config)
    )
    if (
        task
        and takes_text
        and not any(site.module in adapted for site in filter(_is_in_classifier, every))
    ):
        return {"task_type": task}
    named = config.get("architectures")
    mapping = named and {"base_model_class": named[0], "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping or None}


def _updates_by_module(pretrained: Pretrained, every: list[Site]) -> dict[str, _Update]:
    """Where parts share a module, as GPT-2's query, key and value do, their ranks add up."""
    arrays, shares = (
        leaves_by_path({"params": pretrained.params}),
        defaultdict[str, list[_Update]](list),
    )
    for site in sorted(filter(_is_dense_weight, every), key=lambda site: site.share):
        layer: Unchecked = site.layer
        update = _Update(np.zeros((site.shape[0], 0)), np.zeros((0, site.shape[1])), 0)
        if isinstance(layer, LoRA):
            if site.stored.read or {"experts", "router"} & set(site.path.split("/")):
                raise ValueError(
                    f"PEFT has another layout for {site.path}, so an adapter cannot hold its LoRA. "
                    "Use hub.save, which merges it."
                )
            part = site.path.removesuffix("weight")
            a, b = (np.asarray(arrays[f"{part}lora_{letter}"])[site.block] for letter in "ab")
            used = a.any(axis=0)  # Not the zeros that fill up a rank.
            update = _Update(a[:, used], b[used], layer.alpha / layer.rank)
        shares[site.module].append(update)
    joined = {}
    for module, of_module in shares.items():
        if scale := next((update.scale for update in of_module if len(update.b)), 0):
            a = np.concatenate([np.float32(update.a) for update in of_module], axis=1)
            # Each part's rows of `b` reach its own outputs alone.
            blocks = enumerate(
                np.float32(update.b) * (update.scale / scale) for update in of_module
            )
            b = np.vstack(
                [np.kron(np.eye(len(of_module), dtype="f4")[i], block) for i, block in blocks]
            )
            joined[module] = _Update(a, b, scale)
    return joined


def _whole_modules(
    pretrained: Pretrained, every: list[Site], adapted: set[str], *, with_head: bool
) -> list[Site]:
    """`with_head` says that PEFT will look for the classifier, trained or not."""
    params = paths.leaf_paths({"params": pretrained.params})
    frozen = {params[i] for i in frozen_leaves(pretrained.model, pretrained.params)}
    changed = (set(params) - frozen) | pretrained._origin.fresh
    wanted = (s for s in every if s.path in changed or (with_head and _is_in_classifier(s)))
    endings = tuple(set(map(_outer_module, wanted)))
    # PEFT takes every module whose name ends so: "classifier" means "pre_classifier" too.
    whole = [site for site in every if _outer_module(site).endswith(endings)]
    _refuse_tied(pretrained, whole)
    for site in whole:
        if site.module in adapted or site.module == site.tensor or "/" in site.module:
            raise ValueError(
                f"{site.path} is trained or fresh, but an adapter can only hold whole modules that "
                "have no LoRA. Use hub.save."
            )
    return whole
