"""The composition of flows."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .._backends.base import Solver
from .._solution import Solution
from . import matching
from .base import Flow, SolvingFlow
from .checks import in_row, nan_in, read_fractions, read_rows, wide_dtype, with_placeholders
from .cnf import CNF, FlowSolution
from .manifolds import FLAT, check_base
from .norm import MovingBatchNorm
from .penalties import Penalty


class SequentialFlow(SolvingFlow):
    """Applies flows in sequence, or in the opposite order when `reverse` is set.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> @hk.transform_with_state
    ... def log_prob(x):
    ...     cnf = hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([16])))
    ...     return hk_ode.SequentialFlow([hk_ode.MovingBatchNorm(), cnf]).log_prob(x)
    >>> params, state = log_prob.init(jax.random.key(0), jnp.ones((5, 2)))
    >>> sorted(state["moving_batch_norm"])
    ['mean', 'var']

    Args:
        flows: instances of `Flow`, ordered from the data to the noise.
        name: the module's name.
        base: the base distribution, as for `Flow`. The default is the base of the last flow.
    """

    def __init__(self, flows: Sequence[Flow], name: str | None = None, *, base: Any = None):
        flows = tuple(flows)
        for flow in flows:
            if not isinstance(flow, Flow):
                raise TypeError(
                    f"{flow!r} is not a Flow instance. Pass an instance of a subclass of "
                    "hk_ode.Flow. Your own subclass needs to define only the method transform."
                )
        ndims = {flow.event_ndims for flow in flows if flow.event_ndims is not None}
        if len(ndims) > 1:
            raise ValueError(f"All flows need the same event_ndims, but they have {sorted(ndims)}.")
        manifolds = {flow._manifold for flow in flows} or {FLAT}
        if len(manifolds) > 1:
            raise ValueError(
                "All flows of a chain must be on the same manifold, so a CNF on a sphere or a "
                "torus can be chained only with other CNFs on that manifold. Remove the other "
                "flows from the chain."
            )
        (manifold,) = manifolds
        check_base(manifold, base)
        bases = [flow._base is not None for flow in flows]
        if any(bases if base is not None else bases[:-1]):
            raise ValueError(
                "A chain can have only one base distribution. Pass base= to SequentialFlow, and "
                "not to the flows in it."
            )
        super().__init__(next(iter(ndims), None) if flows else 1, base=base, name=name)
        self._manifold = manifold
        self._base_owner = flows[-1] if any(bases) else None
        self._base = flows[-1]._base if any(bases) else base
        self._flows: list[Flow] = []
        for flow in flows:
            self._flows += flow._flows if isinstance(flow, SequentialFlow) else [flow]

    def _map_with_density(self, x: Any, logpx: Any, **options: Any) -> tuple[jax.Array, Any]:
        parts = self._flows[::-1] if options["reverse"] else self._flows
        return self._through(parts, x, logpx, options["context"], partial(_call, **options))[:2]

    @hk.name_like("__call__")
    def solve(
        self,
        x: Any,
        logpx: Any = None,
        *,
        context: Any = None,
        reverse: bool = False,
        is_training: bool = False,
        divergence: str | None = None,
        penalties: Sequence[Penalty] = (),
        times: Any = None,
        solver: Solver | None = None,
        rtol: Any = None,
        atol: Any = None,
    ) -> FlowSolution:
        """Like `CNF.solve`, for a chain that contains at least one `CNF`.

        Penalties and counts are summed over the `CNF`s, and the status comes from the first solve
        that failed. The paths of the `CNF`s are concatenated, after each is mapped through the
        later parts that are not `CNF`s. A path that starts from the noise is therefore in the units
        of the data, and ends at the returned `x`. `times` must run from 0 to 1.
        """
        options: Any = {"divergence": divergence, "solver": solver, "rtol": rtol, "atol": atol}
        options |= {"context": context, "reverse": reverse}
        if times is not None:
            dtype = wide_dtype(read_rows(x, None, self._ndims)[0])
            times = read_fractions(times, dtype, "rise from 0 to 1")
        results: list[FlowSolution] = []
        paths: list[jax.Array] = []

        def step(part: Flow, x: jax.Array, logp: Any) -> tuple[jax.Array, Any]:
            if isinstance(part, CNF):
                results.append(part.solve(x, logp, penalties=penalties, times=times, **options))
                paths.append(results[-1].solution.ys[0])
                return results[-1].x, results[-1].logp
            if isinstance(part, MovingBatchNorm) and is_training and not reverse:
                part._start(x)  # The path must be mapped with the same statistics as `x`.
            frame = partial(_call, part, logp=None, is_training=False, **options)
            paths[:] = [hk.vmap(frame, split_rng=False)(path)[0] for path in paths]
            return _call(part, x, logp, is_training=is_training, **options)

        parts = self._flows[::-1] if reverse else self._flows
        x, logp, invalid = self._through(parts, x, logpx, context, step)
        if not results:
            raise ValueError("This chain has no CNF to solve. Call it instead.")
        integrals = zip(*(result.penalties for result in results), strict=True)
        totals = tuple(jnp.where(invalid, jnp.nan, sum(each)) for each in integrals)

        def join(*pieces: jax.Array) -> jax.Array:
            return nan_in(invalid[None], jnp.concatenate(pieces))

        ys = [(path, *r.solution.ys[1:]) for path, r in zip(paths, results, strict=True)]
        solution = _joined([result.solution for result in results])
        solution = dataclasses.replace(solution, ys=jax.tree.map(join, *ys))
        return FlowSolution(x, logp, totals, solution)

    @hk.name_like("__call__")
    def matching_loss(
        self,
        x: Any,
        *,
        context: Any = None,
        noise: Any = None,
        times: Any = 8,
        per_row: bool = False,
        is_training: bool | None = None,
    ) -> jax.Array:
        """Like `CNF.matching_loss`, for a chain that contains exactly one `CNF`.

        `x` is mapped forward through the parts before the `CNF`, and `noise` backward through the
        parts after it. Only the `CNF` receives a gradient, because the other parts could lower the
        loss by shrinking the data and the noise while making the density worse. If a
        `MovingBatchNorm` comes before the `CNF`, `is_training` must be given.
        """
        parts = self._flows
        cnfs = [(i, part) for i, part in enumerate(parts) if isinstance(part, CNF)]
        if len(cnfs) != 1:
            raise ValueError(
                f"Flow matching needs a chain with one CNF, but this has {len(cnfs)}. Make one "
                "field larger, or train by log_prob."
            )
        [(place, cnf)] = cnfs
        x, _, rows = read_rows(x, None, self._ndims)
        fractions = matching.read_times(times, rows if per_row else (), wide_dtype(x))
        if noise is None:
            noise = self._base_at(context).draws(len(fractions), x.shape, x.dtype)

        def mapped(parts: Sequence[Flow], reverse: bool, x: jax.Array) -> Any:
            options = {"context": context, "reverse": reverse, "is_training": is_training}
            return self._through(parts, x, None, context, partial(_call, **options))

        z, _, invalid = mapped(parts[:place], False, x)
        backward = hk.vmap(partial(mapped, parts[:place:-1], True), split_rng=False)
        noise, _, _ = backward(matching.read_noise(noise, len(fractions), x))
        z, noise = jax.lax.stop_gradient((with_placeholders(z, invalid), noise))
        losses = cnf.matching_loss(
            z, context=context, noise=noise, times=fractions, per_row=per_row
        )
        return jnp.where(invalid, jnp.nan, losses)

    def _base_at(self, context: Any) -> Any:
        if self._base_owner is None:
            return super()._base_at(context)
        return self._base_owner._base_at(context)

    @hk.transparent
    def _through(
        self, parts: Sequence[Flow], x: Any, logp: Any, context: Any, step: Callable[..., Any]
    ) -> tuple[jax.Array, Any, jax.Array]:
        """Applies `step(part, x, logp)` for each part, and also returns a mask of the invalid rows.

        A part can make a row NaN or infinite, as `Logit` does outside its bounds, and this is not a
        solver failure. Later parts receive a placeholder for such a row. Batch norms are the
        exception, because their statistics skip NaN.
        """
        ndims = self._ndims_of(x, logp)
        x, logp, rows = read_rows(x, logp, ndims)
        self._init_base(x, context)
        invalid, may_be_invalid = jnp.zeros(rows, bool), False
        for part in parts:
            if may_be_invalid and not isinstance(part, MovingBatchNorm):
                x = with_placeholders(x, invalid)
            z, stepped = step(part, x, logp)
            if may_be_invalid and logp is not None:  # Discard the placeholder's log-determinant.
                stepped = jnp.where(invalid, logp, stepped)
            logp = stepped
            # A NaN from these parts is a failure, so it is propagated.
            if not isinstance(part, CNF | MovingBatchNorm):
                invalid |= in_row(~jnp.isfinite(z), ndims) & ~in_row(jnp.isnan(x), ndims)
                may_be_invalid = True
            x = nan_in(invalid, z) if may_be_invalid else z
        if may_be_invalid and logp is not None:
            logp = jnp.where(invalid & (logp != jnp.inf), jnp.nan, logp)
        return x, logp, invalid


def _call(part: Flow, x: jax.Array, logp: Any, **options: Any) -> tuple[jax.Array, Any]:
    result = part(x, logp, **options)
    return (result, None) if logp is None else result


def _joined(solutions: Sequence[Solution]) -> Solution:
    joined = solutions[-1]
    for earlier in solutions[-2::-1]:
        counts: Any = {
            name: None if a is None or b is None else a + b
            for name in ("num_steps", "num_evals")
            for a, b in [(getattr(earlier, name), getattr(joined, name))]
        }
        joined = dataclasses.replace(
            joined,
            status=jnp.where(earlier.ok, joined.status, earlier.status),
            end_time=jnp.where(earlier.ok, joined.end_time, earlier.end_time),
            **counts,
        )
    return joined
