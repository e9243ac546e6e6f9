"""Tests long runs on a Grain loader under the signals of a cluster."""

import pytest

from tests import cluster


@pytest.mark.slow
@pytest.mark.parametrize(("store", "processes"), [("file", 1), ("folder", 2)])
def test_a_run_that_signals_end_gives_the_bits_of_an_unbroken_one(tmp_path, store, processes):
    cluster.check_broken_run(tmp_path, "grain", store, processes)
