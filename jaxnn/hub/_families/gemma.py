"""Gemma 3's text model (Gemma Team, 2025), in which most blocks use sliding-window attention.

The `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the family's prefix. The argument `head`
is the task that the last layers are for.
"""

from jaxnn import Attention, Embedding, Layer, RMSNorm
from jaxnn.hub._families import initializers, llama, rotary
from jaxnn.hub._families.decoder_heads import add_decoder_head
from jaxnn.hub.family import Config, Family, Head, Names
from jaxnn.hub.layers import Block, Gated, Times, get_activation, stack_blocks


def _make_attention(config: Config, block_index: int) -> Layer:
    head_dim = config["head_dim"]
    # By default, the last of every `sliding_window_pattern` blocks has full attention.
    is_sliding = rotary.uses_sliding_window(
        config, block_index, default=(block_index + 1) % config["sliding_window_pattern"] != 0
    )
    if is_sliding:
        rope_config = rotary.get_config_for_layer_type(
            config, "sliding_attention", config["rope_local_base_freq"], scaling=None
        )
    else:
        rope_config = rotary.get_config_for_layer_type(
            config, "full_attention", config["rope_theta"], config.get("rope_scaling")
        )
    frequencies, score_factor = rotary.compute_frequencies(rope_config, head_dim)
    return Attention(
        config["hidden_size"],
        config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_features=head_dim,
        scale=score_factor * config["query_pre_attn_scalar"] ** -0.5,
        causal=True,
        window=config["sliding_window"] if is_sliding else None,
        rotary=frequencies,
        dropout=config["attention_dropout"] or 0.0,
        use_bias=config["attention_bias"],
        qk_norm=RMSNorm(head_dim, eps=config["rms_norm_eps"], adds_one=True),
        max_length=config["max_position_embeddings"],
    )


def build_model(config: Config, head: Head) -> Layer:
    width = config["hidden_size"]
    # With `adds_one`, the norm multiplies by 1 plus its learned scale.
    norm = RMSNorm(width, eps=config["rms_norm_eps"], adds_one=True)
    activation = get_activation(config, "hidden_activation")
    mlp = Gated(width, config["intermediate_size"], activation, use_bias=False)
    # Gemma also normalizes the outputs of the attention and of the MLP, which `scale=` does here.
    blocks = [
        Block(_make_attention(config, i), mlp, norm, scale=norm)
        for i in range(config["num_hidden_layers"])
    ]
    body = {
        "embed": Embedding(
            config["vocab_size"], width, frozen_id=initializers.get_padding_id(config)
        ),
        "embed_scale": Times(width**0.5),
        "blocks": stack_blocks(blocks),
        "norm": norm,
    }
    return add_decoder_head(body, width, config, head)


def get_names(config: Config, head: Head) -> Names:
    return {
        **llama.get_names(config, head),
        "blocks/attention_scale": "{base}layers.{}.post_attention_layernorm",
        "blocks/mlp_norm": "{base}layers.{}.pre_feedforward_layernorm",
        "blocks/mlp_scale": "{base}layers.{}.post_feedforward_layernorm",
    }


GEMMA3 = Family(
    build=build_model,
    names=get_names,
    architectures={
        "Gemma3TextModel": "features",
        "Gemma3ForCausalLM": "next_token",
        "Gemma3TextForSequenceClassification": "classes",
    },
    prefix="model.",
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "head_dim": 256,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "initializer_range": 0.02,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
    fixed={  # The only supported values of these config keys.
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    head_modules=("lm_head", "score"),  # These may go unused if another head is requested.
    ties={"lm_head.weight": "{base}embed_tokens.weight"},
    max_length=lambda config: config["max_position_embeddings"],
    draw=initializers.get_embedding_initializer,  # For random initialization by `hub.init`.
)
