"""Reads files of formats 1 and 2 as if they had format 3. No other module knows the old formats.

A file holds named tensors and a JSON record, which `formats.py` describes. Format 2 differs from
format 3 in these ways:

- A checkpoint's record has a list "jobs" in place of "runs", and counts its position in batches.
  A run is one call of `fit`, or the part of a sweep that shares a model and a fold.
- Tensors are named `GROUP/I`, for leaf number I of a group such as "params" or "opt_state". From
  the second run on, the name starts with `jobN/`.
- A `CheckpointFolder` has no checksums.

Format 1 differs further: its single job is at the top level of the record, and no file has a
checksum.

Some options of layers had another meaning in both formats. `_LAYER_UPGRADES` replaces them with
options that compute what the layer computed then.
"""

import ast
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.types import Json, NumpyOrJaxArray
from jaxnn._core.windows import per_axis_sizes
from jaxnn._files import architecture
from jaxnn._files.architecture import LayerClasses
from jaxnn._files.formats import (
    Identity,
    LoaderRecord,
    ReadFn,
    RunRecord,
    Shardings,
    StoredCheckpoint,
    StoredRun,
)
from jaxnn._model.layer import Layer
from jaxnn._model.structure import all_layers
from jaxnn.layers import Resize

# Maps each group of tensors in format 2 to its path in format 3. The paths are fields of
# `_training.run.Run`, whose "learner" holds what a training step updates. "average" is the params'
# moving average, "weights_seen" sums sample weights, "skips" counts skipped training steps, and
# "rounding" holds the float32 remainders of 16-bit params.
_GROUP_PATHS = {
    **{name: f"learner/train_state/{name}" for name in ("params", "state", "key", "step")},
    **{name: f"learner/{name}" for name in ("average", "weights_seen", "skips")},
    **{name: name for name in ("shuffle_key", "best", "stopped", "first_epoch")},
    "rounding": "learner/train_state/rounding",
    "setting": "learner/hyperparams",
    "evaluation_state": "learner/average_state",
    "best_loss": "best_value",
    "best_epoch": "best_report",
    "epochs_run": "reports",
    "failed": "diverged",
    "epoch_loss": "sums/loss",
    "epoch_terms": "sums",
}
# Groups that the oldest files lack. They are then filled with zeros.
_OPTIONAL_GROUPS = ("first_epoch", "rounding", "skips")
# `Identity.exact` holds the options that must match exactly to resume a run. Old files leave these
# options out if they have their default values.
_OPTION_DEFAULTS = {
    **dict.fromkeys(("monitor", "ema", "micro_batch_size", "steps_per_epoch")),
    **dict.fromkeys(("report_every", "validate_every")),
    **dict.fromkeys(("drop_last", "use of augment", "use of after_step"), False),
    "min_delta": 0.0,
}
# The warning on resuming from an old checkpoint. The caller puts the checkpoint's path in front.
_OLD_FORMAT_NOTICE = (
    "was written by an earlier jaxnn, so only its data, options and architecture were compared. A "
    "change in your own layers, the loss or the optimizer goes unnoticed."
)


def has_checksum(record: Json, *, in_folder: bool = False) -> bool:
    """Returns whether the record's format has checksums: from 2 on for files, and 3 for folders."""
    return bool(record["format_version"] > (2 if in_folder else 1))


def upgrade_record(record: Json) -> Json:
    """Converts the record of a model file or a checkpoint of any format to format 3."""
    if record["format_version"] == 1:
        record = record | {"packed": {}}  # No tensor needs converting back from its stored dtype.
        if record["kind"] == "checkpoint":
            record |= {"jobs": [{name: record[name] for name in ("epoch", "step", "identity")}]}
    if record["format_version"] > 2:
        return record
    if record.get("kind") == "model":
        return record | {"params": _rename_loader_state(record["params"])}
    return record | {"runs": list(map(_job_to_run_record, record["jobs"]))}


