"""A CNF in which each shape of a batch is solved separately."""

import dataclasses
from typing import Any, NamedTuple

import haiku as hk
import jax

import hk_ode


class Shapes(NamedTuple):
    """The context of a `ShapewiseCNF`. Every array has a leading axis of shapes."""

    codes: jax.Array | None
    keys: jax.Array | None = None  # one per shape, so its randomness is independent of the batch


def for_all_rows(vector: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """Reshapes `vector` to a context shared by all rows of `x`, even if the lengths coincide."""
    return None if vector is None else vector.reshape(*[1] * (x.ndim - 1), -1)


class ShapewiseCNF(hk_ode.CNF):
    """A CNF whose field sees one shape at one time. `block` distinguishes CNFs that share keys.

    A shape fails as a whole, so its rows are not isolated.
    """

    def __init__(self, func: hk_ode.ODEfunc, block: int, **options: Any):
        super().__init__(func, name=f"cnf_{block}", isolate_rows=False, **options)
        self._block = block

    def solve(self, x: Any, logpx: Any = None, *, context: Any = None, **options: Any) -> Any:
        """The status and the counts have an entry for each shape."""
        solve = super().solve

        def one_shape(x: jax.Array, logpx: Any, code: Any, key: Any) -> hk_ode.FlowSolution:
            code = for_all_rows(code, x)
            if key is None:
                return solve(x, logpx, context=code, **options)
            with hk.with_rng(jax.random.fold_in(key, self._block)):
                return solve(x, logpx, context=code, **options)

        result = hk.vmap(one_shape, split_rng=False)(x, logpx, *context)
        ys = jax.tree.map(lambda y: y.swapaxes(0, 1), result.solution.ys)
        return result._replace(solution=dataclasses.replace(result.solution, ys=ys))

    def matching_loss(
        self,
        x: Any,
        *,
        context: Any = None,
        noise: Any = None,
        times: Any = 8,
        per_row: bool = True,
    ) -> jax.Array:
        """`x` is `(shapes, groups, ..., d)`, and the rows of a group share one time."""
        matching_loss = super().matching_loss

        def one_group(x: jax.Array, noise: jax.Array, time: jax.Array, code: Any) -> jax.Array:
            code = for_all_rows(code, x)
            return matching_loss(x, context=code, noise=noise, times=time.reshape(1))

        one_shape = hk.vmap(one_group, (0, 0, 0, None), split_rng=False)
        return hk.vmap(one_shape, split_rng=False)(x, noise[0], times[0], context.codes)
