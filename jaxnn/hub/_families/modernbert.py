"""ModernBERT (Warner et al., 2024): rotary positions, gates, and a window in most blocks."""

import jax

from jaxnn._model.layer import Layer
from jaxnn.hub._families import rotary
from jaxnn.hub._family import Config, Family, Initializer, Names, Stored
from jaxnn.hub._layers import Block, Gated, activation, classifier, language_model, stack
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._embedding import Embedding
from jaxnn.layers._norms import LayerNorm
from jaxnn.layers._pooling import GlobalPool


def _block(config: Config, number: int, norm: Layer) -> Layer:
    width, heads, rate = (
        config["hidden_size"],
        config["num_attention_heads"],
        config["attention_dropout"],
    )
    slides = rotary.is_sliding(config, number, bool(number % config["global_attn_every_n_layers"]))
    kind = "sliding_attention" if slides else "full_attention"
    base = (slides and config["local_rope_theta"]) or config["global_rope_theta"]
    own = rotary.of_layer_type(config, kind, base, config.get("rope_scaling"))
    frequencies, score_factor = rotary.frequencies(own, width // heads)
    attention = Attention(
        width,
        heads,
        scale=score_factor * (width // heads) ** -0.5,
        window=config["local_attention"] // 2 + 1 if slides else None,
        rotary=frequencies,
        dropout=rate,
        use_bias=config["attention_bias"],
    )
    function = activation(config, "hidden_activation")
    mlp = Gated(
        width,
        config["intermediate_size"],
        function,
        config["mlp_bias"],
        dropout=config["mlp_dropout"],
    )
    # The first block's inputs have just had the embedding's norm.
    return Block(attention, mlp, norm, attention_dropout=rate, has_attention_norm=number > 0)


def build(config: Config, head: str) -> Layer:
    width = config["hidden_size"]
    norm = LayerNorm(width, eps=config["norm_eps"], use_bias=config["norm_bias"])
    body = {
        "embed": Embedding(config["vocab_size"], width),
        "embed_norm": norm,
        "dropout": Dropout(config["embedding_dropout"]),
        "blocks": stack([_block(config, i, norm) for i in range(config["num_hidden_layers"])]),
        "norm": norm,
    }
    if head in ("embedding", "classes"):
        is_first = head == "classes" and config["classifier_pooling"] == "cls"
        body["pool"] = GlobalPool("first" if is_first else "mean")
    if head in ("features", "embedding"):
        return Sequential(body)
    body |= {
        "transform": Dense(width, width, use_bias=config["classifier_bias"]),
        "activation": activation(config, "classifier_activation"),
        "head_norm": norm,
    }
    if head == "masked_token":
        logits = Dense(width, config["vocab_size"], use_bias=config["decoder_bias"])
        return language_model(body, logits, tied=config["tie_word_embeddings"])
    outputs = 2 if head == "answers" else config["num_labels"]
    body |= {
        "head_dropout": Dropout(config["classifier_dropout"]),
        "head": classifier(width, outputs),
    }
    return Sequential(body)


def names(config: Config, head: str) -> Names:
    block, projections = "{base}layers.{}.", enumerate(("query", "key", "value"))
    return {
        "embed": "{base}embeddings.tok_embeddings",
        "embed_norm": "{base}embeddings.norm",
        "blocks/attention_norm": block + "attn_norm",
        **{
            f"blocks/attention/{n}": Stored(block + "attn.Wqkv", share=(i, 3))
            for i, n in projections
        },
        "blocks/attention/output": block + "attn.Wo",
        "blocks/mlp_norm": block + "mlp_norm",
        "blocks/mlp/gate": Stored(block + "mlp.Wi", share=(0, 2)),
        "blocks/mlp/up": Stored(block + "mlp.Wi", share=(1, 2)),
        "blocks/mlp/down": block + "mlp.Wo",
        "norm": "{base}final_norm",
        "transform": "head.dense",
        "head_norm": "head.norm",
        "bias": "decoder.bias",
        "head": "decoder" if head == "masked_token" else "classifier",
    }


def draw(config: Config, path: str) -> Initializer | None:
    if not path.endswith("/weight"):
        return None
    deviation, part = config["initializer_range"], path.split("/")[-2]
    if part == "head" and "MaskedLM" not in config["architectures"][0]:
        deviation = config["hidden_size"] ** -0.5
    elif part in ("output", "down", "transform", "head"):
        deviation /= (2 * config["num_hidden_layers"]) ** 0.5
    cut = config["initializer_cutoff_factor"] or 3
    return jax.nn.initializers.truncated_normal(deviation, lower=-cut, upper=cut)


MODERNBERT = Family(
    build,
    names,
    {
        "ModernBertModel": "features",
        "ModernBertForMaskedLM": "masked_token",
        "ModernBertForSequenceClassification": "classes",
        "ModernBertForTokenClassification": "token_classes",
        "ModernBertForQuestionAnswering": "answers",
    },
    prefix="model.",
    defaults={
        **{"vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "norm_eps": 1e-5},
        **{"num_hidden_layers": 22, "num_attention_heads": 12, "max_position_embeddings": 8192},
        **{"global_attn_every_n_layers": 3, "local_attention": 128, "hidden_activation": "gelu"},
        **{"global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0, "decoder_bias": True},
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
        **{f"{n}_dropout": 0.0 for n in ("attention", "embedding", "mlp", "classifier")},
        **{"classifier_pooling": "cls", "classifier_activation": "gelu"},
        **{"initializer_range": 0.02, "initializer_cutoff_factor": 2, "tie_word_embeddings": True},
    },
    head_modules=("head", "decoder", "classifier"),
    ties={"decoder.weight": "{base}embeddings.tok_embeddings.weight"},
    max_length=lambda config: config["max_position_embeddings"],
    draw=draw,
)
