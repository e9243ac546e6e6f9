"""MPNet (Song et al., 2020): RoBERTa with a bias for the distance between two tokens."""

import dataclasses

from jaxnn._model.layer import Layer
from jaxnn.hub._families import bert
from jaxnn.hub._family import Config, Names
from jaxnn.hub._layers import Block, Stack, TokenEmbedding, activation, feed_forward
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._norms import LayerNorm
from jaxnn.layers._stacked import Repeat


def build(config: Config, head: str) -> Layer:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    norm, rate = LayerNorm(width, eps=config["layer_norm_eps"]), config["hidden_dropout_prob"]
    block = Block(
        Attention(width, heads, dropout=config["attention_probs_dropout_prob"]),
        feed_forward(width, config["intermediate_size"], activation(config, "hidden_act")),
        norm,
        norm_first=False,
        dropout=rate,
    )
    blocks = Repeat(block, config["num_hidden_layers"])
    body = {
        "embed": TokenEmbedding(
            config["vocab_size"], config["max_position_embeddings"], 0, width, 1
        ),
        "norm": norm,
        "encoder": Stack(Dropout(rate), blocks, Sequential([]), buckets=32, heads=heads),
    }
    return bert.with_head("roberta", body, config, head)


def names(config: Config, head: str) -> Names:
    block = {
        **{f"attention/{n}": f"attention.attn.{n[0]}" for n in ("query", "key", "value", "output")},
        "attention_norm": "attention.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    return {
        **bert.names("roberta", config, head),
        **{
            f"encoder/blocks/{path}": "{base}encoder.layer.{}." + name
            for path, name in block.items()
        },
        "encoder/distances": "{base}encoder.relative_attention_bias.weight",
    }


_like_roberta = bert.family(
    "MPNet", "roberta", **bert.BASE | {"type_vocab_size": 0}, pad_token_id=1, vocab_size=30527
)
MPNET = dataclasses.replace(
    _like_roberta,
    build=build,
    names=names,
    prefix="mpnet.",
    fixed={"relative_attention_num_buckets": 32},
    max_length=lambda config: config["max_position_embeddings"] - 2,
)
