"""BERT (Devlin et al., 2019), and RoBERTa, XLM-RoBERTa and DistilBERT, which have its blocks."""

import functools

from jaxnn._core.types import Json
from jaxnn._model.layer import Layer
from jaxnn.hub._families import drawing
from jaxnn.hub._family import Config, Family, Names
from jaxnn.hub._layers import (
    Block,
    TokenEmbedding,
    activation,
    classifier,
    feed_forward,
    language_model,
)
from jaxnn.layers._activation import Activation
from jaxnn.layers._attention import Attention
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._norms import LayerNorm
from jaxnn.layers._pooling import GlobalPool
from jaxnn.layers._stacked import Repeat

# DistilBERT's names for BERT's keys.
_DISTILLED = {
    **{"hidden_size": "dim", "intermediate_size": "hidden_dim", "hidden_act": "activation"},
    **{"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"},
    **{"hidden_dropout_prob": "dropout", "attention_probs_dropout_prob": "attention_dropout"},
}


def build(kind: str, config: Config, head: str) -> Layer:
    if kind == "distilbert":
        activation(config, "activation")  # An error then names the key as the file has it.
        rate = config["seq_classif_dropout" if head == "classes" else "dropout"]
        implied = {"layer_norm_eps": 1e-12, "type_vocab_size": 0, "classifier_dropout": rate}
        config = {**config, **{key: config[name] for key, name in _DISTILLED.items()}, **implied}
    width, rate = config["hidden_size"], config["hidden_dropout_prob"]
    norm = LayerNorm(width, eps=config["layer_norm_eps"])
    block = Block(
        Attention(
            width, config["num_attention_heads"], dropout=config["attention_probs_dropout_prob"]
        ),
        feed_forward(width, config["intermediate_size"], activation(config, "hidden_act")),
        norm,
        norm_first=False,
        dropout=rate,
        attention_dropout=0.0 if kind == "distilbert" else None,
    )
    sizes = config["vocab_size"], config["max_position_embeddings"], config["type_vocab_size"]
    body = {
        "embed": TokenEmbedding(
            *sizes, width, config["pad_token_id"] if kind == "roberta" else None
        ),
        "norm": norm,
        "dropout": Dropout(rate),
        "blocks": Repeat(block, config["num_hidden_layers"]),
    }
    return with_head(kind, body, config, head)


def with_head(kind: str, body: dict[str, Layer], config: Config, head: str) -> Layer:
    width, rate = config["hidden_size"], config["hidden_dropout_prob"]
    norm = LayerNorm(width, eps=config["layer_norm_eps"])
    if head == "masked_token":
        function = (
            activation({"act": "gelu"}, "act")
            if kind == "roberta"
            else activation(config, "hidden_act")
        )
        body |= {"transform": Dense(width, width), "activation": function, "head_norm": norm}
        logits = Dense(width, config["vocab_size"])
        return language_model(body, logits, tied=config["tie_word_embeddings"])
    own_rate = config.get("classifier_dropout")
    dropout = Dropout(rate if own_rate is None else own_rate)
    if head == "embedding":
        body["pool"] = GlobalPool("mean")
    elif head == "classes":
        body["pool"] = GlobalPool("first")
        body |= {"pool_dropout": dropout} if kind == "roberta" else {}
        body["pooler"] = classifier(width, width)
        body["activation"] = Activation("relu" if kind == "distilbert" else "tanh")
    if head in ("classes", "token_classes"):
        body |= {"head_dropout": dropout, "head": classifier(width, config["num_labels"])}
    elif head == "answers":
        body["head"] = classifier(width, 2)
    return Sequential(body)


_BLOCK = {
    **{f"attention/{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_DISTILLED_BLOCK = {
    **{f"attention/{name}": f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
    "attention/output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp/up": "ffn.lin1",
    "mlp/down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
_HEADS = {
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


def names(kind: str, config: Config, head: str) -> Names:
    stem, block = ("transformer", _DISTILLED_BLOCK) if kind == "distilbert" else ("encoder", _BLOCK)
    return {
        "embed/words": "{base}embeddings.word_embeddings",
        "embed/positions": "{base}embeddings.position_embeddings",
        "embed/types": "{base}embeddings.token_type_embeddings",
        "norm": "{base}embeddings.LayerNorm",
        **{f"blocks/{path}": "{base}" + stem + ".layer.{}." + name for path, name in block.items()},
        **_HEADS[kind],
        "head": _HEADS[kind].get(head, "qa_outputs" if head == "answers" else "classifier"),
    }


def family(name: str, kind: str, **defaults: Json) -> Family:
    modules = _HEADS[kind]
    ties = {f"{modules['masked_token']}.weight": "{base}embeddings.word_embeddings.weight"}
    ties |= {} if kind == "distilbert" else {f"{modules['masked_token']}.bias": modules["bias"]}
    return Family(
        functools.partial(build, kind),
        functools.partial(names, kind),
        {
            f"{name}Model": "features",
            f"{name}ForMaskedLM": "masked_token",
            f"{name}ForPreTraining": "masked_token",
            f"{name}ForSequenceClassification": "classes",
            f"{name}ForTokenClassification": "token_classes",
            f"{name}ForQuestionAnswering": "answers",
        },
        prefix=f"{kind}.",
        defaults={"vocab_size": 30522, "max_position_embeddings": 512, "tie_word_embeddings": True}
        | {"initializer_range": 0.02, "pad_token_id": 0}
        | defaults,
        fixed={"is_decoder": False, "is_causal": False, "position_embedding_type": "absolute"},
        head_modules=(
            *("{base}pooler", "cls.predictions", "cls.seq_relationship", "lm_head", "qa_outputs"),
            *("classifier", "pre_classifier"),
            *("vocab_transform", "vocab_layer_norm", "vocab_projector"),
        ),
        ties=ties,
        draw=drawing.words,
        max_length=lambda config: (
            config["max_position_embeddings"]
            - (config["pad_token_id"] + 1 if kind == "roberta" else 0)
        ),
    )


BASE = {
    **{"hidden_size": 768, "intermediate_size": 3072, "hidden_act": "gelu"},
    **{"num_hidden_layers": 12, "num_attention_heads": 12},
    **{"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1},
    **{"type_vocab_size": 2, "layer_norm_eps": 1e-12},
}
BERT = family("Bert", "bert", **BASE)
ROBERTA = family("Roberta", "roberta", **BASE, pad_token_id=1, vocab_size=50265)
XLM_ROBERTA = family("XLMRoberta", "roberta", **BASE, pad_token_id=1)
DISTILBERT = family(
    "DistilBert",
    "distilbert",
    **{name: BASE[key] for key, name in _DISTILLED.items()} | {"n_layers": 6},
    seq_classif_dropout=0.2,
)
