"""ModernBERT (Warner et al., 2024), an encoder with rotary positions and sliding windows.

The `Family` at the end says how to build the model from a config, and maps paths in the model to
the checkpoint's module names. In a name, `{}` is the block index and `{base}` is the prefix
`model.`. The argument `head` names the model's task, such as `"classes"`, while the layer named
`"head"` is the last one.
"""

import jax

from jaxnn import Attention, Dense, Dropout, Embedding, GlobalPool, Layer, LayerNorm, Sequential
from jaxnn.hub._families import initializers, rotary
from jaxnn.hub.family import Config, Family, Head, Initializer, Names, Stored
from jaxnn.hub.layers import (
    Block,
    Gated,
    get_activation,
    make_head_dense,
    make_language_model,
    stack_blocks,
)


def _make_block(config: Config, index: int, norm: Layer) -> Layer:
    width, num_heads = config["hidden_size"], config["num_attention_heads"]
    head_dim, dropout_rate = width // num_heads, config["attention_dropout"]
    is_sliding = rotary.uses_sliding_window(
        config, index, default=index % config["global_attn_every_n_layers"] != 0
    )
    if is_sliding:
        layer_type = "sliding_attention"
        theta = config["local_rope_theta"] or config["global_rope_theta"]
    else:
        layer_type, theta = "full_attention", config["global_rope_theta"]
    rope_config = rotary.get_config_for_layer_type(
        config, layer_type, theta, config.get("rope_scaling")
    )
    # Some kinds of RoPE scaling also scale the attention scores, by `score_factor`.
    frequencies, score_factor = rotary.compute_frequencies(rope_config, head_dim)
    attention = Attention(
        width,
        num_heads,
        scale=score_factor * head_dim**-0.5,
        # `local_attention` spans both directions. `window` counts one direction and the query.
        window=config["local_attention"] // 2 + 1 if is_sliding else None,
        rotary=frequencies,
        dropout=dropout_rate,
        use_bias=config["attention_bias"],
    )
    mlp = Gated(
        width,
        config["intermediate_size"],
        get_activation(config, "hidden_activation"),
        use_bias=config["mlp_bias"],
        dropout=config["mlp_dropout"],
    )
    # The first block needs no norm before its attention, because `embed_norm` has just run.
    return Block(attention, mlp, norm, attention_dropout=dropout_rate, has_attention_norm=index > 0)


def build_model(config: Config, head: Head) -> Layer:
    width = config["hidden_size"]
    norm = LayerNorm(width, eps=config["norm_eps"], use_bias=config["norm_bias"])
    blocks = [_make_block(config, i, norm) for i in range(config["num_hidden_layers"])]
    layers = {
        "embed": Embedding(
            config["vocab_size"], width, frozen_id=initializers.get_padding_id(config)
        ),
        "embed_norm": norm,
        "dropout": Dropout(config["embedding_dropout"]),
        "blocks": stack_blocks(blocks),
        "norm": norm,
    }
    if head in ("embedding", "classes"):
        uses_class_token = head == "classes" and config["classifier_pooling"] == "cls"
        layers["pool"] = GlobalPool("first" if uses_class_token else "mean")
    if head in ("features", "embedding"):
        return Sequential(layers)

    layers["transform"] = Dense(width, width, use_bias=config["classifier_bias"])
    layers["activation"] = get_activation(config, "classifier_activation")
    layers["head_norm"] = norm
    if head == "masked_token":
        logits = Dense(width, config["vocab_size"], use_bias=config["decoder_bias"])
        return make_language_model(layers, logits, tied=config["tie_word_embeddings"])
    layers["head_dropout"] = Dropout(config["classifier_dropout"])
    # Question answering has two logits per token, for the start and the end of the answer.
    layers["head"] = make_head_dense(width, 2 if head == "answers" else config["num_labels"])
    return Sequential(layers)


def get_names(config: Config, head: Head) -> Names:
    return {
        "embed": "{base}embeddings.tok_embeddings",
        "embed_norm": "{base}embeddings.norm",
        "blocks/attention_norm": "{base}layers.{}.attn_norm",
        # `Wqkv` and `Wi` each fuse n projections, and `share=(i, n)` selects number i.
        "blocks/attention/query": Stored("{base}layers.{}.attn.Wqkv", share=(0, 3)),
        "blocks/attention/key": Stored("{base}layers.{}.attn.Wqkv", share=(1, 3)),
        "blocks/attention/value": Stored("{base}layers.{}.attn.Wqkv", share=(2, 3)),
        "blocks/attention/output": "{base}layers.{}.attn.Wo",
        "blocks/mlp_norm": "{base}layers.{}.mlp_norm",
        "blocks/mlp/gate": Stored("{base}layers.{}.mlp.Wi", share=(0, 2)),
        "blocks/mlp/up": Stored("{base}layers.{}.mlp.Wi", share=(1, 2)),
        "blocks/mlp/down": "{base}layers.{}.mlp.Wo",
        "norm": "{base}final_norm",
        "transform": "head.dense",
        "head_norm": "head.norm",
        "bias": "decoder.bias",  # The logits' bias, if their weight is tied to the embedding.
        "head": "decoder" if head == "masked_token" else "classifier",
    }


def get_initializer(config: Config, path: str) -> Initializer | None:
    """Returns the truncated normal that transformers uses for a weight, or else None."""
    if not path.endswith("/weight"):
        return None
    stddev, layer_name = config["initializer_range"], path.split("/")[-2]
    if layer_name == "head" and "MaskedLM" not in config["architectures"][0]:
        stddev = config["hidden_size"] ** -0.5
    elif layer_name in ("output", "down", "transform", "head"):
        stddev /= (2 * config["num_hidden_layers"]) ** 0.5
    cutoff = config["initializer_cutoff_factor"] or 3
    return jax.nn.initializers.truncated_normal(stddev, lower=-cutoff, upper=cutoff)


MODERNBERT = Family(
    build=build_model,
    names=get_names,
    architectures={
        "ModernBertModel": "features",
        "ModernBertForMaskedLM": "masked_token",
        "ModernBertForSequenceClassification": "classes",
        "ModernBertForTokenClassification": "token_classes",
        "ModernBertForQuestionAnswering": "answers",
    },
    prefix="model.",
    defaults={
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "norm_eps": 1e-5,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "hidden_activation": "gelu",
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "decoder_bias": True,
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "classifier_bias": False,
        "attention_dropout": 0.0,
        "embedding_dropout": 0.0,
        "mlp_dropout": 0.0,
        "classifier_dropout": 0.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        "initializer_range": 0.02,
        "initializer_cutoff_factor": 2,
        "tie_word_embeddings": True,
    },
    head_modules=("head", "decoder", "classifier"),
    ties={"decoder.weight": "{base}embeddings.tok_embeddings.weight"},
    max_length=lambda config: config["max_position_embeddings"],
    draw=get_initializer,  # For `hub.init`, which makes random params.
)
