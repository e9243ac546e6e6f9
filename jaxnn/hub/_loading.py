"""`hub.load`, which builds the model that a checkpoint's config describes and reads its weights.

A `Family` describes the architecture, and a head is the task that the last layers are for. A
`TensorMapping` links an array (in the model) to a tensor (in the checkpoint). Loading raises if an
array has no tensor or if a tensor goes unused, since either would silently give wrong outputs.
"""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.errors import error_prefix
from jaxnn._core.paths import leaves_by_path
from jaxnn._core.types import Array, FilePath, NumpyOrJaxArray, PyTree, Shape
from jaxnn._files.tensor_files import aligned_empty
from jaxnn._model.layer import Layer
from jaxnn._model.sharding import Rules, shardings
from jaxnn.hub import _config, _limits, _peft, _sentence_transformers
from jaxnn.hub._checkpoint import CheckpointTensors, resolve_tied_tensors
from jaxnn.hub._origin import Origin, choose_head_and_read_files
from jaxnn.hub._pretrained import Pretrained, make_pretrained
from jaxnn.hub._source import Source
from jaxnn.hub._tensor_mapping import (
    TensorMapping,
    detect_prefix,
    get_abstract_variables,
    map_tensors,
)
from jaxnn.hub.family import Family, Head
from jaxnn.parts._rebuilding import init_params_at, tree_from_paths

# Tensors that any checkpoint may hold although the model has no use for them.
_IGNORED_TENSORS = "*position_ids", "*.num_batches_tracked", "*.inv_freq", "*.mask_token"


