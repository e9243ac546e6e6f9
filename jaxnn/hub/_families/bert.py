"""BERT (Devlin et al., 2019), and its variants RoBERTa, XLM-RoBERTa and DistilBERT.

Each `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the family's prefix. The argument `head`
is the task that the last layers are for, and `body` holds the layers before those.
"""

import functools
from typing import Any, Literal

import jax
import numpy as np

from jaxnn import (
    Activation,
    Attention,
    Dense,
    Dropout,
    GlobalPool,
    Layer,
    LayerNorm,
    Repeat,
    Sequential,
)
from jaxnn.hub._families import initializers
from jaxnn.hub.family import Config, Family, Head, Initializer, Names
from jaxnn.hub.layers import (
    Block,
    TokenEmbedding,
    get_activation,
    make_feed_forward,
    make_head_dense,
    make_language_model,
)

Variant = Literal["bert", "roberta", "distilbert"]

# Maps BERT's config keys to DistilBERT's keys for the same settings.
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}


def _convert_distilbert_config(config: Config, head: Head) -> Config:
    """Returns a DistilBERT config with BERT's keys added."""
    get_activation(config, "activation")  # Check here, so that an error names DistilBERT's key.
    dropout_key = {"classes": "seq_classif_dropout", "answers": "qa_dropout"}.get(head, "dropout")
    return {
        **config,
        **{bert_key: config[key] for bert_key, key in _DISTILBERT_KEYS.items()},
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 0,
        "classifier_dropout": config[dropout_key],
    }


def make_block(config: Config, *, attention_dropout: float | None = None) -> Block:
    """Returns a post-norm block. `attention_dropout` is as in `Block`."""
    width = config["hidden_size"]
    return Block(
        Attention(
            width, config["num_attention_heads"], dropout=config["attention_probs_dropout_prob"]
        ),
        make_feed_forward(width, config["intermediate_size"], get_activation(config, "hidden_act")),
        LayerNorm(width, eps=config["layer_norm_eps"]),
        norm_first=False,
        dropout=config["hidden_dropout_prob"],
        attention_dropout=attention_dropout,
    )


def build_model(variant: Variant, config: Config, head: Head) -> Layer:
    if variant == "distilbert":
        config = _convert_distilbert_config(config, head)
    block = make_block(config, attention_dropout=0.0 if variant == "distilbert" else None)
    body = {
        "embed": TokenEmbedding(
            vocabulary=config["vocab_size"],
            positions=config["max_position_embeddings"],
            types=config["type_vocab_size"],
            width=config["hidden_size"],
            padding_id=config["pad_token_id"] if variant == "roberta" else None,
            frozen_id=initializers.get_padding_id(config),
        ),
        "norm": block.norm,
        "dropout": Dropout(block.dropout),
        "blocks": Repeat(block, config["num_hidden_layers"]),
    }
    return add_head(variant, body, config, head)


def add_head(variant: Variant, body: dict[str, Layer], config: Config, head: Head) -> Layer:
    """Returns the model made of the layers in `body`, followed by the layers for `head`."""
    layers, width = dict(body), config["hidden_size"]
    if head == "masked_token":
        layers["transform"] = Dense(width, width)
        if variant == "roberta":  # RoBERTa's head ignores the config's activation.
            layers["activation"] = Activation("gelu", options={"approximate": False})
        else:
            layers["activation"] = get_activation(config, "hidden_act")
        layers["head_norm"] = LayerNorm(width, eps=config["layer_norm_eps"])
        logits = Dense(width, config["vocab_size"])
        return make_language_model(layers, logits, tied=config["tie_word_embeddings"])

    dropout_rate = config.get("classifier_dropout")
    dropout = Dropout(config["hidden_dropout_prob"] if dropout_rate is None else dropout_rate)
    if head == "embedding":
        layers["pool"] = GlobalPool("mean")
    elif head == "classes":
        layers["pool"] = GlobalPool("first")
        if variant == "roberta":
            layers["pool_dropout"] = dropout
        layers["pooler"] = make_head_dense(width, width)
        layers["activation"] = Activation("relu" if variant == "distilbert" else "tanh")
    if head in ("classes", "token_classes"):
        layers["head_dropout"] = dropout
        layers["head"] = make_head_dense(width, config["num_labels"])
    elif head == "answers":
        if variant == "distilbert":
            layers["head_dropout"] = dropout
        layers["head"] = make_head_dense(width, 2)  # The logits of the answer's start and end.
    return Sequential(layers)


