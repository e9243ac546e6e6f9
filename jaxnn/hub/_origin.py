"""Records where a pretrained model came from, so that it can be rebuilt and saved the same way.

A `Family` describes an architecture, and a head is the task that the last layers are for. Auxiliary
files are a checkpoint's files other than its weights and config, such as the tokenizer's.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxnn._core.types import Json
from jaxnn._model.layer import Layer
from jaxnn.hub import _chat, _config, _generation_config, _sentence_transformers, _tokenizer
from jaxnn.hub._families import FAMILIES
from jaxnn.hub._source import Source
from jaxnn.hub.family import Config, Family, Head, Names
from jaxnn.hub.layers._heads import convert_for_task
from jaxnn.hub.layers._inference_only import InferenceOnly

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """Everything about a checkpoint, apart from its config and weights, that saving it needs.

    Attributes:
        source_name: The name on the hub or the folder, as the user gave it.
        family: The architecture.
        head: The task that the model was built for.
        files: The contents of the auxiliary files, by name.
        pooler_tensors: The tensors of a BERT-style pooler that the model does not use. They are
            saved again, because transformers expects them.
        new_param_paths: The paths of the params that were initialized for a new head.
        weights_source: Where the weights were read from, or None if `hub.init` made them.
        overridden_config: The checkpoint's own values of the config keys that the user replaced.
    """

    source_name: str
    family: Family
    head: Head
    files: dict[str, bytes]
    pooler_tensors: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    new_param_paths: frozenset[str] = frozenset()
    weights_source: Source | None = None
    overridden_config: dict[str, Json] = dataclasses.field(default_factory=dict)

    def build_model(self, config: Config) -> Layer:
        full_config = _config.fill_defaults(config, self.family)
        if self.head == "embedding" and _sentence_transformers.MODULES_FILE in self.files:
            body = self.family.build(full_config, "features")  # The model without a head.
            model = _sentence_transformers.append_modules(body, self.files)
        else:
            model = self.family.build(full_config, self.head)
        # Some heads need a subclass of `Sequential`, such as a classifier with its own loss.
        model = convert_for_task(model, self.head, config.get("problem_type"))
        supported = self.family.training or {}
        if not (overrides := _config.find_overrides_for_training(full_config, supported)):
            return model
        found = " and ".join(f"{key}={full_config[key]!r}" for key in overrides)
        return InferenceOnly(
            model,
            f"the config has {found}, which jaxnn does not support in training. To train without "
            f"that, use hub.load(..., config={overrides!r}).",
        )

    def build_tokenizer(self, config: Config) -> Tokenizer | None:
        """Returns the tokenizer, or None if the checkpoint has no tokenizer files.

        Raises:
            UnsupportedSettingError: The files have a setting that jaxnn does not support.
        """
        is_custom_family = self.family not in FAMILIES.values()
        tokenizer = _tokenizer.build(config, self.files, is_custom_family=is_custom_family)
        if tokenizer is not None:
            _sentence_transformers.add_lowercasing(tokenizer, self.files)
        return tokenizer

    def get_checkpoint_names(self, config: Config) -> Names:
        """Maps the path of each sublayer or array in the model to its name in the checkpoint."""
        family_names = self.family.names(_config.fill_defaults(config, self.family), self.head)
        return {**family_names, **_sentence_transformers.get_names(self.files)}

    def get_tokenizer_max_length(self, config: Config) -> int | None:
        """Returns the tokenizer's length limit, if any, which may be lower than the model's."""
        settings = _tokenizer.get_settings(config, self.files)
        return int(settings.get("model_max_length") or settings.get("max_len") or 0) or None

    def get_max_length(self, config: Config) -> int | None:
        """Returns the maximum number of tokens that the model takes, or None if it has no limit."""
        full_config = _config.fill_defaults(config, self.family)
        limits = [
            self.family.max_length(full_config) if self.family.max_length else None,
            _sentence_transformers.get_max_length(
                self.files, self.get_tokenizer_max_length(config)
            ),
        ]
        return min(filter(None, limits), default=None)


def choose_head_and_read_files(
    source: Source, config: Config, family: Family, head: str | None, *, is_new_classifier: bool
) -> tuple[Head, dict[str, bytes]]:
    """Returns the head to build, and the contents of the auxiliary files that go with that head.

    The two depend on each other: a checkpoint with the files of sentence-transformers defaults to
    the head `"embedding"`, and those files are dropped if the user asks for a different head.
    `head` is the user's choice or None. `is_new_classifier` says whether the user gave `classes=`.
    """
    if family.image_processor or _config.is_timm(config):
        head = _config.choose_head(config, family, head, is_new_classifier)
        # timm keeps its image preprocessing in the config itself.
        return head, {} if _config.is_timm(config) else source.read_processor_files()

    checkpoint_head = _config.get_checkpoint_head(config, family)
    may_embed = head == "embedding"
    if head is None:
        # A language model defaults to embedding only if it has this file, which few do. `is_rare`
        # means that, when offline, a file that was never downloaded counts as absent.
        may_embed = checkpoint_head != "next_token" or bool(
            source.find(_sentence_transformers.MODULES_FILE, is_rare=True)
        )
    # A cross-encoder is a classifier from sentence-transformers that scores pairs of texts.
    may_be_cross_encoder = head == "classes" and checkpoint_head == "classes"
    sentence_files: dict[str, bytes] = {}
    if not is_new_classifier and (may_embed or may_be_cross_encoder):
        sentence_files = _sentence_transformers.read_files(source)

    is_embedding_model = _sentence_transformers.is_embedding_model(sentence_files)
    embeds = is_embedding_model and head != "classes"
    head = _config.choose_head(config, family, "embedding" if embeds else head, is_new_classifier)
    is_cross_encoder = head == "classes" and not is_embedding_model
    if not embeds and not is_cross_encoder:
        sentence_files = {}  # These files describe a different head.
    _sentence_transformers.check_settings(sentence_files)

    files = sentence_files | _tokenizer.read_files(source) | _chat.read_files(source)
    if "num_mel_bins" in (family.defaults or {}):  # A speech model.
        files |= source.read_processor_files()
    return head, files | source.read_files(_generation_config.FILE)