def _rename_loader_state(tree: Json, is_progress: bool = False) -> Json:
    """Renames `progress["bookmark"]` to `progress["loader_state"]` in a saved `TrainState`.

    `tree` is a `formats.TreeRecord`, and `is_progress` says whether `tree` is `progress` itself.
    """
    if not isinstance(tree, dict):
        return tree
    ((node_type, children),) = tree.items()
    if node_type != "dict":
        return {node_type: list(map(_rename_loader_state, children))}
    is_train_state = {"opt_state", "step", "progress"} <= children.keys()
    renamed = {}
    for key, child in children.items():
        new_key = "loader_state" if is_progress and key == "bookmark" else key
        renamed[new_key] = _rename_loader_state(child, is_train_state and key == "progress")
    return {"dict": renamed}


def _job_to_run_record(job: Json) -> Json:
    """Converts one entry of "jobs" to a `RunRecord`, keeping the original under the key "job"."""
    old_identity = job["identity"]
    exact = _OPTION_DEFAULTS | old_identity["exact"]
    exact["set of tracked metrics"] = exact.pop("set of tracked figures", [])
    identity = Identity(  # The fields that identify the user's code are left empty.
        exact=exact,
        start=old_identity.get("start_signed"),
        first_batch=old_identity.get("first_batch"),
        environment={},
        digest="",
        example_shapes=[],
        example_digest="",
        objective=float("nan"),
        updates=[],
    )
    first_epoch, first_batch = job.get("stream_start", [0, 0])
    loader = LoaderRecord(
        first_epoch=first_epoch,
        first_batch=first_batch,
        steps_per_epoch=exact["steps_per_epoch"],
        weight_exponent=job.get("weight_exponent"),
        state=job.get("bookmark"),
    )
    record = RunRecord(
        identity=identity,
        optimizer=job.get("optimizer"),
        opt_state=[],
        # If the PRNG is not named, the key's size tells it: rbg has 4 words, and threefry 2.
        key_impl=job.get("key_impl", "rbg" if np.shape(exact["key"])[-1] == 4 else "threefry2x32"),
        judge=job.get("judge"),  # A hash of the criterion by which early stopping picks params.
        loader=None if exact["batch_size"] else loader,  # Only runs on arrays have a batch size.
    )
    return record | {"job": job}


def open_run(
    checkpoint: StoredCheckpoint,
    index: int,
    model: Layer,
    expected: Mapping[str, NumpyOrJaxArray | jax.ShapeDtypeStruct],
    exact: dict[str, Json] | None,
) -> StoredRun:
    """Opens one run of a checkpoint of any format, with the tensor names of format 3.

    Args:
        checkpoint: The open checkpoint.
        index: Which of its runs to open.
        model: The model that will continue the run.
        expected: The tensors that the caller expects, by name and in the order of the run's leaves.
            Older formats only number their tensors, so the names are taken from here.
        exact: The caller's `Identity.exact`, if it will be compared with the stored one.
    """
    record: Json = checkpoint.records[index]
    if "job" not in record:  # The run already has format 3.
        return checkpoint.get_run(index)
    _check_same_meaning(model)
    old = checkpoint.select_prefix(f"job{index}/" if index else "", record)
    old_names, computed = _convert_tensors(old, expected)
    old_opt_names = _list_group(old, "opt_state")
    new_opt_names = [f"learner/train_state/{name}" for name in old_opt_names]
    old_names |= dict(zip(new_opt_names, old_opt_names, strict=True))
    stored_exact = record["identity"]["exact"]
    if np.shape(stored_exact["key"])[1:] == (4,):
        # In format 2, a sweep stores rbg keys (4 words each), and converts them to threefry in each
        # training step. Format 3 stores the converted keys.
        key_data = np.array(stored_exact["key"], np.uint32)
        stored_exact = stored_exact | {"key": _rbg_to_threefry(key_data).tolist()}
        for name in ("shuffle_key", "learner/train_state/key"):
            if name in old_names:
                computed[name] = _rbg_to_threefry(_read_to_host(old, old_names.pop(name)))
    classes = {type(nested.layer).__name__: type(nested.layer) for nested in all_layers(model)}
    stored_model = _upgrade_description(stored_exact["model"], classes)
    if exact is not None and stored_model == _to_format_2_description(exact["model"]):
        stored_exact = stored_exact | {"model": exact["model"]}
    identity = record["identity"] | {"exact": stored_exact}
    record = record | {"identity": identity, "opt_state": new_opt_names}
    shapes = {name: old.shapes[old_name] for name, old_name in old_names.items()}
    shapes |= {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in computed.items()}
    return StoredRun(record, shapes, _make_read_fn(old, old_names, computed), _OLD_FORMAT_NOTICE)


