"""MPNet (Song et al., 2020), which is RoBERTa with a relative position bias in its attention.

The `Family` builds the model from a config, and maps paths in the model to the checkpoint's module
names. In a name, `{}` is the block index and `{base}` is the prefix "mpnet.". The argument `head`
is the task that the last layers are for.
"""

import dataclasses

from jaxnn import Dropout, Layer, Repeat, Sequential
from jaxnn.hub._families import bert
from jaxnn.hub.family import Config, Head, Names
from jaxnn.hub.layers import Stack, TokenEmbedding


def build_model(config: Config, head: Head) -> Layer:
    block = bert.make_block(config)
    body = {
        "embed": TokenEmbedding(
            vocabulary=config["vocab_size"],
            positions=config["max_position_embeddings"],
            types=0,  # MPNet has no token types.
            width=config["hidden_size"],
            padding_id=1,  # As in RoBERTa, positions then start at `padding_id + 1`.
            frozen_id=1,
        ),
        "norm": block.norm,
        "encoder": Stack(
            before=Dropout(block.dropout),
            blocks=Repeat(block, config["num_hidden_layers"]),
            after=Sequential([]),
            buckets=32,  # Relative positions fall into this many ranges, each with a learned bias.
            heads=config["num_attention_heads"],
        ),
    }
    return bert.add_head("roberta", body, config, head)


def get_names(config: Config, head: Head) -> Names:
    block_prefix = "{base}encoder.layer.{}."
    block_names = {
        "attention/query": "attention.attn.q",
        "attention/key": "attention.attn.k",
        "attention/value": "attention.attn.v",
        "attention/output": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    return {
        **bert.get_names("roberta", config, head),
        **{f"encoder/blocks/{path}": block_prefix + name for path, name in block_names.items()},
        "encoder/distances": "{base}encoder.relative_attention_bias.weight",
    }


_DEFAULTS = bert.BERT_DEFAULTS | {"type_vocab_size": 0, "pad_token_id": 1, "vocab_size": 30527}
MPNET = dataclasses.replace(
    bert.make_family(class_prefix="MPNet", variant="roberta", **_DEFAULTS),
    build=build_model,
    names=get_names,
    prefix="mpnet.",
    fixed={"relative_attention_num_buckets": 32},  # A config with another value is rejected.
    max_length=lambda config: config["max_position_embeddings"] - 2,  # Positions start at 2.
)
