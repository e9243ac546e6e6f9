"""T5 (Raffel et al., 2020) and Flan-T5: an encoder and a decoder that share a token embedding.

The `Family` at the end says how to build the model from a config, and maps paths in the model to
the checkpoint's module names, in which `{}` is the block index. The argument `head` names the
model's task, such as `"next_token"`, which determines its last layers.
"""

import functools

import jax

from jaxnn import (
    Attention,
    Dense,
    Dropout,
    Embedding,
    GlobalPool,
    Layer,
    Repeat,
    RMSNorm,
    Sequential,
)
from jaxnn.hub.family import Config, Family, Head, Initializer, Names
from jaxnn.hub.layers import (
    Block,
    EncoderDecoder,
    Gated,
    Stack,
    Times,
    get_activation,
    make_feed_forward,
    make_language_model,
)


def _has_gated_mlp(config: Config) -> bool:
    return bool(config.get("is_gated_act", config["feed_forward_proj"].startswith("gated-")))


def _make_mlp(config: Config) -> Layer:
    width, inner_width, dropout_rate = config["d_model"], config["d_ff"], config["dropout_rate"]
    mlp_type = config["feed_forward_proj"]  # Such as "relu" or "gated-gelu".
    default_name = "gelu_new" if mlp_type == "gated-gelu" else mlp_type.split("-")[-1]
    activation_name = config.get("dense_act_fn", default_name)
    # `get_activation` takes a config and a key. Its error for an unknown activation cites that key.
    activation = get_activation({"feed_forward_proj": activation_name}, "feed_forward_proj")
    if _has_gated_mlp(config):
        return Gated(width, inner_width, activation, use_bias=False, dropout=dropout_rate)
    return make_feed_forward(width, inner_width, activation, use_bias=False, dropout=dropout_rate)


def _make_stack(config: Config, depth: int, *, is_decoder: bool) -> Layer:
    """Returns the encoder or the decoder."""
    width, num_heads, dropout_rate = config["d_model"], config["num_heads"], config["dropout_rate"]
    make_attention = functools.partial(
        Attention,
        width,
        num_heads,
        head_features=config["d_kv"],
        scale=1.0,
        use_bias=False,
        dropout=dropout_rate,
    )
    norm = RMSNorm(width, eps=config["layer_norm_epsilon"])
    block = Block(
        make_attention(causal=is_decoder),
        _make_mlp(config),
        norm,
        dropout=dropout_rate,
        cross=make_attention() if is_decoder else None,
    )
    return Stack(
        before=Dropout(dropout_rate),
        blocks=Repeat(block, depth),
        after=Sequential({"norm": norm, "dropout": Dropout(dropout_rate)}),
        # These configure the relative position bias, which is learned per bucket of distances.
        buckets=config["relative_attention_num_buckets"],
        heads=num_heads,
        reach=config["relative_attention_max_distance"],
        causal=is_decoder,
    )


def build_model(config: Config, head: Head) -> Layer:
    width = config["d_model"]
    embedding = Embedding(config["vocab_size"], width)
    encoder = _make_stack(config, config["num_layers"], is_decoder=False)
    if head == "embedding":
        return Sequential({"words": embedding, "encoder": encoder, "pool": GlobalPool("mean")})
    # "features" means the encoder's outputs, but transformers' T5Model returns the decoder's.
    if head == "features" and config.get("architectures") != ["T5Model"]:
        return Sequential({"words": embedding, "encoder": encoder})

    decoder_depth = config["num_decoder_layers"] or config["num_layers"]
    decoder = _make_stack(config, decoder_depth, is_decoder=True)
    # With `source_has_words`, the encoder's inputs are token ids too, and share the embedding.
    layers: dict[str, Layer] = {
        "body": EncoderDecoder(embedding, encoder, decoder, source_has_words=True)
    }
    if head == "features":
        return Sequential(layers)
    is_tied = config["tie_word_embeddings"]
    if config.get("scale_decoder_outputs", is_tied):
        layers["scale"] = Times(width**-0.5)
    logits = Dense(width, config["vocab_size"], use_bias=False)
    return make_language_model(layers, logits, tied=is_tied)


def get_names(config: Config, head: Head) -> Names:
    attention_names = {"query": "q", "key": "k", "value": "v", "output": "o"}
    if _has_gated_mlp(config):
        mlp_names = {"gate": "wi_0", "up": "wi_1", "down": "wo"}
    else:
        mlp_names = {"up": "wi", "down": "wo"}
    # Each sublayer of a block is `(name in jaxnn, module name, names of its dense layers)`.
    self_attention = ("attention", "SelfAttention", attention_names)
    cross_attention = ("cross", "EncDecAttention", attention_names)
    mlp = ("mlp", "DenseReluDense", mlp_names)
    stacks = {"encoder": [self_attention, mlp], "decoder": [self_attention, cross_attention, mlp]}

    names = {"words": "shared"}
    for stack, sublayers in stacks.items():
        for i, (sublayer, module, dense_names) in enumerate(sublayers):
            prefix = stack + ".block.{}." + f"layer.{i}."
            for path, name in dense_names.items():
                names[f"{stack}/blocks/{sublayer}/{path}"] = f"{prefix}{module}.{name}"
            names[f"{stack}/blocks/{sublayer}_norm"] = prefix + "layer_norm"
        # All blocks share the relative position bias, which the checkpoint keeps in block 0.
        first_attention = f"{stack}.block.0.layer.0.SelfAttention"
        names[f"{stack}/distances"] = f"{first_attention}.relative_attention_bias.weight"
        names[f"{stack}/after/norm"] = f"{stack}.final_layer_norm"
    # A model with a decoder has the same layers under `body`.
    return names | {f"body/{path}": name for path, name in names.items()} | {"head": "lm_head"}


def get_initializer(config: Config, path: str) -> Initializer | None:
    """Returns the initializer that transformers uses for the param at `path`."""
    *_, layer_name, array_name = path.split("/")
    if array_name == "scale":
        return jax.nn.initializers.constant(config["initializer_factor"])
    width: int = config["d_model"]
    inverse_variances: dict[str, int] = {
        "words": 1,
        "head": 1,
        # T5 does not divide the attention scores by sqrt(d_kv), so the queries start that small.
        "query": width * config["d_kv"],
        "output": config["num_heads"] * config["d_kv"],
        "down": config["d_ff"],
    }
    inverse_variance = inverse_variances.get(layer_name, width)
    return jax.nn.initializers.normal(config["initializer_factor"] * inverse_variance**-0.5)


T5 = Family(
    build=build_model,
    names=get_names,
    architectures={
        "T5EncoderModel": "features",
        "T5Model": "features",
        "T5ForConditionalGeneration": "next_token",
        "T5WithLMHeadModel": "next_token",
    },
    defaults={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_heads": 8,
        "num_layers": 6,
        "num_decoder_layers": None,
        "feed_forward_proj": "relu",
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "initializer_factor": 1.0,
        "tie_word_embeddings": True,
        "is_encoder_decoder": True,
        "eos_token_id": 1,
        "decoder_start_token_id": 0,
    },
    fixed={"is_decoder": False},  # A config with another value is rejected.
    # The feed-forward outputs exceed float16's range. The residual stream is then float32 too.
    float32=("*/mlp/down/weight",),
    # Tensors that may go unused. The first pattern matches the copies of the shared embedding.
    leftovers=("*coder.embed_tokens.weight", "*.EncDecAttention.relative_attention_bias.weight"),
    head_modules=("decoder", "lm_head"),
    ties={"lm_head.weight": "shared.weight"},
    draw=get_initializer,  # For `hub.init`, which makes random params.
)
