"""The compilation cache that the `jaxnn` command keeps on disk."""

import os
import sys

import jax
import pytest

from jaxnn._cli import cache
from tests.support import output_of, start_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it relies on XDG_CACHE_HOME")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Returns a fake `jax.config` that has no cache set, and records the updates made to it."""

    class Config(dict):
        update = dict.__setitem__

        def __init__(self):
            self.values = {"jax_compilation_cache_dir": None}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAXNN_NO_CACHE")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "jax", type("jax", (), {"config": Config()}))
        yield cache.jax.config


def test_the_cache_folder_is_private_and_has_a_size_limit(settings, tmp_path):
    cache.enable()
    folder = tmp_path / "jaxnn" / "compiled"
    assert settings["jax_compilation_cache_dir"] == str(folder)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert 0 < settings["jax_compilation_cache_max_size"] <= 2**30
    assert all(name in jax.config.values for name in settings)


@pytest.mark.parametrize(
    "case", ["world-writable", "other owner", "a file", "off", "already configured"]
)
def test_the_cache_is_not_enabled(case, settings, tmp_path, monkeypatch):
    folder = tmp_path / "jaxnn" / "compiled"
    if case == "world-writable":
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    elif case == "other owner":
        monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    elif case == "a file":
        folder.parent.touch()
    elif case == "off":
        monkeypatch.setenv("JAXNN_NO_CACHE", "1")
    else:
        settings.values["jax_compilation_cache_dir"] = "elsewhere"
    cache.enable()
    assert not settings


@pytest.mark.slow
def test_a_second_run_reuses_the_cache_and_a_damaged_cache_is_harmless(tmp_path):
    def baseline(*flags):
        variables = {"XDG_CACHE_HOME": str(tmp_path), "JAXNN_NO_CACHE": ""}
        return output_of(start_python("-m", "jaxnn", "baseline", *flags, **variables))

    def list_cache_files():
        return sorted(tmp_path.rglob("*-cache"))

    expected = baseline("--no-cache")
    assert not any(tmp_path.iterdir())
    assert baseline() == expected
    first = list_cache_files()
    assert first and baseline() == expected and list_cache_files() == first
    for path in first:
        path.write_bytes(b"damaged")
    assert baseline() == expected
