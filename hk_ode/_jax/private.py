"""The only file that touches JAX's private names.

Each is imported where it is used, so that a JAX without it loses one feature and not the library.
"""

import contextlib

import jax


def without_varying_check() -> contextlib.AbstractContextManager:
    """Turns off `shard_map`'s `check_vma` for a part of its body, which JAX has no switch for."""
    try:
        from jax._src.config import _check_vma
    except ImportError as error:
        raise ImportError(
            f"Inside shard_map, the default solver relies on a private name that JAX "
            f"{jax.__version__} lacks ({error}). It works with JAX 0.10.2 to 0.12.1. Install one "
            "of those, pass check_vma=False to shard_map, or take solver=hk_ode.Dopri5()."
        ) from error
    return _check_vma(False)
