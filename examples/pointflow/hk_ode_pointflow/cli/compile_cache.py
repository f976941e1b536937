"""Caches compiled programs on disk, so that a command starts quickly the second time."""

import contextlib
import os
import tempfile
from pathlib import Path

import jax

# The environment variable of the same name, in upper case, overrides each setting.
_SETTINGS = {
    "jax_compilation_cache_max_size": 2**29,  # bytes; the least recently used programs go first
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_persistent_cache_enable_xla_caches": "none",  # the limit would not cover their files
}


def keep_compiled_programs() -> None:
    """Enables JAX's cache, unless the user has configured or disabled it, or it is unwritable."""
    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] is not None:
        return
    if not chosen["jax_enable_compilation_cache"]:
        return
    with contextlib.suppress(OSError, RuntimeError):  # the latter without a home directory
        jax.config.update("jax_compilation_cache_dir", str(_prepared_folder()))
        for name, value in _SETTINGS.items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)


def _prepared_folder() -> Path:
    caches = Path(os.getenv("XDG_CACHE_HOME", ""))
    folder = (caches if caches.is_absolute() else Path.home() / ".cache") / "hk_ode"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # its contents are run as code
    tempfile.TemporaryFile(dir=folder).close()
    if os.getenv("JAX_COMPILATION_CACHE_MAX_SIZE") == "-1":  # no limit, so no access times
        return folder
    # JAX writes an entry and then its access time. A killed process or a full disk between the two
    # leaves a broken entry, which JAX never replaces. In JAX 0.10 it makes every later write fail.
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)
    return folder