def has_other_part_names(record: Json, model: Json) -> bool:
    """Returns whether an old run's containers had other names for their layers than `model` has.

    `model` is a description as in `Identity.exact`. The old formats number their tensors in the
    sorted order of those names, so after a renaming the tensors could go to the wrong layers.
    """

    def find_names(value: Json) -> list[Json]:
        if isinstance(value, dict):
            own = [value["_names"]] if "_names" in value else []  # A field of `Sequential`.
            return own + find_names([value[key] for key in sorted(value)])
        return [n for item in value for n in find_names(item)] if isinstance(value, list) else []

    return "job" in record and find_names(record["identity"]["exact"]["model"]) != find_names(model)


def _convert_tensors(
    old: StoredRun, expected: Mapping[str, NumpyOrJaxArray | jax.ShapeDtypeStruct]
) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """Matches the tensors of an old run, other than the optimizer's, to their format 3 names.

    Returns:
        Two dicts by new name: the old name of each tensor that is stored, and the value of each
        tensor that the old format lacks.
    """
    record: Json = old.record
    job = record["job"]
    old_names = {name: name for name in old.shapes if name.startswith("history/")}
    if "steps" in job:  # Format 3 derives this part of the history from the options.
        old_names.pop("history/step", None)
    computed, unmatched = dict[str, np.ndarray](), list(expected)
    for group, path in _GROUP_PATHS.items():
        names = [name for name in unmatched if f"{name}/".startswith(f"{path}/")]
        unmatched = [name for name in unmatched if name not in set(names)]
        sources = _list_group(old, group)
        if group == "evaluation_state" and not sources:
            # The running statistics of the averaged params start as those of the trained params.
            for name, source in zip(names, _list_group(old, "state"), strict=False):
                computed[name] = _read_to_host(old, source)
        elif group in _OPTIONAL_GROUPS and not sources:
            for name in names:
                computed[name] = np.zeros(expected[name].shape, expected[name].dtype)
        elif len(names) == len(sources):
            old_names |= dict(zip(names, sources, strict=True))
        else:  # These names make the caller report that the checkpoint does not fit.
            old_names |= {f"{path}/unexpected {i}": source for i, source in enumerate(sources)}

    epoch, step = int(job["epoch"]), int(job["step"])
    if min(epoch, step, job.get("steps", 0)) < 0:
        raise ValueError("its record is damaged.")  # The caller puts the file's path in front.
    epochs_run, stopped = (_read_to_host(old, f"{group}/0") for group in ("epochs_run", "stopped"))
    # A position is (epoch, batches into that epoch, examples into that epoch).
    position = np.array([epoch, step, step * job["identity"]["exact"]["batch_size"]], np.int32)
    if epochs_run.ndim:  # In a sweep, each run that stopped early did so at the end of an epoch.
        position = np.where(stopped[:, None], np.outer(epochs_run, [1, 0, 0]), position)
    # The numbers of training steps in this call of `fit`, and in the calls that it continues.
    counts = {"steps": job.get("steps", 0), "first_step": job.get("earlier_steps", 0)}
    computed |= {name: np.full(epochs_run.shape, count, np.int32) for name, count in counts.items()}
    return old_names, computed | {"position": position.astype(np.int32)}


def _list_group(old: StoredRun, group: str) -> list[str]:
    """Returns the names of a group's tensors in order: `group/0`, `group/1`, and so on."""
    count = sum(name.startswith(f"{group}/") for name in old.shapes)
    return [f"{group}/{i}" for i in range(count)]


def _read_to_host(old: StoredRun, name: str) -> np.ndarray:
    return np.array(old.read({name: None})[name])  # None is the sharding.


def _rbg_to_threefry(key_data: np.ndarray) -> np.ndarray:
    """Folds the four words of each rbg key into the two words of a threefry key."""
    return key_data[..., :2] + np.uint32(2) * key_data[..., 2:]


