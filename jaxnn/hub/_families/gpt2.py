"""GPT-2 (Radford et al., 2019)."""

import functools

import jax

from jaxnn._model.layer import Layer
from jaxnn.hub._families.decoder_heads import with_head
from jaxnn.hub._family import Config, Family, Initializer, Names, Stored
from jaxnn.hub._layers import Block, activation, feed_forward, stack
from jaxnn.layers._attention import Attention
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._embedding import Embedding, PositionEmbedding
from jaxnn.layers._norms import LayerNorm

_HEADS = {"next_token": "lm_head", "classes": "score", "token_classes": "classifier"}


def build(config: Config, head: str) -> Layer:
    width, heads = config["n_embd"], config["n_head"]
    norm = LayerNorm(width, eps=config["layer_norm_epsilon"])
    mlp = feed_forward(
        width, config["n_inner"] or 4 * width, activation(config, "activation_function")
    )

    def block(number: int) -> Layer:
        scale = (width // heads) ** -0.5 if config["scale_attn_weights"] else 1.0
        scale /= number + 1 if config["scale_attn_by_inverse_layer_idx"] else 1
        attention = Attention(width, heads, causal=True, scale=scale, dropout=config["attn_pdrop"])
        return Block(attention, mlp, norm, dropout=config["resid_pdrop"])

    body = {
        "embed": Embedding(config["vocab_size"], width),
        "positions": PositionEmbedding(config["n_positions"], width),
        "dropout": Dropout(config["embd_pdrop"]),
        "blocks": stack([block(number) for number in range(config["n_layer"])]),
        "norm": norm,
    }
    return with_head(body, width, config, head)


def names(config: Config, head: str) -> Names:
    dense = functools.partial(Stored, outputs_first=False)
    return {
        "embed": "{base}wte",
        "positions": "{base}wpe",
        "blocks/attention_norm": "{base}h.{}.ln_1",
        "blocks/attention/query": dense("{base}h.{}.attn.c_attn", share=(0, 3)),
        "blocks/attention/key": dense("{base}h.{}.attn.c_attn", share=(1, 3)),
        "blocks/attention/value": dense("{base}h.{}.attn.c_attn", share=(2, 3)),
        "blocks/attention/output": dense("{base}h.{}.attn.c_proj"),
        "blocks/mlp_norm": "{base}h.{}.ln_2",
        "blocks/mlp/up": dense("{base}h.{}.mlp.c_fc"),
        "blocks/mlp/down": dense("{base}h.{}.mlp.c_proj"),
        "norm": "{base}ln_f",
        "head": _HEADS.get(head, "qa_outputs"),
    }


def draw(config: Config, path: str) -> Initializer | None:
    """What is added to the residual stream starts smaller, the more blocks add to it."""
    if not path.endswith(("output/weight", "down/weight")):
        return None
    return jax.nn.initializers.normal(config["initializer_range"] / (2 * config["n_layer"]) ** 0.5)


GPT2 = Family(
    build,
    names,
    {
        "GPT2Model": "features",
        "GPT2LMHeadModel": "next_token",
        "GPT2ForSequenceClassification": "classes",
        "GPT2ForTokenClassification": "token_classes",
        "GPT2ForQuestionAnswering": "answers",
    },
    prefix="transformer.",
    defaults={
        **{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12},
        **{"n_inner": None, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5},
        **{"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "eos_token_id": 50256},
        **{"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        **{"tie_word_embeddings": True, "initializer_range": 0.02},
    },
    fixed={"is_causal": True},
    leftovers=("*.attn.bias", "*.attn.masked_bias"),
    head_modules=(*_HEADS.values(), "qa_outputs", "multiple_choice_head"),
    ties={"lm_head.weight": "{base}wte.weight"},
    max_length=lambda config: config["n_positions"],
    draw=draw,
)
