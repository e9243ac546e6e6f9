"""What a `config.json` says of the family, the head and the labels."""

from jaxnn._core import checks
from jaxnn._core.types import Json
from jaxnn.hub import _limits
from jaxnn.hub._families import FAMILIES
from jaxnn.hub._family import Config, Family

CLASSIFIERS = ("classes", "token_classes")
# Keys that change the maths of any family, with the value that leaves it alone.
_FIXED: Config = {
    "quantization_config": None,
    "auto_map": None,  # The repository has code of its own.
    "pruned_heads": {},
    "per_layer_config": {},
    "add_cross_attention": False,
}


def is_timm(config: Config) -> bool:
    return "architecture" in config and config.get("model_type") in (None, "timm_wrapper")


def family_of(config: Config, given: Family | None) -> Family:
    if given is not None and not isinstance(given, Family):
        raise TypeError(f"family must be a hub.Family, but got {given!r}.")
    kind = "timm" if is_timm(config) else config.get("model_type")
    if (family := given or FAMILIES.get(str(kind))) is None:
        raise ValueError(
            f"its model_type is {kind!r}, and the known families are {', '.join(FAMILIES)}. For "
            "another, pass a hub.Family as family=."
        )
    fixed = {**_FIXED, **(family.fixed or {})}
    if given:
        del fixed["auto_map"]  # The user's family stands in for that code.
    for key, value in fixed.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"its config has {key}={config[key]!r}, which jaxnn does not build.")
    _limits.check_sizes(config, family.defaults or {})
    return family


def own_head(config: Config, family: Family) -> str | None:
    """What the checkpoint was made for, or None if the family has no such head."""
    if is_timm(config):
        return "classes" if config.get("num_classes", 1000) else "features"
    named = config.get("architectures")
    return family.architectures.get(named[0]) if named else "features"


def chosen_head(config: Config, family: Family, head: str | None, is_fresh: bool) -> str:
    """`is_fresh` says that a number of classes was given."""
    made_for = own_head(config, family)
    checks.choice(
        "head", head, [None, *dict.fromkeys([*family.architectures.values(), "embedding"])]
    )
    if is_fresh and head is None:
        head = "classes"
    if head == "classes" and made_for == "token_classes":
        head = made_for
    if (head := head or made_for) is None:
        raise ValueError(
            f"the head of {config['architectures'][0]} is not built. For the body, pass "
            "head='features'."
        )
    if head not in (*family.architectures.values(), "features", "embedding"):
        raise ValueError(f"its family has no head {head!r}.")
    if is_fresh and head not in CLASSIFIERS:
        raise ValueError(f"classes= makes a classifier, which does not go with head={head!r}.")
    if head in CLASSIFIERS and head != made_for and not is_fresh:
        raise ValueError("it has no such classifier. For a fresh one, pass classes= and key=.")
    return head


def numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{i}" for i in range(count))


def labels_of(config: Config) -> tuple[str, ...]:
    if is_timm(config):
        names, count = config.get("label_names"), config.get("num_classes", 1000)
        if isinstance(names, dict):  # By number, and it may leave some out.
            return tuple(names.get(str(i), f"LABEL_{i}") for i in range(count))
        return tuple(names or numbered_labels(count))
    if not (by_id := config.get("id2label")):
        return numbered_labels(config.get("num_labels", 2))
    if set(by_id) != set(map(str, range(len(by_id)))):
        raise ValueError(f"its id2label must have the ids 0 to {len(by_id) - 1}.")
    return tuple(by_id[str(i)] for i in range(len(by_id)))


def with_head(
    config: Config, family: Family, head: str, labels: tuple[str, ...] | None
) -> dict[str, Json]:
    """The config of the same body with this head."""
    if is_timm(config):
        new = {key: value for key, value in config.items() if not key.startswith("label_")}
        is_named = labels and labels != numbered_labels(len(labels))
        names = {"label_names": list(labels or ())} if is_named else {}
        count = {"num_classes": len(labels or ())}
        if "num_classes" in (config.get("model_args") or {}):
            new["model_args"] = config["model_args"] | count
        return new | count | names
    body = "features" if head == "embedding" else head
    named = [name for name, its_head in family.architectures.items() if its_head == body]
    is_kept = body == "features" and set(config.get("architectures") or [""]) <= set(named)
    new = {**config, "architectures": config["architectures"] if is_kept else named[:1]}
    if labels is None:
        return new
    if len(labels) != len(labels_of(config)):
        new.pop("problem_type", None)  # It chose the loss for the old classifier.
    new.pop("num_labels", None)
    by_id = {str(i): label for i, label in enumerate(labels)}
    return new | {"id2label": by_id, "label2id": {label: i for i, label in enumerate(labels)}}


def completed(config: Config, family: Family) -> Config:
    """What a family's functions get: with its defaults, and the number of labels."""
    return _Completed({**(family.defaults or {}), **config, "num_labels": len(labels_of(config))})


class _Completed(dict[str, Json]):
    def __missing__(self, key: str) -> Json:
        raise ValueError(f"its config lacks {key}.")
