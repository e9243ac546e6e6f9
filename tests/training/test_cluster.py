"""Tests long runs under the signals of a cluster. `tests/peers` has the same test with Grain."""

import signal

import pytest

from tests import cluster

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("data", "store", "processes"),
    [
        ("arrays", "file", 1),
        ("arrays", "folder", 1),
        ("arrays", "file", 2),
        ("arrays", "folder", 2),
        ("sweep", "folder", 1),
    ],
)
def test_a_run_that_signals_end_gives_the_bits_of_an_unbroken_one(tmp_path, data, store, processes):
    cluster.check_broken_run(tmp_path, data, store, processes)


def test_a_sigterm_that_jax_caught_between_two_calls_ends_the_second(tmp_path):
    (tmp_path / "first").mkdir()
    job = {"data": "list", "store": "file", "folder": str(tmp_path)}
    with cluster.start_job(2, **job, is_signalled_between_calls=True) as workers:
        _, errors = cluster.finish(workers)
    assert workers[0].returncode == -signal.SIGTERM, errors
    assert (tmp_path / "run").exists()
