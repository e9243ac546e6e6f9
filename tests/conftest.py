import jax
import numpy as np
import pytest

from jaxnn._core import caching


def _forgetting_plans(method):
    def wrapper(*arguments, **options):
        caching.clear()
        return method(*arguments, **options)

    return wrapper


# Plans are kept by shape, so one that was made under other tuning rules must not be used.
pytest.MonkeyPatch.setattr = _forgetting_plans(pytest.MonkeyPatch.setattr)
pytest.MonkeyPatch.undo = _forgetting_plans(pytest.MonkeyPatch.undo)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def on_cpu():
    """For tests of a CPU's tile sizes. An accelerator cuts far larger tiles, or none."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def compiles():
    """A list that gains an entry for each compilation."""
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
    """Batch norm does not hurry in its first steps, like `batch_norm` and the runs in fixtures."""
    monkeypatch.setattr("jaxnn._training.objective.batch_norm_warmup", lambda *_: None)
