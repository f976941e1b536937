"""What all flows share: the call protocol, densities and sampling."""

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
    context_with_stand_ins,
    in_row,
    infer_event_ndims,
    nan_in,
    promoting,
    read_rows,
    row_sum,
    wide_dtype,
    with_stand_ins,
)
from .divergence import DIVERGENCES
from .manifolds import FLAT
from .noise import Noise, is_distribution


class Flow(hk.Module):
    """An invertible map from data to noise, and so a distribution. A subclass writes `transform`.

    >>> import haiku as hk, hk_ode, jax.numpy as jnp
    >>> class Log(hk_ode.Flow):
    ...     def transform(self, x, *, context, reverse, is_training):
    ...         return (jnp.exp(x), x) if reverse else (jnp.log(x), -jnp.log(x))
    >>> log_normal = hk.transform(lambda x: Log().log_prob(x))
    >>> print(f"{log_normal.apply({}, None, jnp.ones(1)):.4f}")
    -0.9189

    Args:
        event_ndims: how many trailing axes of `x` make one row. `None`, for a map that acts on each
            entry alone, follows a call's `logpx` or the chain that it is in, and is 1 otherwise.
        base: the distribution of the noise, standard normal unless given. It is anything with
            `log_prob(z)` and `sample(seed=, sample_shape=)` over one event, as in distrax and TFP,
            or a function from the context to such a thing. It may hold Haiku parameters.
        name: the module's name.
    """

    _manifold = FLAT
    _skips_nan = False  # Whether `transform` itself keeps NaN from harming other rows.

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
        """`x` mapped towards the noise, or with `reverse` away from it, and the log-determinant.

        That has an entry for each row, or for each entry of `x`, or is one number for every row.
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
            x: `(*rows, *event)`.
            logpx: `rows` or `(*rows, 1)`. `logpz` is `logpx` less the map's log-determinant, and
                has the shape `rows`.
            context: any pytree, for the fields and the base.
            reverse: go from noise to data.
            is_training: norms update their statistics.
            divergence: `"hutchinson"` or `"exact"`, in place of each `ODEfunc`'s choice.
            solver: in place of each `CNF`'s own.
            rtol: in place of each `CNF`'s own.
            atol: in place of each `CNF`'s own.

        Raises:
            SolveError: if a `CNF` could solve no row, and that is known at once, as in `odeint`.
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
        # A row that is NaN would spoil the gradient of the parameters, even if the loss masks it.
        lost = in_row(jnp.isnan(x), ndims)
        lost &= ~lost.all() & (not self._skips_nan)
        result = self.transform(
            with_stand_ins(x, lost), context=context_with_stand_ins(context, lost), **options
        )
        shapes = tuple(map(np.shape, result)) if isinstance(result, tuple | list) else None
        if shapes not in [(x.shape, shape) for shape in (rows, x.shape, ())]:
            raise ValueError(
                f"{type(self).__name__}.transform must return an array like x, {x.shape}, and a "
                f"log-determinant of that shape, of the rows' {rows} or of (). It returned "
                f"{shapes or 'no pair'}."
            )
        z, log_det = result
        if logpx is None:
            return nan_in(lost, z), None
        if np.shape(log_det) == x.shape:
            log_det = row_sum(log_det, ndims)
        elif np.ndim(log_det) and any(n != 1 and n in x.shape[len(rows) :] for n in rows):
            self._check_follows_rows(x, rows, context, options)
        with promoting():
            return nan_in(lost, z), nan_in(lost, logpx - log_det)

    def _check_follows_rows(
        self, x: jax.Array, rows: tuple[int, ...], context: Any, options: dict[str, Any]
    ) -> None:
        """Tells a log-determinant for each of `d` rows from one for each of `d` columns.

        It traces `transform` with more rows: under the same context, or else one that grows too.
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
                f"{type(self).__name__}.transform returns a log-determinant whose shape, {rows}, "
                f"follows the event of x, {x.shape}, and matches the rows only by chance. Return "
                "its sum, or broadcast it to the shape of x."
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
        """The log-density of each row of `x`. The arguments are those of a call.

        It is exact, unless `is_training` is set or a `divergence` was chosen, here or on an
        `ODEfunc`. In training it is Hutchinson's estimate unless one was chosen. A row that holds a
        NaN or cannot be solved gets NaN, and one that holds an infinity gets minus infinity.

        Raises:
            ValueError: for an event of over 256 entries, if that choice is left open.
        """
        x, _, rows = read_rows(x, None, self._ndims)
        options: Any = {"divergence": divergence, "solver": solver, "rtol": rtol, "atol": atol}
        zeros, is_number = jnp.zeros(rows, wide_dtype(x)), ~in_row(jnp.isnan(x), self._ndims)
        infinite = in_row(jnp.isinf(x), self._ndims)
        x = jnp.where(jnp.isinf(x) & ~infinite.all(), jnp.nan, x)
        with overrides.added(exact_by_default=not is_training, base_is_normal=self._base_is_normal):
            z, change = self(x, zeros, context=context, is_training=is_training, **options)
        # A lost row has no noise, and must not spoil a gradient. A failed solve, all NaN, must.
        outside, undefined = (change == jnp.inf) | (infinite & is_number), jnp.isnan(change)
        undefined |= in_row(jnp.isnan(z), self._ndims)
        lost = outside | (undefined & ~undefined.all())
        base = self._base_at(context_with_stand_ins(context, lost))
        density = base.log_prob(with_stand_ins(z, lost))
        with promoting():
            return jnp.where(outside, -jnp.inf, nan_in(lost, density - change))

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
        """Draws an array of `shape`, event axes included."""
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
        """Samples, as `sample` draws them, and their log-densities, from one pass.

        The density is exact or estimated as that of `log_prob` is.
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
        """A use that needs no base creates its parameters too, so any use serves for `init`."""
        if self._base is not None and hk.running_init():
            self._base_at(context).log_prob(x)

    @hk.name_like("base")
    def _base_at(self, context: Any) -> Noise:
        """One method calls a `base` function, so its modules have the same names for every use."""
        is_fixed = self._base is None or is_distribution(self._base)
        return Noise(self._base if is_fixed else self._base(context), self._ndims, self._manifold)


class SolvingFlow(Flow):
    """A flow that may solve an ODE, and so defines `_map_with_density` in place of `transform`.

    That lets it skip the divergence if no density is asked for.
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
