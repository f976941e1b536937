"""Reports the user's line that needed a concrete value, where JAX would name our wrapper."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
from jax import errors

_OURS = Path(__file__).parents[1]
_LIBRARIES: Any = (_OURS, *(package.__path__[0] for package in (jax, hk, np)), contextlib.__file__)

_REMEDIES: dict[type[Exception], str] = {
    errors.TracerBoolConversionError: (
        "Instead of if, while, and, or, not, min and max, write jnp.where(t < 1, a, b), "
        "jax.lax.cond, &, |, ~, jnp.minimum and jnp.maximum."
    ),
    errors.ConcretizationTypeError: (
        "Instead of float(), int() and the functions of the math module, use .astype() and "
        "jax.numpy."
    ),
    errors.TracerArrayConversionError: (
        "Instead of NumPy's functions, use those of jax.numpy. To index a NumPy array, write "
        "jnp.asarray(values)[i]."
    ),
    errors.TracerIntegerConversionError: (
        "To index a list, write jnp.asarray(values)[i]. Instead of range, use jax.lax.fori_loop."
    ),
}


@contextlib.contextmanager
def pointing_at_users_line() -> Iterator[None]:
    """Rewords JAX's error for a traced value that was used as a concrete one.

    If the value was traced outside the user's function, JAX's message is already clear and is kept.
    """
    try:
        yield
    except tuple(_REMEDIES) as error:
        frames = traceback.extract_tb(error.__traceback__)
        users = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
        if users and str(_OURS) in str(error):
            frame, remedy = users[-1], _REMEDIES.get(type(error), "")
            error.args = (
                f"{frame.name} at {frame.filename}:{frame.lineno} needs a concrete value"
                + (f", in `{frame.line}`" if frame.line else "")
                + ". hk_ode traces the function once for the whole solve, so y, t and the result "
                f"of every JAX operation in it are tracers, with no concrete value. {remedy}",
            )
        raise
