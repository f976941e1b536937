"""The base class of flows, with the call protocol, densities and sampling."""

import itertools
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from .._backends.base import Solver
from . import overrides
from .checks import (
    check_choice,
    check_count,
    context_with_placeholders,
    in_row,
    infer_event_ndims,
    nan_in,
    promoting,
    read_rows,
    row_sum,
    wide_dtype,
    with_placeholders,
)
from .divergence import DIVERGENCES
from .manifolds import FLAT
from .noise import Noise, is_distribution


class Flow(hk.Module):
    """An invertible map from data to noise, which defines a distribution over the data.

    A subclass implements `transform`, and inherits the call, `log_prob` and `sample`.

    >>> import haiku as hk, hk_ode, jax.numpy as jnp
    >>> class Log(hk_ode.Flow):
    ...     def transform(self, x, *, context, reverse, is_training):
    ...         return (jnp.exp(x), x) if reverse else (jnp.log(x), -jnp.log(x))
    >>> log_normal = hk.transform(lambda x: Log().log_prob(x))
    >>> print(f"{log_normal.apply({}, None, jnp.ones(1)):.4f}")
    -0.9189

    Args:
        event_ndims: the number of trailing axes of `x` that form one row. Pass `None` for an
            elementwise map. The number is then inferred from a call's `logpx` or from the enclosing
            chain, and is 1 otherwise.
        base: the distribution of the noise, by default standard normal. It is any object with
            `log_prob(z)` and `sample(seed=, sample_shape=)` over one event, as in distrax and TFP,
            or a function of the context that returns such an object. It may hold Haiku parameters.
        name: the module's name.
    """

    _manifold = FLAT
    _skips_nan = False  # Whether `transform` itself keeps a NaN from affecting other rows.

    def __init__(self, event_ndims: int | None = 1, *, base: Any = None, name: str | None = None):
        super().__init__(name=name)
        if type(self).transform is Flow.transform or type(self).__call__ is not Flow.__call__:
            raise TypeError(
                f"{type(self).__name__} must define transform(x, *, context, reverse, "
                "is_training), which returns the mapped x and the log-determinant, and must not "
                "define __call__. To add a step to another flow, chain the two in a SequentialFlow."
            )
        if isinstance(base, type) or not (base is None or is_distribution(base) or callable(base)):
            raise TypeError(
                "base must have log_prob(z) and sample(seed=, sample_shape=), or be a function "
                f"from the context to such a distribution, not {base!r}."
            )
        self.event_ndims = event_ndims and check_count("event_ndims", event_ndims, 0)
        self._base = base

    @property
    def _ndims(self) -> int:
        return 1 if self.event_ndims is None else self.event_ndims

    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Maps `x` towards the noise, or towards the data if `reverse` is set.

        Returns the mapped `x` and the log-determinant of the map. The log-determinant has one value
        per row, has one value per entry of `x`, or is a scalar that applies to every row.
        """
        raise NotImplementedError

    def __call__(
        self,
        x: Any,
        logpx: Any = None,
        *,
        context: Any = None,
        reverse: bool = False,
        is_training: bool = False,
        divergence: str | None = None,
        solver: Solver | None = None,
        rtol: Any = None,
        atol: Any = None,
    ) -> Any:
        """Returns `z`, or `(z, logpz)` if `logpx` is given. Only then is a divergence computed.

        Args:
            x: an array of shape `(*rows, *event)`.
            logpx: log-densities of shape `rows` or `(*rows, 1)`. `logpz` is `logpx` minus the
                log-determinant of the map, and has shape `rows`.
            context: any pytree. It is passed to the fields and to the base distribution.
            reverse: whether to map from noise to data.
            is_training: whether batch norms update their statistics.
            divergence: `"hutchinson"` or `"exact"`, to override the choice of every `ODEfunc`.
            solver: overrides the solver of every `CNF`.
            rtol: overrides the relative tolerance of every `CNF`.
            atol: overrides the absolute tolerance of every `CNF`.

        Raises:
            SolveError: if a `CNF` fails on every row and the status is not traced, as in `odeint`.
        """
        check_choice("divergence", divergence, (None, *DIVERGENCES))
        with overrides.added(divergence=divergence, solver=solver, rtol=rtol, atol=atol):
            z, logpz = self._map_with_density(
                x, logpx, context=context, reverse=reverse, is_training=is_training
            )
        return z if logpx is None else (z, logpz)

    def _map_with_density(
        self, x: Any, logpx: Any, *, context: Any, **options: Any
    ) -> tuple[jax.Array, Any]:
        """Returns `z` and `logpz`, which is `None` if `logpx` is."""
        ndims = self._ndims_of(x, logpx)
        x, logpx, rows = read_rows(x, logpx, ndims)
        self._init_base(x, context)
        # A NaN row would make the parameters' gradient NaN, even if the loss masks that row.
        invalid = in_row(jnp.isnan(x), ndims)
        invalid &= ~invalid.all() & (not self._skips_nan)
        result = self.transform(
            with_placeholders(x, invalid),
            context=context_with_placeholders(context, invalid),
            **options,
        )
        shapes = tuple(map(np.shape, result)) if isinstance(result, tuple | list) else None
        if shapes not in [(x.shape, shape) for shape in (rows, x.shape, ())]:
            raise ValueError(
                f"{type(self).__name__}.transform must return an array like x, {x.shape}, and a "
                f"log-determinant of that shape, of the rows' shape {rows} or of shape (). "
                f"It returned {shapes or 'no pair'}."
            )
        z, log_det = result
        if logpx is None:
            return nan_in(invalid, z), None
        if np.shape(log_det) == x.shape:
            log_det = row_sum(log_det, ndims)
        elif np.ndim(log_det) and any(n != 1 and n in x.shape[len(rows) :] for n in rows):
            self._check_log_det_is_per_row(x, rows, context, options)
        with promoting():
            return nan_in(invalid, z), nan_in(invalid, logpx - log_det)

    def _check_log_det_is_per_row(
        self, x: jax.Array, rows: tuple[int, ...], context: Any, options: dict[str, Any]
    ) -> None:
        """Rejects a per-column log-determinant whose shape happens to equal that of the rows.

        To tell the two apart, this traces `transform` with more rows. It first tries the same
        context, and then a context that is enlarged to match.
        """

        def grown(leaf: Any) -> Any:
            pairs = zip(getattr(leaf, "shape", ()), rows, strict=False)
            for axis, _ in enumerate(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)):
                leaf = jnp.repeat(leaf, 2, axis)
            return leaf

        for adapt in lambda leaf: leaf, grown:
            try:
                _, log_det = hk.eval_shape(
                    lambda adapt=adapt: self.transform(
                        grown(x), context=jax.tree.map(adapt, context), **options
                    )
                )
            except Exception:  # The flow or its context is tied to this number of rows.
                continue
            if log_det.shape == tuple(2 * n for n in rows):
                return
            raise ValueError(
                f"{type(self).__name__}.transform returns a log-determinant of shape {rows} for x "
                f"of shape {x.shape}. Its axes are event axes, whose sizes equal those of the "
                "batch axes only by coincidence, so it does not hold one value per row. Return its "
                "sum, or broadcast it to the shape of x."
            )

    def log_prob(
        self,
        x: Any,
        *,
        context: Any = None,
        is_training: bool = False,
        divergence: str | None = None,
        solver: Solver | None = None,
        rtol: Any = None,
        atol: Any = None,
    ) -> jax.Array:
        """Returns the log-density of each row of `x`. The arguments are the same as for a call.

        By default the density is exact, and with `is_training=True` it is Hutchinson's estimate. A
        `divergence` given here or to an `ODEfunc` overrides both defaults. The result is NaN for a
        row that contains a NaN or cannot be solved, and minus infinity for a row that contains an
        infinity.

        Raises:
            ValueError: if the density would be exact by default and the event has more than 256
                entries. Choose a `divergence` explicitly in that case.
        """
        x, _, rows = read_rows(x, None, self._ndims)
        options: Any = {"divergence": divergence, "solver": solver, "rtol": rtol, "atol": atol}
        zeros, is_number = jnp.zeros(rows, wide_dtype(x)), ~in_row(jnp.isnan(x), self._ndims)
        infinite = in_row(jnp.isinf(x), self._ndims)
        x = jnp.where(jnp.isinf(x) & ~infinite.all(), jnp.nan, x)
        with overrides.added(exact_by_default=not is_training, base_is_normal=self._base_is_normal):
            z, change = self(x, zeros, context=context, is_training=is_training, **options)
        # An invalid row has no `z`, and must not make the gradient NaN. If the whole solve failed,
        # so that every row is NaN, the gradient must be NaN too.
        outside, undefined = (change == jnp.inf) | (infinite & is_number), jnp.isnan(change)
        undefined |= in_row(jnp.isnan(z), self._ndims)
        invalid = outside | (undefined & ~undefined.all())
        base = self._base_at(context_with_placeholders(context, invalid))
        density = base.log_prob(with_placeholders(z, invalid))
        with promoting():
            return jnp.where(outside, -jnp.inf, nan_in(invalid, density - change))

    def sample(
        self,
        shape: Sequence[int],
        *,
        context: Any = None,
        dtype: Any = float,
        solver: Solver | None = None,
        rtol: Any = None,
        atol: Any = None,
    ) -> jax.Array:
        """Draws samples as an array of the given `shape`, which includes the event axes."""
        noise = self._base_at(context).sample(shape, dtype)
        with overrides.added(base_is_normal=self._base_is_normal):
            return self(noise, context=context, reverse=True, solver=solver, rtol=rtol, atol=atol)

    def sample_and_log_prob(
        self,
        shape: Sequence[int],
        *,
        context: Any = None,
        dtype: Any = float,
        is_training: bool = False,
        divergence: str | None = None,
        solver: Solver | None = None,
        rtol: Any = None,
        atol: Any = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Draws samples as `sample` does, and computes their log-densities in the same pass.

        The same rules as in `log_prob` decide whether the density is exact or estimated.
        """
        options: Any = {"divergence": divergence, "solver": solver, "rtol": rtol, "atol": atol}
        base = self._base_at(context)
        noise = base.sample(shape, dtype)
        logp = base.log_prob(noise)
        with overrides.added(exact_by_default=not is_training, base_is_normal=self._base_is_normal):
            return self(
                noise, logp, context=context, reverse=True, is_training=is_training, **options
            )

    @property
    def _base_is_normal(self) -> bool:
        return self._base is None and self._manifold == FLAT

    def _ndims_of(self, x: Any, logpx: Any) -> int:
        if self.event_ndims is not None:
            return self.event_ndims
        return 0 if logpx is None else infer_event_ndims(np.shape(x), np.shape(logpx))

    def _init_base(self, x: jax.Array, context: Any) -> None:
        """Creates the base's parameters even if it is unused, so `init` can use any method."""
        if self._base is not None and hk.running_init():
            self._base_at(context).log_prob(x)

    @hk.name_like("base")
    def _base_at(self, context: Any) -> Noise:
        """Builds the base. Only this method calls a `base` function, so module names are stable."""
        is_fixed = self._base is None or is_distribution(self._base)
        return Noise(self._base if is_fixed else self._base(context), self._ndims, self._manifold)


class SolvingFlow(Flow):
    """A flow that may solve an ODE, and so defines `_map_with_density` in place of `transform`.

    This lets the flow skip the divergence when no density is requested.
    """

    def __init__(self, event_ndims: int | None, *, base: Any, name: str | None):
        super().__init__(event_ndims, base=base, name=name)
        if type(self).transform is not SolvingFlow.transform:
            raise TypeError(
                f"{type(self).__name__} defines transform, which a CNF or a chain would not use. "
                "Subclass hk_ode.Flow for that step, and make it a part of a SequentialFlow."
            )

    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        x, _, rows = read_rows(x, None, self._ndims)
        zeros = jnp.zeros(rows, wide_dtype(x))
        z, change = self(x, zeros, context=context, reverse=reverse, is_training=is_training)
        return z, -change
