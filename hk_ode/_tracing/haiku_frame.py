"""Turns a Haiku function into a pure graph. Only this file touches Haiku's private names.

Haiku keeps parameters, state, keys and module names in a global frame, and a function that JAX
traces would leak tracers into it. So the function is traced in a scratch copy of that frame, as in
`hk.remat`. Designs that use only Haiku's public API either rename the parameters, or leak tracers
or read stale state under `hk.scan`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import haiku as hk
import jax

from .._jax.graph import Graph, types
from . import flax_scope
from .user_line import pointing_at_users_line

try:
    from haiku._src.base import (
        Frame,
        StatePair,
        current_frame,
        frame_stack,
        inside_transform,
        push_jax_trace_level,
    )
    from haiku._src.stateful import (
        InternalState,
        internal_state,
        temporary_internal_state,
        update_internal_state,
    )

    _evolve = Frame.evolve
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"hk_ode relies on a private name that dm-haiku {hk.__version__} lacks ({error}). "
        "It works with dm-haiku 0.0.17 on JAX 0.10.2 to 0.12.2: pip install dm-haiku==0.0.17"
    ) from error

StateUpdates = Literal["error", "start", "discard"]

_WRITE_ERROR = """\
The ODE function, a condition or an update writes Haiku state: {names}. A solver evaluates it \
many times, including in rejected steps, so choose which writes to keep:

    hk_ode.odeint(func, y0, t, state_updates="start")    # keep the writes of a call at (y0, t[0])
    hk_ode.odeint(func, y0, t, state_updates="discard")  # drop all writes

CNF and lift take the same option."""


def check_state_updates(state_updates: Any) -> None:
    if state_updates not in get_args(StateUpdates):
        raise ValueError(
            f'state_updates must be "error", "start" or "discard", not {state_updates!r}.'
        )


def running_init() -> bool:
    return inside_transform() and hk.running_init()


@contextlib.contextmanager
def names_forgotten() -> Iterator[None]:
    """Frees the names of the modules built in this context, so that they can be built again."""
    if not inside_transform():
        yield
        return
    frame = current_frame()
    with frame_stack(_evolve(frame, frame.params, frame.state, frame.rng_stack.peek())):
        yield


def trace(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    state_updates: StateUpdates | None,
    cast_param: Callable[[jax.Array], jax.Array] = lambda param: param,
) -> tuple[Graph, list[Any], Any]:
    """Traces `fn(*args)` once, in a scratch copy of Haiku's frame.

    Returns the graph, the values that it captured (including parameters), and the structure of its
    result. The real frame is then updated as if `fn` had been called once: keys are consumed, and
    state is written according to `state_updates`. If that is `None`, the frame is left unchanged.
    """
    if not inside_transform():
        return _trace(fn, *args)

    before = internal_state()
    before = before._replace(params=jax.tree.map(cast_param, before.params))

    def with_changes(*args: Any) -> tuple[Any, Any]:
        with temporary_internal_state(before, share_python_state=True), push_jax_trace_level():
            result = fn(*args)
            after = internal_state(params=False)
        return result, _changes(before, after, state_updates)

    graph, consts, both = _trace(with_changes, *args)
    structure, changes = both.children()
    results, changed = graph.outputs[: structure.num_leaves], graph.outputs[structure.num_leaves :]
    values = graph.cut(graph.inputs, changed)(*consts, *jax.tree.leaves(args))
    update_internal_state(changes.unflatten(values))
    return graph.cut(graph.inputs, results, effects=True), consts, structure


def _trace(fn: Callable[..., Any], *args: Any) -> tuple[Graph, list[Any], Any]:
    with pointing_at_users_line(), flax_scope.refusing_writes(fn):
        graph, consts, structure = Graph.trace_tree(fn, *args)
    if jax.debug_key_reuse.value:
        graph, consts = _with_keys_as_data(graph, consts)
    return graph, consts, structure


def _with_keys_as_data(graph: Graph, consts: list[Any]) -> tuple[Graph, list[Any]]:
    """Hides the keys from JAX's reuse checker, since each call repeats the same draw on purpose."""
    is_key = [jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key) for x in consts]
    data = [jax.random.key_data(x) if key else x for x, key in zip(consts, is_key, strict=True)]

    def with_fresh_keys(*args: Any) -> list[Any]:
        fresh = [
            jax.random.wrap_key_data(raw, impl=jax.random.key_impl(x)) if key else x
            for x, raw, key in zip(consts, data, is_key, strict=True)
        ]
        return graph.call_inlined(*fresh, *args)

    return Graph.trace(with_fresh_keys, *types(graph.inputs[len(consts) :]))


def _changes(before: Any, after: Any, state_updates: StateUpdates | None) -> Any:
    """Returns the changes to the scratch frame that should be applied to the real one."""
    if state_updates is None:
        return InternalState(None, {}, None)
    writes: dict[str, dict[str, StatePair]] = {}
    for module, bundle in after.state.items():
        for name, pair in bundle.items():
            old = before.state.get(module, {}).get(name)
            if old is None or not _same(old.current, pair.current):
                writes.setdefault(module, {})[name] = pair
    if writes and state_updates == "error":
        names = ", ".join(f"'{module}/{name}'" for module in writes for name in writes[module])
        raise ValueError(_WRITE_ERROR.format(names=names))
    rng = None if _same(before.rng, after.rng) else after.rng
    return InternalState(None, writes if state_updates == "start" else {}, rng)


def _same(a: Any, b: Any) -> bool:
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))
