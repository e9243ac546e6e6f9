"""Tests names for classes, lengths of texts, and the config values that change only training."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import hub, parts
from tests.hub.checkpoints import CONFIG, write_checkpoint
from tests.support import KEY, assert_identical, close

IDS = np.array([[3, 1, 4], [1, 5, 2]])
MIXTRAL = CONFIG | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
MIXTRAL |= {"num_key_value_heads": 1, "num_local_experts": 2}
WHISPER = {"model_type": "whisper", "vocab_size": 8, "num_mel_bins": 2, "d_model": 4}
WHISPER |= {"max_source_positions": 3, "pad_token_id": 0, "decoder_start_token_id": 0}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 4}
SPEECH = {"source": np.random.default_rng(0).normal(size=(2, 6, 2)).astype("f4"), "ids": IDS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


def train(model, params, x):
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    return jaxnn.fit(model, params, x, IDS, key=KEY, optimizer=optimizer, epochs=1).params


def test_names_give_the_labels_in_their_order_and_the_params_of_their_count(folder, tmp_path):
    named = hub.load(folder, classes=np.array(["pos", "neg", "meh"]), key=KEY)
    assert_identical(named.params, hub.load(folder, classes=3, key=KEY).params)
    hub.save(tmp_path, named)
    saved = hub.load(tmp_path)
    assert named.labels == saved.labels == ("pos", "neg", "meh")
    assert saved.config["label2id"] == {"pos": 0, "neg": 1, "meh": 2}
    assert jax.eval_shape(lambda: hub.init(CONFIG, key=KEY, classes=["b", "a"])).labels == (
        "b",
        "a",
    )


@pytest.mark.parametrize("classes", ["ab", {"a", "b"}, [0, 1], [], ["a", "b", "a"], 2.0, True, 0])
def test_classes_must_be_a_count_or_distinct_names_in_order(classes, folder):
    with pytest.raises((TypeError, ValueError), match="classes must"):
        hub.load(folder, classes=classes, key=KEY)


def test_max_length_cuts_texts_within_the_limit_of_the_model(folder):
    llama, long_text = hub.load(folder), "a " * 20
    x = llama.encode(["a b c d", "d"], max_length=3)
    assert x.values.tolist() == [[0, 4, 5], [0, 7, 0]] and x.lengths.tolist() == [3, 2]
    assert llama.encode([long_text], max_length=12, truncate=True).shape == (1, 9)
    with pytest.raises(ValueError, match="has 12 tokens, but the model takes at most 9"):
        llama.encode([long_text], max_length=12)
    with pytest.raises(ValueError, match="no room beside the 1 special"):
        llama.encode([long_text], max_length=1)


def test_config_overrides_known_keys_only(folder):
    overrides = {"attention_dropout": 0.5, "problem_type": "regression"}
    loaded = hub.load(folder, classes=1, key=KEY, config=overrides)
    assert overrides.items() <= loaded.config.items() and loaded.model.problem == "regression"
    with pytest.raises(ValueError, match="Did you mean 'attention_dropout'"):
        hub.load(folder, config={"atention_dropout": 0.5})


@pytest.mark.slow
def test_an_adapter_is_saved_only_if_the_overrides_leave_the_outputs_alone(folder, tmp_path):
    def save_adapter(**config):
        loaded = hub.load(folder, config=config)
        model, params = parts.add_lora(loaded.model, loaded.params, "query", key=KEY, rank=1)
        hub.save_adapter(tmp_path, dataclasses.replace(loaded, model=model, params=params))

    save_adapter(attention_dropout=0.5)
    with pytest.raises(ValueError, match="not what the config describes"):
        save_adapter(hidden_act="relu")


@pytest.mark.slow
def test_whispers_sinusoids_stay_under_weight_decay():
    whisper = hub.init(WHISPER, key=KEY)
    old, new = whisper.params["body"], train(whisper.model, whisper.params, SPEECH)["body"]
    for stack, stays in [("encoder", True), ("decoder", False)]:
        tables = [body[stack]["before"]["positions"]["weight"] for body in (old, new)]
        assert np.array_equal(*tables) == stays


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "key", "value", "off"),
    [
        (MIXTRAL, "router_jitter_noise", 0.1, 0),
        (WHISPER, "encoder_layerdrop", 0.1, 0),
        (WHISPER, "decoder_layerdrop", 0.1, 0),
        (WHISPER, "apply_spec_augment", True, False),
    ],
)
def test_a_setting_is_refused_in_training_alone(config, key, value, off, tmp_path):
    x, given = (SPEECH, {"source": SPEECH["source"]}) if config is WHISPER else (IDS, None)
    hub.save(tmp_path, hub.init(config | {key: value}, key=KEY))
    refusing, overridden = hub.load(tmp_path), hub.load(tmp_path, config={key: off})
    params = refusing.params
    jaxnn.save(tmp_path / "file", refusing.model, params)
    assert jaxnn.load(tmp_path / "file").model == refusing.model
    for run in (
        lambda model: jaxnn.evaluate(model, params, x, IDS)["loss"],
        lambda model: jaxnn.generate(model, params, IDS, steps=2, given=given).values,
    ):
        close(run(refusing.model), run(overridden.model))
    message = rf"{key}={value}.* hub.load\(..., config={{'{key}': {off}}}\)"
    adapted = parts.add_lora(refusing.model, params, "query", key=KEY, rank=1)
    for model_and_params in [(refusing.model, params), adapted]:
        with pytest.raises(ValueError, match=message):
            train(*model_and_params, x)
    train(overridden.model, params, x)


@pytest.mark.slow
def test_timms_dropout_is_refused_in_training_alone():
    config = {"architecture": "resnet18", "model_args": {"in_chans": 1, "drop_rate": 0.1}}
    resnet, x = jax.eval_shape(lambda: hub.init(config, key=KEY)), np.ones((2, 8, 8, 1), "f4")
    model, variables = resnet.model, (resnet.params, resnet.state)
    assert jax.eval_shape(lambda p, s: model.apply(p, x, state=s), *variables).shape == (2, 1000)
    with pytest.raises(ValueError, match=r"{'model_args': {'in_chans': 1, 'drop_rate': 0}}"):
        jax.eval_shape(lambda p, s: jaxnn.apply_training(model, p, x, state=s, key=KEY), *variables)
