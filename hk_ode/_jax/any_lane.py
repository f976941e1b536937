"""A branch that `vmap` keeps, where `lax.cond` would become a `select` and compute both sides."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir


def if_any_lane(flag: jax.Array, fn: Callable[..., jax.Array], like: jax.Array, *args: Any) -> Any:
    """`fn(*args)` in all lanes if any has its `flag` set, and otherwise zeros `like` that."""
    return lax.cond(_any_lane.bind(flag), fn, lambda *_: jnp.zeros_like(like), *args)


def _vmap(_: Any, flags: Any, dims: Any) -> tuple[Any, None]:
    return _any_lane.bind(flags[0].any()), None


_any_lane = core.Primitive("hk_ode_any_lane")
_any_lane.def_impl(lambda flag: flag)
_any_lane.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_any_lane, lambda _, flag: [flag])
batching.fancy_primitive_batchers[_any_lane] = _vmap
