"""Reduces a flag over all lanes of a `vmap`, so that a `cond` on it does not become a `select`."""

from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir


def in_any_lane(flag: jax.Array) -> jax.Array:
    """Whether the scalar `flag` is set in any lane of any `vmap` around the call."""
    return _any_lane.bind(flag)


def _vmap(_: Any, flags: Any, dims: Any) -> tuple[Any, None]:
    return in_any_lane(flags[0].any()), None


_any_lane = core.Primitive("hk_ode_any_lane")
_any_lane.def_impl(lambda flag: flag)
_any_lane.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_any_lane, lambda _, flag: [flag])
batching.fancy_primitive_batchers[_any_lane] = _vmap
