"""Messages for common mistakes, and warnings where no right number is to be had."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import haiku as hk
import numpy as np

from .._jax.trees import is_traced
from .._tracing.functions import Functions

_TIME_NAMES = ("t", "time", "_t")


def explain_calls(
    func: Callable[..., Any], call: Callable[..., Any], name: str = "func"
) -> Callable[..., Any]:
    """`call`, which uses `func`. If the signature of `func` looks wrong, the user hears of it."""
    order = f"hk_ode calls {name}(y, t, *args), with the state first"
    try:
        first, second, *_ = *inspect.signature(func).parameters.values(), None, None
    except (TypeError, ValueError):
        return call
    if first and second and first.name in _TIME_NAMES and second.name not in (*_TIME_NAMES, "_"):
        advice = (
            f"{name} takes ({first.name}, {second.name}), as in torchdiffeq and SciPy, but "
            f"{order}. Swap its arguments, or pass lambda y, t: {name}(t, y)."
        )
        _warn(advice)
    elif isinstance(func, hk.Module) and not _could_be_time(second):
        advice = (
            f"The module {type(func).__name__} takes no time, but {order}. "
            "Pass lambda y, t: module(y)."
        )
    else:
        return call

    def explained(*args: Any) -> Any:
        try:
            return call(*args)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise TypeError(f"{advice} The call failed with: {error}") from error

    return explained


def _could_be_time(parameter: inspect.Parameter | None) -> bool:
    if parameter is None or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameter.name in _TIME_NAMES or parameter.default is parameter.empty


def warn_of_coarse_time(functions: Functions, t: Any, dtype: np.dtype) -> None:
    """Warns if a function reads a time whose floats are too far apart to resolve the span."""
    timed = [name for name in functions if name == "field" or name.startswith("condition")]
    if (
        not is_traced(t)
        and (why := _too_coarse(t, dtype))
        and any(map(functions.reads_time, timed))
    ):
        _warn(
            f"func or a condition reads t, but {why}. Measure time from t[0], or turn on "
            "jax_enable_x64 and pass t as a float64 array."
        )


def warn_of_coarse_jumps(t: np.ndarray, dtype: np.dtype) -> None:
    if why := _too_coarse(t, dtype):
        _warn(f"The jump times are rounded: {why}. Measure all times from t[0].")


def _too_coarse(t: Any, dtype: np.dtype) -> str | None:
    start, end = np.asarray(t, float)[[0, -1]]
    spacing, span = float(np.spacing(dtype.type(max(abs(start), abs(end))))), abs(end - start)
    # A short span at an ordinary time, as in a loop over small steps, is rarely worth a warning.
    if not spacing > (1e-4 if spacing > 1e-4 else 1e-2) * span > 0:
        return None
    return (
        f"near t = {start:g} a {dtype} moves in steps of {spacing:g}, and the span is only {span:g}"
    )


def _warn(message: str) -> None:
    warnings.warn(f"hk_ode: {message}", stacklevel=2)
