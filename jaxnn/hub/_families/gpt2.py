"""GPT-2 (Radford et al., 2019), a causal language model with learned position embeddings.

The `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the family's prefix. The argument `head`
names the task of the last layers, such as "next_token" or "classes".
"""

import functools

import jax

from jaxnn import Attention, Dropout, Embedding, Layer, LayerNorm, PositionEmbedding
from jaxnn.hub._families.decoder_heads import add_decoder_head
from jaxnn.hub.family import Config, Family, Head, Initializer, Names, Stored
from jaxnn.hub.layers import Block, get_activation, make_feed_forward, stack_blocks

# The checkpoint's name of the last layer for each head. The head "answers" uses "qa_outputs".
_HEAD_MODULES = {"next_token": "lm_head", "classes": "score", "token_classes": "classifier"}


def build_model(config: Config, head: Head) -> Layer:
    width, num_heads = config["n_embd"], config["n_head"]
    norm = LayerNorm(width, eps=config["layer_norm_epsilon"])
    activation = get_activation(config, "activation_function")
    mlp = make_feed_forward(width, config["n_inner"] or 4 * width, activation)

    def make_block(index: int) -> Layer:
        scale = (width // num_heads) ** -0.5 if config["scale_attn_weights"] else 1.0
        if config["scale_attn_by_inverse_layer_idx"]:
            scale /= index + 1
        attention = Attention(
            width, num_heads, causal=True, scale=scale, dropout=config["attn_pdrop"]
        )
        return Block(attention, mlp, norm, dropout=config["resid_pdrop"])

    body = {
        "embed": Embedding(config["vocab_size"], width),
        "positions": PositionEmbedding(config["n_positions"], width),
        "dropout": Dropout(config["embd_pdrop"]),
        "blocks": stack_blocks([make_block(index) for index in range(config["n_layer"])]),
        "norm": norm,
    }
    return add_decoder_head(body, width, config, head)


def get_names(config: Config, head: Head) -> Names:
    # GPT-2's dense layers are `Conv1D` modules, which store their weights as `(in, out)`.
    conv1d = functools.partial(Stored, outputs_first=False)
    return {
        "embed": "{base}wte",
        "positions": "{base}wpe",
        "blocks/attention_norm": "{base}h.{}.ln_1",
        # One module fuses three projections, and `share=(i, 3)` selects the i-th.
        "blocks/attention/query": conv1d("{base}h.{}.attn.c_attn", share=(0, 3)),
        "blocks/attention/key": conv1d("{base}h.{}.attn.c_attn", share=(1, 3)),
        "blocks/attention/value": conv1d("{base}h.{}.attn.c_attn", share=(2, 3)),
        "blocks/attention/output": conv1d("{base}h.{}.attn.c_proj"),
        "blocks/mlp_norm": "{base}h.{}.ln_2",
        "blocks/mlp/up": conv1d("{base}h.{}.mlp.c_fc"),
        "blocks/mlp/down": conv1d("{base}h.{}.mlp.c_proj"),
        "norm": "{base}ln_f",
        "head": _HEAD_MODULES.get(head, "qa_outputs"),
    }


def get_initializer(config: Config, path: str) -> Initializer | None:
    """Returns a smaller initializer for weights that write to the residual stream, or else None.

    Each block adds to the residual stream twice, so those weights shrink by `sqrt(2 * n_layer)`.
    """
    if not path.endswith(("output/weight", "down/weight")):
        return None
    return jax.nn.initializers.normal(config["initializer_range"] / (2 * config["n_layer"]) ** 0.5)


GPT2 = Family(
    build=build_model,
    names=get_names,
    architectures={
        "GPT2Model": "features",
        "GPT2LMHeadModel": "next_token",
        "GPT2ForSequenceClassification": "classes",
        "GPT2ForTokenClassification": "token_classes",
        "GPT2ForQuestionAnswering": "answers",
    },
    prefix="transformer.",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "eos_token_id": 50256,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
    },
    fixed={"is_causal": True},  # A config with any other value is rejected.
    leftovers=("*.attn.bias", "*.attn.masked_bias"),  # Ignored: older checkpoints' causal masks.
    head_modules=(*_HEAD_MODULES.values(), "qa_outputs", "multiple_choice_head"),
    ties={"lm_head.weight": "{base}wte.weight"},
    max_length=lambda config: config["n_positions"],
    draw=get_initializer,  # How `hub.init` samples new weights.
)
