"""Turns functions that may use Haiku modules into pure ones, for a solve or for other libraries."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._jax import manual_axes
from .._jax.graph import Graph, types
from .._jax.manual_axes import Axes
from .._jax.precision import full_precision
from . import haiku_frame
from .cache import make_shareable
from .effects import hoist_effects
from .functions import Arrays, Functions
from .haiku_frame import StateUpdates
from .vectorize import MANY_LEAVES, vectorized


def lift(
    func: Callable[..., Any], *example_args: Any, state_updates: StateUpdates = "error"
) -> Callable[..., Any]:
    """Turns `func` into a pure function that can be called inside JAX's loops and transformations.

    To Haiku, this looks like one call of `func` on the example arguments: it creates the parameters
    at init, and draws random keys once. The result is a pytree of the arrays that `func` captured,
    so a library such as diffrax or optimistix can differentiate with respect to them. Unlike
    `hk.lift`, it needs no inner `hk.transform` and does not change the names of the parameters.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> @hk.transform
    ... def model(x):
    ...     layer = hk_ode.lift(lambda x: jnp.tanh(hk.Linear(3)(x)), x)
    ...     return jax.lax.fori_loop(0, 10, lambda _, x: layer(x), x)
    >>> list(model.init(jax.random.key(0), jnp.ones(3)))
    ['linear']

    Args:
        func: a function that may build and call Haiku modules.
        *example_args: pytrees of arrays, with the shapes and dtypes of the later arguments.
        state_updates: what happens to Haiku state that `func` writes, as in `odeint`.
    """
    haiku_frame.check_state_updates(state_updates)
    example_args = jax.tree.map(jnp.asarray, example_args)
    at_init = haiku_frame.running_init()
    if at_init:
        with haiku_frame.names_forgotten():
            func(*example_args)
    graph, consts, structure = haiku_frame.trace(
        func, example_args, None if at_init else state_updates
    )
    examples = jax.tree.structure(example_args), types(graph.inputs[len(consts) :])

    def pure(consts: list[Any], *args: Any) -> Any:
        return structure.unflatten(graph(*consts, *_like_examples(args, *examples)))

    return jax.tree_util.Partial(pure, consts)


def _like_examples(args: tuple, structure: Any, examples: list[Any]) -> list[Any]:
    """Checks `args` against the examples, which a graph would not do, and casts their leaves."""
    entries, given = jax.tree.flatten_with_path(args)
    if given != structure:
        raise TypeError(
            f"The function was lifted for arguments {structure}, but is called with {given}. "
            "Give lift an example for each argument, with None for an argument that is None."
        )
    leaves = []
    for (path, leaf), example in zip(entries, examples, strict=True):
        got = jax.typeof(leaf)
        with jax.numpy_dtype_promotion("standard"):
            fits = (
                got.dtype == example.dtype or jnp.result_type(leaf, example.dtype) == example.dtype
            )
        if got.shape != example.shape or not fits:
            raise TypeError(
                f"The function was lifted for args{jax.tree_util.keystr(path)} of type "
                f"{example.str_short()}, but is called with {got.str_short()}. Give lift an "
                "example of that type, or vmap the lifted function over a batch."
            )
        leaves.append(
            leaf if got.dtype == example.dtype else jnp.asarray(leaf).astype(example.dtype)
        )
    return leaves


class Call(NamedTuple):
    """A function from arrays to one array, and the arguments to trace it with."""

    fn: Callable[..., Any]
    args: tuple[jax.Array, ...]


class Traced(NamedTuple):
    graph: Graph  # (*captured, *args) -> results
    captured: list[Any]

    def as_call(self, args: tuple[jax.Array, ...]) -> Call:
        """Returns a call that needs neither the user's function nor Haiku's frame."""
        return Call(lambda *args: self.graph(*self.captured, *args)[0], args)


def trace_calls(
    calls: Mapping[str, Call], state_updates: StateUpdates | None, axes: Axes
) -> tuple[dict[str, Traced], Axes]:
    """Returns the graphs of a solve's functions, and the mesh axes that the solve varies over.

    Inside `shard_map`, a loop's carry must vary over the same axes throughout. Those are `axes`,
    which the solve's arguments vary over, plus any that the functions' captured values vary over.
    """
    if manual_axes.may_vary_further(axes):
        with haiku_frame.names_forgotten():
            for fn, args in calls.values():
                _, captured, _ = haiku_frame.trace(fn, manual_axes.vary(args, axes), None)
                axes |= manual_axes.varying_axes(captured)
    vary = partial(manual_axes.vary, axes=axes)
    traced = {}
    for name, (fn, args) in calls.items():
        # The result must vary too, even if it is only a replicated constant.
        with full_precision():
            graph, captured, _ = haiku_frame.trace(
                lambda *args, fn=fn: vary(fn(*args)), vary(args), state_updates, vary
            )
        traced[name] = Traced(*hoist_effects(graph, captured))
    return traced, axes


def pure_functions(
    traced: Mapping[str, Traced], axes: Axes, leaves: int, is_implicit: bool
) -> tuple[Functions, Arrays]:
    """Returns a solve's functions and their constants. `leaves` counts the leaves of the state."""
    if leaves >= MANY_LEAVES:
        traced = {
            name: Traced(*vectorized(*one, may_widen=not is_implicit))
            for name, one in traced.items()
        }
    shareable = {
        name: make_shareable(*manual_axes.hoist_casts(graph, captured, axes))
        for name, (graph, captured) in traced.items()
    }
    functions, consts = Functions.of(**shareable)
    # A tracer of vmap may wrap a NumPy array, which cannot take traced indices or enter a cond.
    return functions, tuple(jnp.copy(x) if isinstance(x, jax.core.Tracer) else x for x in consts)
