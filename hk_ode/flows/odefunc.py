"""A field together with the rate at which it changes a log-density."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .._tracing.lifting import lift
from . import divergence as divergences
from . import overrides
from .checks import as_floats, check_choice, check_count, infer_event_ndims
from .coupling import refuse_coupled_rows
from .manifolds import FLAT, Manifold
from .penalties import Evaluation, Penalty

_TIME_NAMES = ("t", "time", "_t")
_HOW_IT_IS_CALLED = (
    "ODEfunc calls field(y, t, *args), with the state first. For a module that takes no time, "
    "pass lambda y, t: module(y)."
)


class ODEfunc(hk.Module):
    """Augments a field with the rate of change of the log-density (Grathwohl et al. 2019, FFJORD).

    It computes `d(y, logp)/dt = (f, -div f)`, where `f = field(y, t, *args)`. `logp` has one entry
    per row of `y`, and the field must treat those rows independently. A field that is found to
    couple rows raises a `ValueError`.

    The probes of Hutchinson's estimate differ between rows, and stay fixed throughout a solve. The
    lanes of a plain `jax.vmap` share their probes, whereas `hk.vmap(..., split_rng=True)` draws
    separate probes for each lane.

    >>> import haiku as hk, hk_ode, jax.numpy as jnp
    >>> @hk.transform
    ... def rates(y):
    ...     func = hk_ode.ODEfunc(lambda y, t: 2 * y, divergence="exact")
    ...     return func((y, jnp.zeros(len(y))), 0.0)
    >>> print(rates.apply({}, None, jnp.ones((4, 3)))[1])
    [-6. -6. -6. -6.]

    Args:
        field: a function of `(y, t, *args)` that returns an array of the shape of `y`. It may build
            Haiku modules.
        divergence: `"hutchinson"` for an unbiased estimate from random probes, or `"exact"`, which
            costs as much as one probe per dimension. By default, a flow's `log_prob` and
            `sample_and_log_prob` are exact outside training, and everything else uses the estimate.
        noise: the probes' distribution, `"rademacher"` or `"gaussian"`.
        num_probes: how many probes to average.
        name: the module's name.
    """

    def __init__(
        self,
        field: Callable[..., jax.Array],
        divergence: str | None = None,
        noise: str = "rademacher",
        num_probes: int = 1,
        name: str | None = None,
    ):
        super().__init__(name=name or "ode_func")
        if not callable(field):
            raise TypeError(f"field must be a function of (y, t, *args), not {field!r}.")
        check_choice("divergence", divergence, (None, *divergences.DIVERGENCES))
        check_choice("noise", noise, ("rademacher", "gaussian"))
        self._field, self._divergence, self._noise = field, divergence, noise
        self._num_probes = check_count("num_probes", num_probes, 1)

    def __call__(
        self,
        state: Sequence[Any],
        t: Any,
        *args: Any,
        divergence: str | None = None,
        penalties: Sequence[Penalty] = (),
        event_ndims: int | None = None,
        manifold: Manifold = FLAT,
    ) -> tuple[Any, ...]:
        """Returns `(dy, -div)` for the state `(y, logp)`, or `(dy, None)` if `logp` is `None`.

        For each penalty, the state and the result have one more entry with the shape of `logp`.
        `event_ndims` defines the rows when there is no `logp` to infer them from. On a `manifold`,
        the field is first projected onto the tangent space.
        """
        if not isinstance(state, tuple | list) or len(state) != 2 + len(penalties):
            raise TypeError(
                "The state of an ODEfunc is a tuple: y, logp and one entry per penalty."
            )
        y, logp = as_floats(state[0]), state[1]

        def ambient(y: jax.Array) -> jax.Array:
            try:
                with overrides.suspended():
                    dy = self._field(y, t, *args)
            except Exception as error:
                if _expects_other_arguments(self._field, len(args)):
                    error.add_note(_HOW_IT_IS_CALLED)
                raise
            if getattr(dy, "shape", None) != y.shape:
                raise ValueError(
                    f"The field must return an array of the shape of y, {y.shape}, "
                    f"not {jax.tree.map(jnp.shape, dy)}. {_HOW_IT_IS_CALLED}"
                )
            return dy.astype(y.dtype)

        field = partial(manifold.tangent, ambient)
        if logp is None:
            if penalties:
                raise ValueError("Penalties need a logp in the state. Pass one zero per row.")
            return (field if event_ndims is None else _checked(field, y, event_ndims))(y), None
        event_ndims = infer_event_ndims(y.shape, jnp.shape(logp))
        size = math.prod(y.shape[y.ndim - event_ndims :])
        divergence = divergences.choose(divergence, self._divergence, size)
        dy, product = _linearize(field, y, event_ndims)
        if divergence == "exact":
            trace, norm = divergences.exact(product, y, event_ndims)
        else:
            trace, norm = divergences.hutchinson(
                product, y, event_ndims, self._noise, self._num_probes
            )
        rates = [-trace, *(penalty(Evaluation(y, t, dy, trace, norm)) for penalty in penalties)]
        for penalty, rate in zip(penalties, rates[1:], strict=True):
            if jnp.shape(rate) != trace.shape:
                raise ValueError(
                    f"The penalty {penalty!r} must return a value for each row, {trace.shape}, "
                    f"not {jnp.shape(rate)}."
                )
        return dy, *(jnp.reshape(rate, jnp.shape(logp)) for rate in rates)


def _expects_other_arguments(field: Callable[..., Any], extra: int) -> bool:
    """Whether the signature of `field` suggests that it does not take `(y, t, *args)`."""
    try:
        signature = inspect.signature(field)
        first, second, *_ = *signature.bind(*[None] * (2 + extra)).arguments, None
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    if first in _TIME_NAMES:
        return True
    if not isinstance(field, hk.Module) or second in _TIME_NAMES:
        return False
    parameter = signature.parameters[second or first]
    return parameter.default is not parameter.empty or parameter.kind is parameter.VAR_POSITIONAL


def _checked(field: divergences.Product, y: jax.Array, event_ndims: int) -> divergences.Product:
    """Checks that `field` treats rows independently, and returns it as a pure function."""
    lifted = lift(field, y, state_updates="start")
    refuse_coupled_rows(lifted, y, event_ndims)
    return lifted


def _linearize(
    field: divergences.Product, y: jax.Array, event_ndims: int
) -> tuple[jax.Array, divergences.Product]:
    """Calls `field` once, and keeps the tracers of its derivative out of Haiku's frame."""
    if not hk.running_init():
        return divergences.linearize(_checked(field, y, event_ndims), y)

    def setter(store: Callable, value: Any, context: hk.SetterContext) -> Any:
        return store(jax.lax.stop_gradient(value))

    # At init, lifting would need a second call of the field. The direct call leaks no tracers, but
    # Haiku cannot know that, so its check is turned off.
    with hk.custom_setter(setter), hk.config.context(check_jax_usage=False):
        dy, product = divergences.linearize(field, y)
    refuse_coupled_rows(product, y, event_ndims)
    return dy, product