def load(
    source: FilePath,
    *,
    head: Head | None = None,
    classes: int | np.integer | Sequence[str] | np.ndarray | None = None,
    key: Array | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "float64"] | np.dtype | type = "float32",
    mesh: Mesh | None = None,
    rules: Rules = None,
    revision: str | None = None,
    family: Family | None = None,
    config: Mapping[str, Any] | None = None,
) -> Pretrained:
    """Loads a pretrained model, with its params and its tokenizer or image preprocessing.

    A checkpoint is the set of files that make up a published model: its `config.json`, its weights,
    and its tokenizer or preprocessing settings. Loading raises if the checkpoint has a tensor that
    the model does not use, unless that tensor is known to be safe to ignore.

    Args:
        source: A name on the Hugging Face hub, or a local folder.
        head: The task that the model's last layers are for. None selects the task that the
            checkpoint was saved with. `"features"` gives a vector for each token or pixel, such as
            `(batch, time, width)`, and `"embedding"` pools those into `(batch, width)`. `"classes"`
            gives logits of shape `(batch, classes)`, and `"token_classes"` of shape
            `(batch, time, classes)`. `"answers"` gives the logits of an answer's start and end, of
            shape `(batch, time, 2)`. `"next_token"` and `"masked_token"` give logits of shape
            `(batch, time, vocabulary)`.
        classes: For a new, randomly initialized classifier, the number of classes, or their names
            in the order of the logits, which become the result's `labels`. It needs `key`.
        key: The random key for the new classifier, or for a new head with `head="answers"`.
        dtype: The dtype of the params: `"float32"`, `"bfloat16"` or `"float16"`. If JAX has 64-bit
            types enabled, `"float64"` is allowed too. With `"float16"`, the params of layers that
            would overflow stay in float32, as some of T5's do.
        mesh: The devices over which the params are sharded as they are read.
        rules: With `mesh`, a `PartitionSpec` for each pattern of param paths, as in `shardings`.
        revision: A branch, tag or commit on the hub.
        family: A `hub.Family`, for an architecture that is not built into jaxnn.
        config: Values that replace those of the checkpoint's `config.json`, such as
            `{"dropout": 0.0}`. An unknown key raises.

    Returns:
        A `hub.Pretrained`, which holds the model and its params, and has methods that turn text,
        images or audio into its inputs.

    Raises:
        ValueError: The architecture is unknown, the config has an unsupported setting, a file is
            damaged, or a tensor is missing, unexpected or of the wrong shape.
        FileNotFoundError: The config, a shard or the safetensors weights are missing.

    >>> from jaxnn import generate, hub
    >>> gpt = hub.load("distilbert/distilgpt2")  # doctest: +SKIP
    >>> prompts = gpt.encode(["One, two, three,"])  # doctest: +SKIP
    >>> gpt.decode(generate(gpt.model, gpt.params, prompts, steps=3))  # doctest: +SKIP
    ['One, two, three, four, five']
    """
    has_new_head = checks.optional_key(key) is not None
    if (classes is not None) != has_new_head and not (has_new_head and head == "answers"):
        raise ValueError("a new classifier needs both classes= and key=.")
    if rules is not None and mesh is None:
        raise ValueError("rules say how to shard the params over a mesh, so they need mesh=.")
    allowed_dtypes = ["float32", "bfloat16", "float16"]
    if jax.config.read("jax_enable_x64"):
        allowed_dtypes.append("float64")
    dtype_name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    checks.choice("dtype", dtype_name, allowed_dtypes)
    location = Source(source, revision)
    new_labels = _config.as_labels(classes)
    overrides = _config.copy_as_json({} if config is None else config)

    with error_prefix(location.name), CheckpointTensors(location) as tensors:
        # Read the config and the tokenizer's or preprocessor's files, and open the weights.
        stored_config = location.read_config()
        config = stored_config | overrides
        if location.find(_peft.CONFIG_FILE, is_rare=True):
            raise ValueError(
                f"the checkpoint has an {_peft.CONFIG_FILE} beside its weights, which may or may "
                "not include that adapter. Put the model and the adapter in separate folders, and "
                "use hub.load_adapter for the adapter."
            )
        family = _config.get_family(config, family)
        overridden = _config.get_overridden_values(stored_config, family, overrides)
        head, files = choose_head_and_read_files(
            location, config, family, head, is_new_classifier=new_labels is not None
        )
        for folder in ["", *_sentence_transformers.get_weight_folders(files)]:
            tensors.open_weights(folder)
        # No tensor has been read yet, so `tensors.unused` names all of them.
        axis_sizes = (size for name in tensors.unused for size in tensors.shape(name))
        _limits.check_sizes_against_tensors(config, len(tensors.unused), max(axis_sizes, default=0))
        prefix = detect_prefix(family, list(tensors.unused))  # Such as "bert.", or "".
        config, labels = _config.replace_head_and_get_labels(config, family, head, new_labels)
        if "problem_type" in overrides:  # A new classifier drops only the checkpoint's own.
            config["problem_type"] = overrides["problem_type"]
        full_config = _config.fill_defaults(config, family)
        config |= resolve_tied_tensors(tensors, full_config, family, prefix)

        # Build the model, and match its arrays with the tensors before reading any of them.
        # `origin` keeps what `hub.save` needs in order to write the same format again.
        origin = Origin(location.name, family, head, files, weights_source=location.resolve())
        model = origin.build_model(config)
        mappings = list(map_tensors(model, origin.get_checkpoint_names(config), prefix))
        new_paths: frozenset[str] = frozenset()
        if has_new_head:
            new_paths = _get_new_head_paths(mappings, tensors, family, prefix)
        to_read = [mapping for mapping in mappings if mapping.path not in new_paths]
        if head == "answers" and any(
            "/head/" in mapping.path and mapping.tensor not in tensors for mapping in to_read
        ):
            raise ValueError("the checkpoint has no head for answers. To make one, pass key=.")
        tensors.check_and_mark_used(to_read)
        # The tensors of a classifier that is being replaced count as used too.
        tensors.unused -= {mapping.tensor for mapping in mappings}
        pooler = _read_unused_pooler(tensors, prefix) if head in ("features", "embedding") else {}
        _check_no_unused_tensors(tensors, mappings, family, prefix)

        new_params = init_params_at(
            model, [path.removeprefix("params/") for path in sorted(new_paths)], key
        )
        get_dtype = functools.partial(_get_dtype, family, jnp.dtype(dtype))
        variables = _read_variables(tensors, model, to_read, new_params, get_dtype, mesh, rules)
        origin = dataclasses.replace(
            origin, pooler_tensors=pooler, new_param_paths=new_paths, overridden_config=overridden
        )
        return make_pretrained(origin, config, labels, model, **variables)


def _is_in_module(tensor_name: str, module: str, prefix: str) -> bool:
    """Returns whether a tensor belongs to `module`, in whose name `{base}` stands for `prefix`."""
    return tensor_name.startswith(module.format(base=prefix) + ".")


