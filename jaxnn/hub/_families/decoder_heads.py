"""Adds the task-specific last layers (the head) to a causal language model, such as Llama."""

from jaxnn import Dense, Dropout, GlobalPool, Layer, Sequential
from jaxnn.hub.family import Config, Head
from jaxnn.hub.layers import Classifier, make_head_dense, make_language_model


def add_decoder_head(body: dict[str, Layer], width: int, config: Config, head: Head) -> Layer:
    """Returns the model made of the layers in `body`, followed by the layers for `head`.

    Args:
        body: The layers, by name, from token ids to features of shape `(batch, time, width)`.
        width: The number of features.
        config: The checkpoint's config.
        head: The task: `"next_token"`, `"embedding"`, `"classes"` (per text), `"token_classes"`
            (per token) or `"answers"` (a span of the text). `"features"` adds no layers.
    """
    if head == "next_token":
        logits = Dense(width, config["vocab_size"], use_bias=False)
        return make_language_model(body, logits, tied=config["tie_word_embeddings"])

    layers = dict(body)
    if head in ("embedding", "classes"):
        layers["pool"] = GlobalPool("last")  # Only the last token has attended to the entire text.
    if head == "classes":
        layers["head"] = make_head_dense(width, config["num_labels"], use_bias=False)
        if (pad_id := config.get("pad_token_id")) is not None:
            return Classifier(layers, pad_id=pad_id)  # Pools the last token that is not `pad_id`.
    elif head == "token_classes":
        # The first rate that is set applies.
        rates = config.get("classifier_dropout"), config.get("hidden_dropout"), 0.1
        layers["head_dropout"] = Dropout(next(rate for rate in rates if rate is not None))
        use_bias = config.get("token_classification_bias", True)
        layers["head"] = make_head_dense(width, config["num_labels"], use_bias=use_bias)
    elif head == "answers":
        layers["head"] = make_head_dense(width, 2)  # The logits of the answer's start and end.
    return Sequential(layers)
