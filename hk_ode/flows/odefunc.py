"""A field together with the rate at which it changes a log-density."""

from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .._tracing.lifting import lift
from . import divergence as divergences
from .checks import as_floats, check_choice, check_count, infer_event_ndims
from .penalties import Evaluation, Penalty

DIVERGENCES = ("hutchinson", "exact")

_HOW_IT_IS_CALLED = (
    "ODEfunc calls field(y, t, *args), with the state first. For a module that takes no time, "
    "pass lambda y, t: module(y)."
)


class ODEfunc(hk.Module):
    """`d(y, logp)/dt = (f, -div f)` for `f = field(y, t, *args)` (Grathwohl et al. 2019, FFJORD).

    The field must treat the rows of `y`, those that `logp` has an entry for, independently.
    Probes differ from row to row, and stay the same throughout a solve. Lanes of a plain
    `jax.vmap` share them; `hk.vmap(..., split_rng=True)` gives each lane its own.

    >>> import haiku as hk, hk_ode, jax.numpy as jnp
    >>> @hk.transform
    ... def rates(y):
    ...     func = hk_ode.ODEfunc(lambda y, t: 2 * y, divergence="exact")
    ...     return func((y, jnp.zeros(len(y))), 0.0)
    >>> print(rates.apply({}, None, jnp.ones((4, 3)))[1])
    [-6. -6. -6. -6.]

    Args:
        field: returns an array of the shape of `y`. It may build Haiku modules.
        divergence: `"hutchinson"` for an unbiased estimate from random probes, or `"exact"`,
            which costs as much as one probe for each dimension.
        noise: the probes' distribution, `"rademacher"` or `"gaussian"`.
        num_probes: how many probes to average.
        name: the module's name.
    """

    def __init__(
        self,
        field: Callable[..., jax.Array],
        divergence: str = "hutchinson",
        noise: str = "rademacher",
        num_probes: int = 1,
        name: str | None = None,
    ):
        super().__init__(name=name or "ode_func")
        if not callable(field):
            raise TypeError(f"field must be a function of (y, t, *args), not {field!r}.")
        check_choice("divergence", divergence, DIVERGENCES)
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
    ) -> tuple[Any, ...]:
        """Returns `(dy, -div)` for the state `(y, logp)`, or `(dy, None)` if `logp` is `None`.

        The state and the result have one more entry, shaped as `logp`, for each penalty.
        """
        if not isinstance(state, tuple | list) or len(state) != 2 + len(penalties):
            raise TypeError("The state of an ODEfunc is a tuple: y, logp and one entry a penalty.")
        y, logp = as_floats(state[0]), state[1]

        def field(y: jax.Array) -> jax.Array:
            try:
                dy = self._field(y, t, *args)
            except Exception as error:
                error.add_note(_HOW_IT_IS_CALLED)
                raise
            if getattr(dy, "shape", None) != y.shape:
                raise ValueError(
                    f"The field must return an array of the shape of y, {y.shape}, "
                    f"not {jax.tree.map(jnp.shape, dy)}. {_HOW_IT_IS_CALLED}"
                )
            return dy.astype(y.dtype)

        if logp is None:
            if penalties:
                raise ValueError("Penalties need a logp in the state. Pass zeros, one a row.")
            return field(y), None
        divergence = divergence or self._divergence
        check_choice("divergence", divergence, DIVERGENCES)
        event_ndims = infer_event_ndims(y.shape, jnp.shape(logp))
        dy, product = _linearize(field, y)
        if hk.running_init():
            divergences.warn_of_coupled_rows(product, dy, event_ndims)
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


def _linearize(field: divergences.Product, y: jax.Array) -> tuple[jax.Array, divergences.Product]:
    """Calls `field` once, and keeps the tracers of its derivative out of Haiku's frame."""
    if not hk.running_init():
        return divergences.linearize(lift(field, y, state_updates="start"), y)

    def setter(store: Callable, value: Any, context: hk.SetterContext) -> Any:
        return store(jax.lax.stop_gradient(value))

    # At init, lifting would take a second call. Haiku cannot know that this one leaks nothing.
    with hk.custom_setter(setter), hk.config.context(check_jax_usage=False):
        return divergences.linearize(field, y)