def _get_new_head_paths(
    mappings: list[TensorMapping], tensors: CheckpointTensors, family: Family, prefix: str
) -> frozenset[str]:
    """Returns the paths of the arrays that a new head initializes at random.

    These are the arrays of the last layer, and of any other head layer that the checkpoint lacks.
    """
    stored_modules = {mapping.module for mapping in mappings if mapping.tensor in tensors}

    def is_missing_head_layer(mapping: TensorMapping) -> bool:
        return mapping.module not in stored_modules and any(
            _is_in_module(mapping.tensor, module, prefix) for module in family.head_modules
        )

    return frozenset(
        mapping.path
        for mapping in mappings
        if mapping.path.startswith("params/head/") or is_missing_head_layer(mapping)
    )


def _read_unused_pooler(tensors: CheckpointTensors, prefix: str) -> dict[str, np.ndarray]:
    """Reads BERT's unused pooler layer, which `hub.save` writes back as transformers expects."""
    return {
        name.removeprefix(prefix): tensors.read(name)
        for name in sorted(tensors.unused)
        if name.startswith(f"{prefix}pooler.dense.")
    }


def _check_no_unused_tensors(
    tensors: CheckpointTensors, mappings: list[TensorMapping], family: Family, prefix: str
) -> None:
    """Raises if a tensor is unused, unless it is safe to ignore or belongs to a different head."""
    unused_head_modules = [
        module
        for module in family.head_modules
        if not any(_is_in_module(mapping.tensor, module, prefix) for mapping in mappings)
    ]
    ignored_patterns = (*_IGNORED_TENSORS, *family.leftovers)
    unused = sorted(
        name
        for name in tensors.unused
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in ignored_patterns)
        and not any(_is_in_module(name, module, prefix) for module in unused_head_modules)
    )
    if unused:
        raise ValueError(
            f"the model that the config describes does not use {len(unused)} of the checkpoint's "
            f"tensors: {', '.join(unused[:5])}."
        )


def _get_dtype(family: Family, dtype: np.dtype, path: str) -> np.dtype:
    """Returns the dtype of the array at `path`, if the user asked for params of `dtype`."""
    collection, _, path = path.partition("/")
    would_overflow = dtype == np.float16 and any(
        fnmatch.fnmatchcase(path, pattern) for pattern in family.float32
    )
    return np.dtype(np.float32) if collection == "state" or would_overflow else dtype


def _read_variables(
    tensors: CheckpointTensors,
    model: Layer,
    mappings: list[TensorMapping],
    new_params: dict[str, Array],
    get_dtype: Callable[[str], np.dtype],
    mesh: Mesh | None,
    rules: Rules,
) -> dict[str, PyTree]:
    """Returns `{"params": ..., "state": ...}` on the devices, reading one array at a time.

    Arrays that have a mapping are read from the checkpoint, and the rest come from `new_params`.
    """
    abstract_variables = get_abstract_variables(model)
    mappings_by_path: dict[str, list[TensorMapping]] = defaultdict(list)
    for mapping in mappings:
        mappings_by_path[mapping.path].append(mapping)
    sharding_by_path: dict[str, PyTree] = {}
    if mesh is not None:
        sharding_by_path = leaves_by_path({"params": shardings(model, mesh, rules)})

    def read_array(path: str, shape: Shape) -> NumpyOrJaxArray:
        if path not in mappings_by_path:
            return new_params[path.removeprefix("params/")].astype(get_dtype(path))
        # Aligned, so that on a CPU `device_put` can use the buffer without a copy.
        array = aligned_empty(shape, get_dtype(path))
        for mapping in mappings_by_path[path]:
            tensors.read_into(array, mapping)
        return array

    def put_on_devices(path: str, array: NumpyOrJaxArray) -> Array:
        if mesh is None:
            return jax.device_put(array, may_alias=True)
        sharding = sharding_by_path.get(path, NamedSharding(mesh, PartitionSpec()))
        return devices.put(np.asarray(array), sharding).block_until_ready()

    arrays = {
        path: put_on_devices(path, read_array(path, leaf.shape))
        for path, leaf in leaves_by_path(abstract_variables).items()
    }
    return tree_from_paths(abstract_variables, arrays)
