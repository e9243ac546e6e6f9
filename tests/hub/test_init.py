"""Tests `hub.init`, `hub.add_tokens`, custom tensor layouts, and the size limits on a config."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxnn
from jaxnn import hub
from tests.hub.checkpoints import CONFIG, TENSORS, reference_logits, write_checkpoint
from tests.support import KEY, assert_identical, close


@pytest.mark.slow
def test_init_needs_no_weights_and_allocates_nothing_under_eval_shape(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").unlink()
    initialized = hub.init(tmp_path, key=KEY)
    assert initialized.encode(["a b"]).values.tolist() == [[0, 4, 5]]
    hub.save(tmp_path, initialized)
    assert_identical(hub.load(tmp_path).params, initialized.params)
    large = CONFIG | {"hidden_size": 2**13, "num_hidden_layers": 80, "num_attention_heads": 64}
    abstract = jax.eval_shape(lambda key: hub.init(large, key=key), KEY)
    assert abstract.params["blocks"]["attention"]["query"]["weight"].shape == (80, 2**13, 2**13)


@pytest.mark.parametrize("is_tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_added_tokens_are_saved_and_keep_the_old_logits(is_tied, tmp_path):
    tensors = {n: a for n, a in TENSORS.items() if not is_tied or n != "lm_head.weight"}
    old = hub.load(write_checkpoint(tmp_path / "old", tensors, tie_word_embeddings=is_tied))
    hub.save(tmp_path / "new", hub.add_tokens(old, ["a", "<tool>", "e"], key=KEY))
    new = hub.load(tmp_path / "new")
    assert new.encode(["e <tool>"]).values.tolist() == [[0, 9, 8]]
    assert new.config["vocab_size"] == 10 and old.tokenizer.get_vocab_size() == 8
    actual = new.model.apply(new.params, [[0, 4, 5]])[0]
    expected = (
        old.model.apply(old.params, [[0, 4, 5]])[0] if is_tied else reference_logits([0, 4, 5])
    )
    close(actual[:, :8], expected, atol=2e-5)


def test_stored_read_and_write_convert_a_custom_layout(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Toy"]}))
    save_file({"flat": np.arange(6, dtype="f4")}, tmp_path / "model.safetensors")

    def load(write_tensor):
        stored = hub.Stored("flat", read=lambda tensor: tensor.reshape(2, 3), write=write_tensor)
        model = jaxnn.Sequential({"only": jaxnn.Dense(2, 3, use_bias=False)})
        family = hub.Family(
            lambda *_: model, lambda *_: {"only/weight": stored}, {"Toy": "features"}
        )
        return hub.load(tmp_path, family=family)

    assert load(None).params["only"]["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    hub.save(tmp_path / "again", load(np.ravel))
    assert load_file(tmp_path / "again/model.safetensors")["flat"].tolist() == [0, 1, 2, 3, 4, 5]
    for wrong_write, message in [(None, "no write="), (lambda a: a.T.ravel(), "does not undo")]:
        with pytest.raises(ValueError, match=message):
            hub.save(tmp_path / "again", load(wrong_write))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 10**9}, "limit of 1,024"),
        ({"num_hidden_layers": 1000}, "only 21 tensors"),
        ({"num_labels": 2 * 10**7}, "limit of 1,048,576"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"hidden_size": 2**17, "intermediate_size": 2**21}, "has shape"),
    ],
)
def test_sizes_that_exceed_a_limit_or_the_tensors_raise(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hub.load(write_checkpoint(tmp_path, **config))


def test_a_huge_header_is_not_read(tmp_path):
    with (write_checkpoint(tmp_path) / "model.safetensors").open("wb") as file:
        file.write((75 * 10**6).to_bytes(8, "little"))
        file.truncate(76 * 10**6)
    with pytest.raises(ValueError, match="limit"):
        hub.load(tmp_path)


def test_a_new_answer_head_needs_a_key_and_gives_padding_minus_infinity(tmp_path):
    with pytest.raises(ValueError, match="pass key="):
        hub.load(write_checkpoint(tmp_path), head="answers")
    loaded = hub.load(tmp_path, head="answers", key=KEY)
    x = loaded.encode(["a b c d", "c"])
    actual = jaxnn.predict(loaded.model, loaded.params, x)
    assert np.isfinite(actual[1, :2]).all() and (actual[1, 2:] == -np.inf).all()


def test_generating_past_the_length_limit_and_saving_a_stop_sequence_raise(tmp_path):
    loaded = hub.load(write_checkpoint(tmp_path))
    with pytest.raises(ValueError, match="limit of 9"):
        jaxnn.generate(loaded.model, loaded.params, [[0, 4, 5]], steps=8)
    with pytest.raises(ValueError, match="sequence cannot be saved"):
        hub.save(tmp_path, dataclasses.replace(loaded, stop=[[1, 2]]))
