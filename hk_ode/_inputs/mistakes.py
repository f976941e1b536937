"""Messages for common mistakes in the user's functions."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from .._tracing.user_line import pointing_at_users_line

_TIME_NAMES = ("t", "time", "_t")


def explain_calls(
    func: Callable[..., Any], call: Callable[..., Any], name: str = "func"
) -> Callable[..., Any]:
    """Wraps `call`, a caller of `func`, to give advice if the signature of `func` looks wrong."""
    call = pointing_at_users_line()(call)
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
        warnings.warn(f"hk_ode: {advice}", stacklevel=2)
    elif _is_module(func) and not _forwards_arguments(first) and not _could_be_time(second):
        advice = (
            f"The module {type(func).__name__} takes no time argument, but {order}. Pass lambda y, "
            "t: module(y)."
        )
    else:
        return call

    def explained(*args: Any) -> Any:
        try:
            return call(*args)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise TypeError(f"{advice} The call failed with: {error}") from error

    return explained


def _is_module(func: Any) -> bool:
    """Haiku, Flax and Equinox all give their base class the same name."""
    return any(base.__name__ == "Module" for base in type(func).__mro__)


def _forwards_arguments(first: inspect.Parameter | None) -> bool:
    return first is not None and first.kind is first.VAR_POSITIONAL


def _could_be_time(parameter: inspect.Parameter | None) -> bool:
    if parameter is None or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameter.name in _TIME_NAMES or parameter.default is parameter.empty
