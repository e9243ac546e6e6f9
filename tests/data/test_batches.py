"""`batches`, and the tables and texts that the data helpers take."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxnn
from tests.support import KEY, close

X, Y = np.arange(14, dtype=np.float32).reshape(7, 2), np.arange(7)


class OnDisk:
    """An array that, like h5py's, can only be read by slices."""

    shape, dtype = X.shape, X.dtype

    def __getitem__(self, rows):
        return X[rows.start : rows.stop]


def memmap(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r")


def test_without_a_key_the_rows_keep_their_order_and_y_may_be_none():
    epoch = [(x.tolist(), y) for x, y in jaxnn.batches([0, 1, 2, 3, 4], batch_size=2)]
    assert epoch == [([0, 1], None), ([2, 3], None), ([4], None)]


def test_each_row_comes_once_with_its_target():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        rows, width = rng.integers(1, 300), rng.choice([0, 1, 700])  # 700 takes several blocks.
        size, drop_last = rng.integers(1, rows + 1), bool(seed % 2)
        x, y = rng.random((rows, width)), np.arange(rows)
        epoch = list(jaxnn.batches(x, y, batch_size=size, key=KEY, drop_last=drop_last))
        last = [rows % size] if rows % size and not drop_last else []
        assert [len(labels) for _, labels in epoch] == [size] * (rows // size) + last
        inputs, labels = map(np.concatenate, zip(*epoch, strict=True))
        assert len(set(labels)) == len(labels)
        np.testing.assert_array_equal(inputs, x[labels])


def test_the_key_decides_the_order():
    def order(seed):
        return next(jaxnn.batches(Y, batch_size=9, key=jax.random.key(seed)))[0].tolist()

    assert order(0) == order(0) != order(1) != Y.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda _: jax.numpy.asarray(X),
        lambda _: np.asfortranarray(X),
        lambda _: X.astype(">f4"),
        lambda _: X.tolist(),
        lambda _: OnDisk(),
        memmap,
    ],
    ids=["device", "columns", "big-endian", "list", "on disk", "memmap"],
)
def test_every_kind_of_array_goes_into_a_jitted_step(make, tmp_path):
    x, seen = make(tmp_path), []
    for inputs, labels in jaxnn.batches(x, Y, batch_size=3, key=KEY, drop_last=True):
        assert isinstance(inputs, jax.Array) == isinstance(x, jax.Array)
        close(jax.jit(jax.numpy.negative)(inputs), -X[labels])
        seen += labels.tolist()
    assert len(set(seen)) == 6


def test_pytrees_and_padded_sequences_keep_their_structure():
    x = {"ids": jaxnn.Padded(X, Y % 3), "pair": (Y + 2**40, None)}
    inputs, (labels,) = next(jaxnn.batches(x, (Y,), batch_size=3, key=KEY))
    close(inputs["ids"].values, X[labels])
    assert inputs["ids"].lengths.tolist() == (labels % 3).tolist()
    assert (inputs["pair"][0].tolist(), inputs["pair"][1]) == ((labels + 2**40).tolist(), None)


@pytest.mark.skipif(jax.device_count() < 2, reason="it needs several devices")
def test_rows_may_be_sharded_over_an_explicit_axis():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(X[:6], NamedSharding(mesh, PartitionSpec("rows")))
    inputs, labels = next(jaxnn.batches(x, Y[:6], batch_size=3, key=KEY))
    close(inputs, X[labels])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"batch_size": 0}, "batch_size must be at least 1"),
        (X, {"batch_size": 2, "key": 0}, "key must be"),
        (X, {"batch_size": 2, "drop_last": "yes"}, "drop_last must be"),
        (X, {"batch_size": 8, "drop_last": True}, "would leave no batch"),
        (X[:6], {"batch_size": 2}, "one entry for each row"),
    ],
)
def test_arguments_are_checked_at_the_call(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxnn.batches(x, Y, **options)


@pytest.mark.slow
@pytest.mark.parametrize("y", [np.zeros((7, 1)), None])
def test_fit_batches_takes_the_batches(y):
    def epoch(number):
        return jaxnn.batches(X, y, batch_size=3, key=jax.random.fold_in(KEY, number))

    run = jaxnn.fit_batches(
        jaxnn.dense,
        {"weight": np.ones((2, 1))},
        epoch,
        key=KEY,
        epochs=2,
        optimizer=optax.sgd(0.0),
        loss=lambda outputs, y: outputs[:, 0],
    )
    close(run.history["loss"], [13.0, 13.0])


def test_a_table_of_floats_and_booleans_is_an_array_of_floats():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"size": [0.5, 2.0], "is_new": [True, False]}, index=[9, 4])
    for x in table, table.to_numpy(), table.convert_dtypes():
        inputs, _ = next(jaxnn.batches(x, batch_size=2))
        assert (inputs.dtype, inputs.tolist()) == (np.float64, [[0.5, 1.0], [2.0, 0.0]])
    close(jaxnn.predict(jaxnn.dense, {"weight": np.ones((2, 1))}, table), [[1.5], [2.0]])
    with pytest.raises(TypeError, match="it has <NA>"):
        jaxnn.batches(table.convert_dtypes().shift(), batch_size=2)


def test_texts_are_split_into_lists_like_their_row_numbers():
    pd = pytest.importorskip("pandas")
    texts = ["a" * (row + 1) for row in Y]
    expected = [[texts[row] for row in rows] for rows, _ in jaxnn.split(KEY, Y, Y % 2)]
    for x in texts, tuple(texts), pd.Series(texts, index=Y[::-1]):
        assert [subset for subset, _ in jaxnn.split(KEY, x, Y % 2)] == expected
    assert [subset.tolist() for subset, _ in jaxnn.split(KEY, np.array(texts), Y % 2)] == expected
