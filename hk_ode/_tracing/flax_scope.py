"""Refuses a function that writes to the variables of Flax or to the state of Equinox.

Such a write would leave a tracer in the user's model. Linen and Equinox do not check for that, and
NNX does so only for some kinds of write. So the variables that the function can reach are compared
before and after it is traced. Neither library is imported unless the user has imported it.
"""

import contextlib
import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from .._jax.graph import Graph

_LINEN = (
    "The function that hk_ode traces creates or changes Flax variables: {names}. A solver "
    "evaluates it many times, and state_updates= applies only to Haiku. Build the module outside "
    "the function and call it once before the solve, as in `net(y0)`, to create and update its "
    "variables. If every call writes to them, as batch norm does in training and nn.jit and "
    "nn.remat do at init, follow that first call with `pure, variables = net.unbind()`. Then call "
    "`pure.apply(variables, y, mutable=True)[0]` in the function."
)
_NNX = (
    "The function that hk_ode traces creates or changes Flax NNX variables: {names}. A solver "
    "evaluates it many times, and state_updates= applies only to Haiku. Build the module outside "
    "the function and call it once before the solve, as in `net(y0)`, to update its statistics "
    "and advance its random keys. In the function, call a copy: `nnx.clone(net)(y)`. Transforms "
    "such as nnx.jit and nnx.vmap need a copy too."
)
_EQUINOX = (
    "The function that hk_ode traces updates an Equinox State: {names}. A solver "
    "evaluates it many times, and state_updates= applies only to Haiku. Update the state once "
    "before the solve, as in `_, state = net(y0, state)`. In the function, pass a copy and drop "
    "the update: `net(y, jax.tree.map(lambda x: x, state))[0]`."
)

# The search stops after this many objects and skips longer containers, such as a data set.
_MAX_OBJECTS = 5000
_OPAQUE = (str, int, float, type(None), type, ModuleType, np.ndarray, jax.Array, Graph)


@contextlib.contextmanager
def refusing_writes(fn: Callable[..., Any]) -> Iterator[None]:
    """Wraps the code that traces `fn`, and raises a `ValueError` if `fn` wrote to a variable."""
    if "flax" not in sys.modules and "equinox" not in sys.modules:
        yield
        return
    before = {id(value): value for _, _, value in _variables(fn)}
    try:
        yield
    except Exception as error:
        # NNX raises a TraceContextError for a write, and a ValueError from some of its transforms.
        refusal = re.match(r"Cannot .* different trace level", str(error))
        if not refusal:
            raise
        raise ValueError(_NNX.format(names=f'Flax reports "{refusal[0]}"')) from error
    written: dict[str, dict[str, None]] = {}
    for message, name, value in _variables(fn):
        if id(value) not in before:
            written.setdefault(message, {})[name] = None
    for message, names in written.items():
        raise ValueError(message.format(names=", ".join(names)))


def _loaded(module: str, name: str) -> Any:
    """Returns a class if its module has been imported, or else a tuple that matches nothing."""
    return getattr(sys.modules.get(module), name, ())


def _variables(fn: Callable[..., Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields each tracer in a variable, and each used-up `State`, after its message and name."""
    scope, variable = _loaded("flax.core.scope", "Scope"), _loaded("flax.nnx", "Variable")
    state = _loaded("equinox.nn", "State")
    # A compact linen method adds variables to its module even if `fn` does not refer to that.
    running = getattr(_loaded("flax.linen.module", "_context"), "module_stack", [])[-1:]
    roots = {}
    for name, found in _search([fn, *running], (scope, variable, state)):
        if isinstance(found, scope):
            roots[id(found.root)] = found.root
        elif isinstance(found, variable):
            yield from ((_NNX, name, x) for _, x in _tracers(found))
        else:
            try:
                yield from ((_EQUINOX, name, x) for _, x in _tracers(found))
            except ValueError:  # A State cannot be flattened after its `set` has been called.
                yield _EQUINOX, name, found
    for root in roots.values():
        for path, x in _tracers(root.variables()):
            yield _LINEN, jax.tree_util.keystr(path, simple=True, separator="/"), x


def _tracers(tree: Any) -> list[tuple[Any, Any]]:
    return [(p, x) for p, x in jax.tree.leaves_with_path(tree) if isinstance(x, jax.core.Tracer)]


def _search(starts: list[Any], classes: tuple) -> Iterator[tuple[str, Any]]:
    """Finds the instances of `classes` that `starts` refer to, with the name that holds each."""
    queue = deque(("", start) for start in starts)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MAX_OBJECTS:
        name, value = queue.popleft()
        if id(value) in seen or issubclass(type(value), _OPAQUE):
            continue
        seen[id(value)] = value
        if issubclass(type(value), classes):
            yield name, value
        else:
            queue.extend((k if isinstance(k, str) else name, x) for k, x in _references(value))


def _references(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the objects that `value` refers to, each after its name or index."""
    kind = type(value)  # `isinstance` would run the code of a proxy object.
    if issubclass(kind, dict | list | tuple):
        entries = value.items() if issubclass(kind, dict) else enumerate(value)
        return list(entries) if len(value) < _MAX_OBJECTS else ()
    if issubclass(kind, functools.partial):
        return enumerate((value.func, value.args, value.keywords))
    if kind is MethodType:
        return enumerate((value.__self__, value.__func__))
    if kind is FunctionType:
        return _captured(value)
    try:
        return list(object.__getattribute__(value, "__dict__").items())
    except (AttributeError, TypeError):
        return ()


def _captured(fn: FunctionType) -> Iterator[tuple[Any, Any]]:
    """Yields a function's defaults, closure and globals, except functions of other modules."""
    yield from enumerate((fn.__defaults__, fn.__kwdefaults__))
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable may not have been assigned yet.
            yield name, cell.cell_contents
    for name in _names(fn.__code__):
        value = fn.__globals__.get(name)
        if type(value) is not FunctionType or value.__globals__ is fn.__globals__:
            yield name, value


def _names(code: CodeType) -> Iterator[str]:
    """Yields the names that `code` may look up as globals, including in nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
