"""Keeps the commands' compiled programs on disk, so that a second run is quick."""

import contextlib
import os

import jax
import platformdirs

_MOST_BYTES = 2**28


def turn_on() -> None:
    """A cache that the user has set up for JAX stays. So does none, if the folder is of no use."""
    if os.environ.get("JAXNN_NO_CACHE") or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = platformdirs.user_cache_path("jaxnn") / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        # The cache holds code that is run, so nobody else may be able to write there.
        is_private = os.name != "posix" or (
            status.st_uid == os.getuid() and not status.st_mode & 0o022
        )
        if is_private and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