def _make_read_fn(
    old: StoredRun, old_names: dict[str, str], computed: dict[str, np.ndarray]
) -> ReadFn:
    """Returns a function that reads the tensors of an old run by their new names."""

    def read(shardings: Shardings) -> dict[str, NumpyOrJaxArray]:
        stored_names = [name for name in shardings if name in old_names]
        stored = old.read({old_names[name]: shardings[name] for name in stored_names})
        tensors = {name: stored[old_names[name]] for name in stored_names}
        for name in shardings.keys() & computed.keys():
            sharding = shardings[name]
            tensors[name] = devices.put(computed[name], sharding) if sharding else computed[name]
        return tensors

    return read


def _to_format_2_description(value: Json) -> Json:
    """Rewrites a model's description as format 2 would have stored it, so the two can be compared.

    A layer is described as `[class name, fields]`. Format 2 lacked some of the classes and fields
    that `hub.load` builds.
    """
    if not isinstance(value, list):
        return value
    if len(value) != 2 or not isinstance(value[1], dict):
        return list(map(_to_format_2_description, value))
    name, fields = value
    if name == "_ParallelLogits":
        fields = {"head" if key == "activation" else key: item for key, item in fields.items()}
    newer_fields = ["max_length"] if "kv_heads" in fields else []  # Only `Attention` has kv_heads.
    if name in ("Embedding", "TokenEmbedding", "LoRA"):
        newer_fields = ["frozen_id", "dropout"]
    if name in ("Answers", "Classifier") and "layers" in fields:
        name, newer_fields = "Sequential", ["problem", "pad_id"]
    old_fields = {
        key: _to_format_2_description(item)
        for key, item in fields.items()
        if key not in newer_fields
    }
    return [name, old_fields]


def build_model(record: Json, custom_classes: LayerClasses) -> Json:
    """Builds the model in a file of any format, so that it computes what it did when saved."""
    if record["format_version"] > 2 or record["model"] is None:
        return architecture.from_json(record["model"], custom_classes)
    upgraded = _upgrade_architecture(record["model"], custom_classes)
    model = architecture.from_json(upgraded, custom_classes)
    _check_same_meaning(model)
    return model


def _upgrade_architecture(node: Json, custom_classes: LayerClasses) -> Json:
    """Applies `_LAYER_UPGRADES` to every layer in the output of `architecture.to_json`."""
    if isinstance(node, list):
        return [_upgrade_architecture(item, custom_classes) for item in node]
    if not isinstance(node, dict):
        return node
    is_custom = "custom" in node
    cls = (
        custom_classes.get(node["custom"])
        if is_custom
        else architecture.BUILT_IN.get(node["layer"])
    )
    fields = {k: _upgrade_architecture(v, custom_classes) for k, v in node["fields"].items()}
    if cls is Resize and any(map(_rounded_down_too_far, np.ravel(fields["scale"]))):
        node = node | {"layer": "UnroundedResize"}
    return node | {"fields": fields | _upgraded_fields(cls, fields)}


def _upgrade_description(value: Json, classes: LayerClasses) -> Json:
    """Applies `_LAYER_UPGRADES` to every layer in a checkpoint's description of its model.

    A layer is described as `[class name, fields]`, with the `repr` of each number and string.
    """

    def parse(item: Json) -> Json:
        try:
            return list(map(parse, item)) if isinstance(item, list) else ast.literal_eval(item)
        except (ValueError, SyntaxError):  # A layer, or "?" for a function.
            return item

    def describe(item: Json) -> Json:
        return list(map(describe, item)) if isinstance(item, tuple) else repr(item)

    if not isinstance(value, list):
        return value
    if len(value) != 2 or not isinstance(value[1], dict):
        return [_upgrade_description(item, classes) for item in value]
    name, fields = value
    changes = _upgraded_fields(classes.get(name), {k: parse(v) for k, v in fields.items()})
    fields = {key: _upgrade_description(item, classes) for key, item in fields.items()}
    return [name, fields | {key: describe(item) for key, item in changes.items()}]


def _check_same_meaning(model: Layer) -> None:
    """Raises if a layer of `model` computes something else than when formats 1 and 2 were written.

    The user's code has built such a layer, for example in `parts`, so only the user can change it.
    """
    for nested in all_layers(model):
        layer = nested.layer
        if changes := _upgraded_fields(type(layer), architecture.stored_fields(layer)):
            options = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            raise ValueError(  # The caller puts the file's path in front.
                f"it was written by an earlier jaxnn, in which {layer!r} computed something else. "
                f"To compute the same as then, build that layer with {options}."
            )


