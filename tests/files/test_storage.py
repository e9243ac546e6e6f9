"""Tests of checksums, arbitrary pytrees, and how `save` treats the file system."""

import dataclasses
import os
import stat

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn import Layer, Sequential
from tests.support import KEY, assert_identical, problem

MODEL, PARAMS, _, _ = problem()


def test_any_flipped_bit_is_detected(tmp_path, rng):
    path = tmp_path / "model"
    jaxnn.save(path, MODEL, PARAMS, metadata={"accuracy": 0.75})
    content, num_rejected = path.read_bytes(), 0
    for offset in rng.permutation(len(content))[:300]:
        path.write_bytes(
            content[:offset]
            + bytes([content[offset] ^ 1 << rng.integers(8)])
            + content[offset + 1 :]
        )
        try:
            jaxnn.load(path)
        except ValueError:
            num_rejected += 1
    assert num_rejected == 300


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    weight: object
    parts: object
    activation: object
    rate: float = 0.5


def test_any_pytree_comes_back_in_the_structure_of_like(tmp_path):
    unusual = {
        1: jnp.ones(2, jnp.float8_e4m3fn),
        2: jnp.array(3, jnp.int4),
        3: KEY,
        4: np.complex64([1j]),
        5: None,
    }
    tree, path = Module(np.arange(3, dtype=">f4"), unusual, jnp.tanh), tmp_path / "tree"
    jaxnn.save(path, None, tree)
    like = dataclasses.replace(tree, weight=jax.ShapeDtypeStruct((3,), "f4"), rate=0.0)
    actual = jaxnn.load(path, like=like).params
    assert (actual.activation, actual.rate, actual.weight.tolist()) == (jnp.tanh, 0.5, [0, 1, 2])
    assert_identical(actual.parts, unusual)
    assert jaxnn.load(path).model is None and jaxnn.load(path).params["weight"].shape == (3,)
    for change, message in [
        ({"weight": np.zeros(4, "f4")}, r"params/weight has shape \(3,\)"),
        ({"parts": unusual | {6: 1.0}}, "params/parts/6, which the file lacks"),
        ({"parts": None}, "params/parts/1, which like lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxnn.load(path, like=dataclasses.replace(like, **change))


def test_metadata_that_could_not_be_read_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="room for 100"):
        jaxnn.save(tmp_path / "model", MODEL, PARAMS, metadata='"' * 25_000_000)
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="It needs modes and pipes.")
def test_save_keeps_permissions_and_does_not_replace_a_pipe(tmp_path):
    path = tmp_path / ("n" * 250)
    path.touch(0o600)
    jaxnn.save(path, MODEL, PARAMS)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and jaxnn.load(path).model == MODEL
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe or a device"):
        jaxnn.save(tmp_path / "pipe", MODEL, PARAMS)
    assert (tmp_path / "pipe").is_fifo()


def test_the_file_and_its_folder_are_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append(stat.S_ISDIR(os.fstat(file).st_mode))
    )
    jaxnn.save(tmp_path / "model", MODEL, PARAMS)
    assert synced == [False, True]


def test_two_layer_classes_with_the_same_name_raise(tmp_path):
    twins = [type("Twin", (Layer,), {})() for _ in range(2)]
    with pytest.raises(ValueError, match="named Twin"):
        jaxnn.save(tmp_path / "model", Sequential(twins), [{}, {}])
