"""Makes the tests quick. Nearly all of their time is compilation.

XLA's optimizer is off, except in tests marked `optimized`. Compiled programs go to a folder that
lasts for one run, so that workers share them, and each file can end by freeing its memory.

With JAXNN_TEST_STOCK=1, XLA is as users have it: optimizing, with one device, and with the default
matmul precision, which is TF32 on a recent GPU.
"""

import contextlib
import gc
import os
import shutil
import tempfile

# Tests start other processes, which must find some of an accelerator's memory free.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MALLOC_ARENA_MAX", "2")
# Some tests compare bits, which a GPU repeats only if it is told to.
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()
)
os.environ["MPLBACKEND"] = "Agg"
os.environ["JAXNN_NO_CACHE"] = "1"  # The commands must not write to the user's cache folder.

import jax
import numpy as np
import optax
import pytest
from jax._src import compiler

STOCK = os.environ.get("JAXNN_TEST_STOCK") == "1"
if not STOCK:
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes many small objects, and lowering records where each one came from.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
in_force = {}


def pytest_configure(config):
    if "JAXNN_TEST_CACHE" not in os.environ:
        folder = os.environ["JAXNN_TEST_CACHE"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXNN_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `breadth`, every case but the first is slow."""
    seen = set()
    for item in items:
        if item.get_closest_marker("breadth"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)
        if STOCK and item.get_closest_marker("devices"):
            item.add_marker(pytest.mark.skip(reason="it needs several devices"))


@pytest.fixture(scope="session", autouse=True)
def compiler_options():
    """JAX has no public way to set XLA's options for a while."""
    if STOCK:
        QUICK.clear()
        yield
        return
    older_emitters = {
        "xla_cpu_use_fusion_emitters": False
    }  # Three times as quick, where it exists.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.jit(abs, compiler_options=older_emitters)(1)
        QUICK.update(older_emitters)
    original = compiler.get_compile_options

    def with_options(*arguments, env_options_overrides=None, **others):
        options = in_force | (env_options_overrides or {})
        return original(*arguments, env_options_overrides=options, **others)

    in_force.update(QUICK)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", with_options)
        yield


@pytest.fixture(autouse=True)
def optimizer_as_marked(request):
    if request.node.get_closest_marker("optimized") is None:
        in_force.update(QUICK)
    elif in_force:
        in_force.clear()
        jax.clear_caches()  # JAX would go on using the unoptimized programs.
    # For the processes that the test starts.
    os.environ["JAXNN_TEST_FLAGS"] = " ".join(f"--{k}={v}".lower() for k, v in in_force.items())


@pytest.fixture(scope="module", autouse=True)
def free_memory(request):
    yield
    if request.path.name.startswith("test_"):
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def usual_imports(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, optax=optax)
