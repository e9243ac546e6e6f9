"""Fixtures that all tests share."""

import jax
import numpy as np
import pytest

from jaxnn._core import caching


def _with_cleared_caches(method):
    def wrapper(*arguments, **options):
        caching.clear()
        return method(*arguments, **options)

    return wrapper


# Execution plans are cached by shape. Tests patch the tuning rules that plans depend on, so every
# patch and every undo must clear that cache.
pytest.MonkeyPatch.setattr = _with_cleared_caches(pytest.MonkeyPatch.setattr)
pytest.MonkeyPatch.undo = _with_cleared_caches(pytest.MonkeyPatch.undo)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def on_cpu():
    """Runs on the CPU, for tests of its tile sizes. An accelerator uses larger tiles, or none."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def compiles():
    """A list that grows by one item for each XLA compilation."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda v: v + 1)(0.0)
    assert seen, "JAX has renamed the event, so nothing would be counted"
    seen.clear()
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def plain_momentum(monkeypatch):
    """Disables batch norm's warm-up, to match `batch_norm` and the runs in tests/fixtures."""
    monkeypatch.setattr("jaxnn._training.objective.batch_norm_warmup", lambda *_: None)
