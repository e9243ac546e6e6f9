"""`load`: builds the model that a config describes, and accounts for every tensor."""

import contextlib
import dataclasses
import fnmatch
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.errors import error_prefix
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import AnyArray, Array, FilePath, Json, PyTree, Unchecked
from jaxnn._files.tensor_files import aligned_empty
from jaxnn._model.layer import Layer
from jaxnn._model.sharding import Rules, shardings
from jaxnn.hub import _chat, _config, _generating, _images, _limits, _sentences, _tokenizer
from jaxnn.hub._checkpoint import Checkpoint
from jaxnn.hub._family import Config, Family, Site, outlines, prefix_among, sites
from jaxnn.hub._pretrained import Origin, Pretrained
from jaxnn.hub._source import NotBuilt, Source
from jaxnn.parts._rebuilding import fill_in, fresh_params

ADAPTER = "adapter_config.json"
_LEFTOVERS = "*position_ids", "*.num_batches_tracked", "*.inv_freq", "*.mask_token"


def load(
    source: FilePath,
    *,
    head: str | None = None,
    classes: int | None = None,
    key: Array | None = None,
    dtype: Unchecked = "float32",
    mesh: Mesh | None = None,
    rules: Rules = None,
    revision: str | None = None,
    family: Family | None = None,
) -> Pretrained:
    """Loads a published model. Every tensor is used, or is a known and harmless leftover.

    Args:
        source: A name on the Hugging Face hub, or a folder.
        head: None is what the checkpoint was made for. `"features"` gives every step or pixel,
            `"embedding"` pools those, and `"classes"` classifies. `"token_classes"` does so for
            each token.
        classes: Makes a fresh classifier with so many classes.
        key: For the fresh classifier, or with `head="answers"` for a fresh head of that kind.
        dtype: Of the params: `"float32"`, `"bfloat16"` or `"float16"`.
        mesh: Splits the params over these devices as they are read.
        rules: For `mesh`, as in `shardings`.
        revision: A branch, tag or commit on the hub.
        family: For an architecture that jaxnn does not know.

    Raises:
        ValueError: The family is unknown, the config asks for what is not built, a file is
            damaged, or a tensor is missing, unexpected or of the wrong shape.
        FileNotFoundError: The config, a shard or the safetensors weights are missing.
    """
    has_fresh_head = checks.optional_key(key) is not None
    if (classes is not None) != has_fresh_head and not (has_fresh_head and head == "answers"):
        raise ValueError("a fresh classifier needs both classes= and key=.")
    if rules is not None and mesh is None:
        raise ValueError("rules say how to split the params over a mesh, so they need mesh=.")
    allowed = ["float32", "bfloat16", "float16", *["float64"] * jax.config.read("jax_enable_x64")]
    checks.choice("dtype", dtype if isinstance(dtype, str) else jnp.dtype(dtype).name, allowed)
    files_at, classes = Source(source, revision), checks.optional_count("classes", classes)
    with error_prefix(files_at.name), Checkpoint(files_at) as tensors:
        config = files_at.config()
        if files_at.find(ADAPTER, is_rare=True):
            raise ValueError(
                f"it has an {ADAPTER} beside its weights, which may or may not include that "
                "adapter. Give each a folder of its own, and use hub.load_adapter for the adapter."
            )
        family = _config.family_of(config, family)
        head, files = head_and_files(files_at, config, family, head, classes is not None)
        for folder in ["", *_sentences.weight_folders(files)]:
            tensors.add_model(folder)
        sizes = (size for name in tensors.unused for size in tensors.shape(name))
        _limits.check_against(config, len(tensors.unused), max(sizes, default=0))
        prefix = prefix_among(family, list(tensors.unused))
        config, labels = config_for(config, family, head, classes)
        config |= resolve_ties(tensors, _config.completed(config, family), family, prefix)

        origin = Origin(files_at.name, family, head, files, {}, frozenset(), files_at.again())
        model = origin.build(config)
        every = list(sites(model, origin.names(config), prefix))
        fresh = _fresh_paths(every, tensors, family, prefix) if has_fresh_head else frozenset[str]()
        stored = [site for site in every if site.path not in fresh]
        if head == "answers" and not all(
            site.tensor in tensors for site in stored if "/head/" in site.path
        ):
            raise ValueError("it has no head for answers. For a fresh one, pass key=.")
        tensors.check(stored)
        tensors.unused -= {site.tensor for site in every}  # Such as the old classifier's.
        pooler = {
            name.removeprefix(prefix): tensors.read(name)
            for name in sorted(tensors.unused)
            if head in ("features", "embedding") and name.startswith(f"{prefix}pooler.dense.")
        }
        _refuse_unused(tensors, every, family, prefix)

        new = fresh_params(model, [path.removeprefix("params/") for path in sorted(fresh)], key)
        arrays = _read(tensors, model, stored, new, jnp.dtype(dtype), mesh, rules)
        origin = dataclasses.replace(origin, pooler=pooler, fresh=fresh)
        return assembled(origin, config, labels, model, arrays)


def assembled(
    origin: Origin, config: Json, labels: tuple[str, ...] | None, model: Layer, arrays: PyTree
) -> Pretrained:
    stop = _generating.stop_ids(_config.completed(config, origin.family), origin.files)
    tokenizer = None
    with contextlib.suppress(NotBuilt):  # The model is of use without it. `encode` will say why.
        tokenizer = origin.tokenizer(config)
    return Pretrained(
        model, arrays["params"], arrays["state"], config, labels, stop, tokenizer, origin
    )


