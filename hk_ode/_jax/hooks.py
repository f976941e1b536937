"""An identity primitive that runs hooks when it is differentiated, to warn or raise clearly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Hooks:
    on_derivative: Callable[[], None] = _nothing  # Called in both forward and reverse mode.
    on_forward_mode: Callable[[], None] = _nothing  # Called before a tangent is computed or mapped.
    on_reverse_mode: Callable[[], None] = _nothing  # Called when a tangent is transposed.

    def attach(self, tree: T, is_tangent: bool = False) -> T:
        return jax.tree.map(lambda x: _hook.bind(x, hooks=self, is_tangent=is_tangent), tree)


def raising(error: type[Exception], message: str) -> Callable[[], NoReturn]:
    def action() -> NoReturn:
        raise error(message)

    return action


def _evaluate(x: Any, *, hooks: Hooks, is_tangent: bool) -> Any:
    if is_tangent:
        hooks.on_forward_mode()
    return x


def _jvp(primals: Any, tangents: Any, *, hooks: Hooks, is_tangent: bool) -> tuple[Any, Any]:
    hooks.on_derivative()
    return hooks.attach(primals[0], is_tangent), hooks.attach(tangents[0], is_tangent=True)


def _transpose(cotangent: Any, _: Any, *, hooks: Hooks, is_tangent: bool) -> list[Any]:
    hooks.on_reverse_mode()
    return [cotangent]


def _vmap(_: Any, xs: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    # `jacfwd` maps tangents, which JAX rejects for a `custom_vjp`. The hook must run before that.
    return _hook.bind(_evaluate(*xs, **params), **params), dims[0]


_hook = core.Primitive("hk_ode_hook")
_hook.def_impl(_evaluate)
_hook.def_abstract_eval(lambda aval, **_: aval)
mlir.register_lowering(_hook, lambda _, x, **params: [_evaluate(x, **params)])
ad.primitive_jvps[_hook], ad.primitive_transposes[_hook] = _jvp, _transpose
batching.fancy_primitive_batchers[_hook] = _vmap
