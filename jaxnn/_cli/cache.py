"""Enables JAX's persistent compilation cache for the CLI, so that a second run is fast."""

import contextlib
import os

import jax
import platformdirs

_MAX_CACHE_BYTES = 2**28


def enable() -> None:
    """Points JAX's compilation cache at a folder in the user's cache directory.

    Does nothing if the user has disabled the cache or configured their own, or if the folder is
    not both writable and private.
    """
    if os.environ.get("JAXNN_NO_CACHE") or jax.config.values["jax_compilation_cache_dir"]:
        return
    folder = platformdirs.user_cache_path("jaxnn") / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        # The cache holds executable code, so no other user may be able to write to it.
        # 0o022 is write permission for the group and for others.
        is_private = os.name != "posix" or (
            status.st_uid == os.getuid() and not status.st_mode & 0o022
        )
        if is_private and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
