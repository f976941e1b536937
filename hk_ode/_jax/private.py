"""The only file that touches JAX's private names.

Each name is imported where it is used, so that a missing name breaks only one feature.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import checkify
from jax.extend.core import jaxpr_as_fun


def without_varying_check() -> contextlib.AbstractContextManager:
    """Disables `shard_map`'s `check_vma` for part of its body. JAX has no public way to do so."""
    try:
        from jax._src.config import _check_vma
    except ImportError as error:
        raise ImportError(
            f"Inside shard_map, the default solver relies on a private name that JAX "
            f"{jax.__version__} lacks ({error}). It works with JAX 0.10.2 to 0.12.2. Install one "
            "of those, pass check_vma=False to shard_map, or use solver=hk_ode.Dopri5()."
        ) from error
    return _check_vma(False)


class Errors(NamedTuple):
    """The input of a `checkify` rule: the errors so far and the kinds of error that are enabled."""

    context: tuple  # Newer versions of JAX pass one more argument around.
    error: checkify.Error
    enabled: frozenset

    def with_nan_check(self, primitive: Any, results: list[Any]) -> "Errors":
        """Adds a NaN error for `primitive` if its `results` contain NaN."""
        from jax._src.checkify import check_nans

        arguments: Any = *self.context, self.error, self.enabled, results
        return self._replace(error=check_nans(primitive, *arguments))

    def with_user_checks(self, fn: Callable[..., Any], *args: Any) -> "Errors":
        """Adds any `checkify.check` that fails in `fn(*args)`."""
        from jax._src.checkify import checkify_jaxpr

        arguments: Any = *self.context, jax.make_jaxpr(fn)(*args), checkify.user_checks, self.error
        return self._replace(error=checkify_jaxpr(*arguments, *args)[0])


def def_checkify_rule(primitive: Any, rule: Callable[..., tuple[Errors, Any]]) -> None:
    """Registers `rule(errors, *operands, **params)`, which lets `checkify` see into `primitive`."""

    def adapted(*args: Any, **params: Any) -> tuple[checkify.Error, Any]:
        first = [isinstance(x, checkify.Error) for x in args].index(True)
        error, enabled, *operands = args[first:]
        errors, results = rule(Errors(args[:first], error, enabled), *operands, **params)
        return errors.error, results

    with contextlib.suppress(ImportError):
        from jax._src.checkify import error_checks

        error_checks[primitive] = adapted


def as_user_checks(fn: Callable[..., Any], enabled: frozenset) -> Callable[..., Any]:
    """Wraps `fn` so that the `enabled` checks count as user checks and all others are dropped.

    Their failures can then be reported without enabling those checks in the code around `fn`.
    """
    (users,) = checkify.user_checks

    def checked(*args: Any) -> Any:
        error, result = checkify.checkify(fn, enabled)(*args)
        for kind, failed in error._pred.items():
            key, code = dataclasses.replace(kind, error_type=users), error._code[kind]
            parts = {key: failed}, {key: code}, error._metadata, {key: error._payload[kind]}
            checkify.check_error(checkify.Error(*parts))
        return result

    return checked


def without_refs(fn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Wraps `fn` so that the mutable arrays that it creates are replaced by plain values."""
    try:
        from jax._src.state.discharge import discharge_state
    except ImportError as error:
        raise ImportError(
            f"For a function that uses jax.new_ref, hk_ode relies on a private name that JAX "
            f"{jax.__version__} lacks ({error}). Use plain arrays in the function."
        ) from error
    return lambda *args: jaxpr_as_fun(discharge_state(jax.make_jaxpr(fn)(*args)))(*args)