def config_for(
    config: Config, family: Family, head: str, classes: int | None
) -> tuple[dict[str, Json], tuple[str, ...] | None]:
    """The config with this head, and its labels. With `classes`, it is a fresh classifier."""
    labels = None
    if head in _config.CLASSIFIERS:
        labels = _config.numbered_labels(classes) if classes else _config.labels_of(config)
    if classes:  # That chose the loss for the old one.
        config = {key: value for key, value in config.items() if key != "problem_type"}
    return _config.with_head(config, family, head, labels), labels


def head_and_files(
    source: Source, config: Config, family: Family, head: str | None, is_fresh: bool
) -> tuple[str, dict[str, bytes]]:
    if family.image_processor or _config.is_timm(config):
        head = _config.chosen_head(config, family, head, is_fresh)
        return head, {} if _config.is_timm(config) else source.contents(_images.PROCESSOR)
    made_for, modules = _config.own_head(config, family), dict[str, bytes]()
    may_embed = head == "embedding" or (
        head is None and (made_for != "next_token" or source.find(_sentences.MODULES, is_rare=True))
    )
    if not is_fresh and (may_embed or head == made_for == "classes"):
        modules = _sentences.read_files(source)
    embeds = _sentences.makes_embeddings(modules) and head != "classes"
    head = _config.chosen_head(config, family, "embedding" if embeds else head, is_fresh)
    if not embeds and (head != "classes" or _sentences.makes_embeddings(modules)):
        modules = {}  # They describe another head than this.
    _sentences.check(modules)
    files = modules | _tokenizer.read_files(source) | _chat.read_files(source)
    hears = "num_mel_bins" in (family.defaults or {})
    return head, files | source.contents(_generating.FILE, *[_images.PROCESSOR] * hears)


def resolve_ties(tensors: Checkpoint, config: Config, family: Family, prefix: str) -> Config:
    """A tied tensor may be stored under either name. If both are, and differ, they are not tied."""
    pairs = [[name.format(base=prefix) for name in pair] for pair in (family.ties or {}).items()]
    both = [pair for pair in pairs if all(name in tensors for name in pair)]
    is_tied = config.get("tie_word_embeddings")
    for copy, original in pairs:
        if copy in tensors and original not in tensors and is_tied:
            tensors.alias(original, copy)
        elif original in tensors and copy not in tensors and (is_tied or copy.endswith("bias")):
            tensors.alias(copy, original)
        tensors.unused -= {copy, original}
    if is_tied and not all(tensors.are_equal(*pair) for pair in both):
        # T5 scales its outputs if its config says that they are tied, whether they are or not.
        scales = {"scale_decoder_outputs": config.get("scale_decoder_outputs", True)}
        return {"tie_word_embeddings": False} | (scales if config.get("model_type") == "t5" else {})
    return {}


def _is_in(name: str, module: str, prefix: str) -> bool:
    return name.startswith(module.format(base=prefix) + ".")


def _fresh_paths(
    every: list[Site], tensors: Checkpoint, family: Family, prefix: str
) -> frozenset[str]:
    """The classifier's last layer, and any other of its layers that the checkpoint lacks."""
    present = {site.module for site in every if site.tensor in tensors}
    return frozenset(
        site.path
        for site in every
        if site.path.startswith("params/head/")
        or (
            site.module not in present
            and any(_is_in(site.tensor, module, prefix) for module in family.head_modules)
        )
    )


def _refuse_unused(tensors: Checkpoint, used: list[Site], family: Family, prefix: str) -> None:
    other_heads = [
        module
        for module in family.head_modules
        if not any(_is_in(site.tensor, module, prefix) for site in used)
    ]
    unused = sorted(
        name
        for name in tensors.unused
        if not any(fnmatch.fnmatchcase(name, each) for each in (*_LEFTOVERS, *family.leftovers))
        and not any(_is_in(name, module, prefix) for module in other_heads)
    )
    if unused:
        raise ValueError(
            f"the model that its config describes has no place for {len(unused)} of its tensors: "
            f"{', '.join(unused[:5])}."
        )


def _read(
    tensors: Checkpoint,
    model: Layer,
    stored: list[Site],
    fresh: dict[str, Array],
    dtype: np.dtype,
    mesh: Mesh | None,
    rules: Rules,
) -> PyTree:
    """The params and the state. Only one array at a time is on the host."""
    outline, by_array = outlines(model), defaultdict[str, list[Site]](list)
    for site in stored:
        by_array[site.path].append(site)
    targets: PyTree = (
        {} if mesh is None else leaves_by_path({"params": shardings(model, mesh, rules)})
    )

    def read(path: str, shape: tuple[int, ...]) -> AnyArray:
        array_dtype = dtype if path.startswith("params/") else np.dtype(np.float32)
        if path not in by_array:
            return fresh[path.removeprefix("params/")].astype(array_dtype)
        array = aligned_empty(shape, array_dtype)
        for site in by_array[path]:
            tensors.fill(array, site)
        return array

    def placed(path: str, array: AnyArray) -> Array:
        if mesh is None:
            return jax.device_put(array, may_alias=True)
        sharding = targets.get(path, NamedSharding(mesh, PartitionSpec()))
        return devices.put(np.asarray(array), sharding).block_until_ready()

    leaves = leaves_by_path(outline).items()
    return fill_in(outline, {path: placed(path, read(path, leaf.shape)) for path, leaf in leaves})