_BERT_BLOCK_NAMES = {
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK_NAMES = {
    "attention/query": "attention.q_lin",
    "attention/key": "attention.k_lin",
    "attention/value": "attention.v_lin",
    "attention/output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp/up": "ffn.lin1",
    "mlp/down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
# The names of the layers after the body. The keys "masked_token" and "classes" are not paths: they
# give the name of the last layer for that head.
_HEAD_NAMES = {
    "bert": {
        "transform": "cls.predictions.transform.dense",
        "head_norm": "cls.predictions.transform.LayerNorm",
        "bias": "cls.predictions.bias",
        "masked_token": "cls.predictions.decoder",
        "pooler": "{base}pooler.dense",
    },
    "roberta": {
        "transform": "lm_head.dense",
        "head_norm": "lm_head.layer_norm",
        "bias": "lm_head.bias",
        "masked_token": "lm_head.decoder",
        "pooler": "classifier.dense",
        "classes": "classifier.out_proj",
    },
    "distilbert": {
        "transform": "vocab_transform",
        "head_norm": "vocab_layer_norm",
        "bias": "vocab_projector.bias",
        "masked_token": "vocab_projector",
        "pooler": "pre_classifier",
    },
}


def get_names(variant: Variant, config: Config, head: Head) -> Names:
    if variant == "distilbert":
        block_prefix, block_names = "{base}transformer.layer.{}.", _DISTILBERT_BLOCK_NAMES
    else:
        block_prefix, block_names = "{base}encoder.layer.{}.", _BERT_BLOCK_NAMES
    return {
        "embed/words": "{base}embeddings.word_embeddings",
        "embed/positions": "{base}embeddings.position_embeddings",
        "embed/types": "{base}embeddings.token_type_embeddings",
        "norm": "{base}embeddings.LayerNorm",
        **{f"blocks/{path}": block_prefix + name for path, name in block_names.items()},
        **_HEAD_NAMES[variant],
        "head": _HEAD_NAMES[variant].get(head, "qa_outputs" if head == "answers" else "classifier"),
    }


def _get_max_length(variant: Variant, config: Config) -> int:
    # RoBERTa's positions start after the id of the padding token.
    first_position = config["pad_token_id"] + 1 if variant == "roberta" else 0
    return config["max_position_embeddings"] - first_position


def _get_initializer(config: Config, path: str) -> Initializer | None:
    """Returns sinusoids for DistilBERT's positions if it asks for them. They are trained too."""
    if path != "embed/positions/weight" or not config.get("sinusoidal_pos_embds"):
        return initializers.get_embedding_initializer(config, path)
    features, positions = np.arange(config["dim"]), np.arange(config["max_position_embeddings"])
    angles = np.outer(positions, 10_000 ** (-2 * (features // 2) / len(features)))
    return jax.nn.initializers.constant(np.where(features % 2, np.cos(angles), np.sin(angles)))


def make_family(class_prefix: str, variant: Variant, **defaults: Any) -> Family:
    """Returns the family whose classes in transformers start with `class_prefix`, as in "Bert"."""
    head_names = _HEAD_NAMES[variant]
    logits_module = head_names["masked_token"]
    # Maps each tied tensor to the tensor that it is a copy of.
    ties = {f"{logits_module}.weight": "{base}embeddings.word_embeddings.weight"}
    if variant != "distilbert":
        ties[f"{logits_module}.bias"] = head_names["bias"]
    return Family(
        build=functools.partial(build_model, variant),
        names=functools.partial(get_names, variant),
        architectures={
            f"{class_prefix}Model": "features",
            f"{class_prefix}ForMaskedLM": "masked_token",
            f"{class_prefix}ForPreTraining": "masked_token",
            f"{class_prefix}ForSequenceClassification": "classes",
            f"{class_prefix}ForTokenClassification": "token_classes",
            f"{class_prefix}ForQuestionAnswering": "answers",
        },
        prefix=f"{variant}.",
        defaults={
            "vocab_size": 30522,
            "max_position_embeddings": 512,
            "tie_word_embeddings": True,
            "initializer_range": 0.02,
            "pad_token_id": 0,
            **defaults,
        },
        # A config with any other value for these keys is rejected.
        fixed={"is_decoder": False, "is_causal": False, "position_embedding_type": "absolute"},
        # These modules of a checkpoint may go unused if a different head is loaded.
        head_modules=(
            "{base}pooler",
            "cls.predictions",
            "cls.seq_relationship",
            "lm_head",
            "qa_outputs",
            "classifier",
            "pre_classifier",
            "vocab_transform",
            "vocab_layer_norm",
            "vocab_projector",
        ),
        ties=ties,
        draw=_get_initializer,  # For random params in `hub.init`.
        max_length=functools.partial(_get_max_length, variant),
    )


BERT_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_DISTILBERT_DEFAULTS = {
    **{key: BERT_DEFAULTS[bert_key] for bert_key, key in _DISTILBERT_KEYS.items()},
    "n_layers": 6,
    "seq_classif_dropout": 0.2,
    "qa_dropout": 0.1,
    "sinusoidal_pos_embds": False,
}
BERT = make_family("Bert", "bert", **BERT_DEFAULTS)
ROBERTA = make_family("Roberta", "roberta", **BERT_DEFAULTS, pad_token_id=1, vocab_size=50265)
XLM_ROBERTA = make_family("XLMRoberta", "roberta", **BERT_DEFAULTS, pad_token_id=1)
DISTILBERT = make_family("DistilBert", "distilbert", **_DISTILBERT_DEFAULTS)
