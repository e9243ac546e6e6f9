"""The heads that causal language models share."""

from jaxnn._model.layer import Layer
from jaxnn.hub._family import Config
from jaxnn.hub._heads import Classifier
from jaxnn.hub._layers import classifier, language_model
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._pooling import GlobalPool


def with_head(body: dict[str, Layer], width: int, config: Config, head: str) -> Layer:
    if head == "next_token":
        logits = Dense(width, config["vocab_size"], use_bias=False)
        return language_model(body, logits, tied=config["tie_word_embeddings"])
    if head in ("embedding", "classes"):
        body["pool"] = GlobalPool("last")  # Only the last step has seen the whole text.
    if head == "classes":
        body["head"] = classifier(width, config["num_labels"], use_bias=False)
        if (pad_id := config.get("pad_token_id")) is not None:
            return Classifier(body, pad_id=pad_id)
    elif head == "token_classes":
        rates = config.get("classifier_dropout"), config.get("hidden_dropout"), 0.1
        body["head_dropout"] = Dropout(next(rate for rate in rates if rate is not None))
        use_bias = config.get("token_classification_bias", True)
        body["head"] = classifier(width, config["num_labels"], use_bias=use_bias)
    elif head == "answers":
        body["head"] = classifier(width, 2)
    return Sequential(body)
