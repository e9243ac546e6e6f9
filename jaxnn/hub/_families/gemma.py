"""Gemma 3's text model (Gemma Team, 2025). Most of its blocks have a window."""

from jaxnn._model.layer import Layer
from jaxnn.hub._families import drawing, llama, rotary
from jaxnn.hub._families.decoder_heads import with_head
from jaxnn.hub._family import Config, Family, Names
from jaxnn.hub._layers import Block, Gated, Times, activation, stack
from jaxnn.layers._attention import Attention
from jaxnn.layers._embedding import Embedding
from jaxnn.layers._norms import RMSNorm


def _attention(config: Config, block: int) -> Layer:
    features = config["head_dim"]
    slides = rotary.is_sliding(config, block, bool((block + 1) % config["sliding_window_pattern"]))
    if slides:
        own = rotary.of_layer_type(
            config, "sliding_attention", config["rope_local_base_freq"], None
        )
    else:
        own = rotary.of_layer_type(
            config, "full_attention", config["rope_theta"], config.get("rope_scaling")
        )
    frequencies, score_factor = rotary.frequencies(own, features)
    return Attention(
        config["hidden_size"],
        config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_features=features,
        scale=score_factor * config["query_pre_attn_scalar"] ** -0.5,
        causal=True,
        window=config["sliding_window"] if slides else None,
        rotary=frequencies,
        dropout=config["attention_dropout"] or 0.0,
        use_bias=config["attention_bias"],
        qk_norm=RMSNorm(features, eps=config["rms_norm_eps"], adds_one=True),
        max_length=config["max_position_embeddings"],
    )


def build(config: Config, head: str) -> Layer:
    width = config["hidden_size"]
    norm = RMSNorm(width, eps=config["rms_norm_eps"], adds_one=True)
    mlp = Gated(width, config["intermediate_size"], activation(config, "hidden_activation"), False)
    # Each half of a block has a norm of its inputs, and another of its outputs.
    blocks = [
        Block(_attention(config, i), mlp, norm, scale=norm)
        for i in range(config["num_hidden_layers"])
    ]
    body = {
        "embed": Embedding(config["vocab_size"], width),
        "embed_scale": Times(width**0.5),
        "blocks": stack(blocks),
        "norm": norm,
    }
    return with_head(body, width, config, head)


def names(config: Config, head: str) -> Names:
    norms = {
        "attention_scale": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_scale": "post_feedforward_layernorm",
    }
    own = {f"blocks/{path}": "{base}layers.{}." + name for path, name in norms.items()}
    return {**llama.names(config, head), **own}


GEMMA3 = Family(
    build,
    names,
    {
        "Gemma3TextModel": "features",
        "Gemma3ForCausalLM": "next_token",
        "Gemma3TextForSequenceClassification": "classes",
    },
    prefix="model.",
    defaults={
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256},
        **{"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4},
        **{"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072},
        **{"rms_norm_eps": 1e-6, "attention_bias": False, "attention_dropout": 0.0},
        **{"query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "initializer_range": 0.02},
        **{"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1},
    },
    fixed={
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    head_modules=("lm_head", "score"),
    ties={"lm_head.weight": "{base}embed_tokens.weight"},
    max_length=lambda config: config["max_position_embeddings"],
    draw=drawing.words,
)