def _upgraded_fields(cls: type[Layer] | None, fields: Json) -> dict[str, Json]:
    """Returns the fields to replace in an old layer of class `cls`, which may be a subclass."""
    for name, upgrade in _LAYER_UPGRADES.items():
        if cls is not None and issubclass(cls, architecture.BUILT_IN[name]):
            return upgrade(fields)
    return {}


def _old_padding(kernel: Sequence[int], stride: Json, padding: Json, dilation: Json = 1) -> Json:
    """Returns what "same" or "causal" meant as pairs `(before, after)`, or None if it still does.

    They put half of the padding in front at any stride, so the last inputs could go unread.
    """
    if padding not in ("same", "causal"):
        return None
    strides = per_axis_sizes("stride", stride, len(kernel))
    dilations = per_axis_sizes("dilation", dilation, len(kernel))
    pairs, has_changed = [], False
    for axis, size in enumerate(kernel):
        total = (size - 1) * dilations[axis]
        if padding == "causal" and axis == 0:
            pairs.append((total, 0))
        else:
            pairs.append((total // 2, total - total // 2))
            has_changed |= total // 2 > max(total + 1 - strides[axis], 0)
    return tuple(pairs) if has_changed else None


def _upgrade_conv(fields: Json) -> dict[str, Json]:
    options = fields["kernel"], fields["stride"], fields["padding"], fields.get("dilation", 1)
    return {"padding": pairs} if (pairs := _old_padding(*options)) else {}


def _upgrade_conv_transpose(fields: Json) -> dict[str, Json]:
    if not (pairs := _upgrade_conv(fields).get("padding")):
        return {}
    # "same" also added `stride - 1` positions at the end, to give `size * stride` outputs.
    strides = per_axis_sizes("stride", fields["stride"], len(pairs))
    crops = [(before, after - s + 1) for (before, after), s in zip(pairs, strides, strict=True)]
    return {
        "padding": tuple((before, max(after, 0)) for before, after in crops),
        "output_padding": tuple(max(-after, 0) for _, after in crops),
    }


def _upgrade_pool(fields: Json) -> dict[str, Json]:
    window, padding = fields["window"], fields["padding"]
    stride = fields["stride"] or window
    if isinstance(window, int) and isinstance(stride, int):  # The inputs may have any rank.
        pairs = _old_padding([window], stride, "same" if padding == "causal" else padding)
        pairs = pairs and (("causal", *pairs) if padding == "causal" else pairs)
    else:
        kernel = [window] * len(stride) if isinstance(window, int) else window
        pairs = _old_padding(kernel, stride, padding)
    return {"padding": pairs} if pairs else {}


def _upgrade_experts(fields: Json) -> dict[str, Json]:
    return {"normalize": True} if fields["normalize"] is None else {}


def _upgrade_resize(fields: Json) -> dict[str, Json]:
    """The method "nearest" meant "floor", which differs unless every scale is a whole number."""
    has_changed = fields["method"] == "nearest" and np.mod(fields["scale"] or 1, 1).any()
    return {"method": "floor"} if has_changed else {}


@architecture.register_built_in("UnroundedResize")
class _UnroundedResize(Resize):
    """`Resize` with the sizes of formats 1 and 2, in which a scale of `32 / 49` made 31 from 49."""

    def _scaled_sizes(self, max_size: int, scale: float) -> np.ndarray:
        return np.floor(np.arange(max_size + 1) * scale).astype(np.int32)


def _rounded_down_too_far(scale: float) -> bool:
    """Returns whether `_UnroundedResize` and `Resize` differ for an axis of up to 2**16."""
    old, new = (cls(scale)._scaled_sizes(2**16, scale) for cls in (_UnroundedResize, Resize))
    return not np.array_equal(old, new)


# By the name of a built-in layer, a function from its old fields to those that must be replaced.
# A layer that means the same as before must get no replacement, or its checkpoints stop resuming.
_LAYER_UPGRADES: dict[str, Callable[[Json], dict[str, Json]]] = {
    "AvgPool": _upgrade_pool,
    "Conv": _upgrade_conv,
    "ConvTranspose": _upgrade_conv_transpose,
    "Experts": _upgrade_experts,
    "MaxPool": _upgrade_pool,
    "Resize": _upgrade_resize,
}
