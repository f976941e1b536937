"""The options of a call to a flow, which apply to every solve made during that call.

A user-defined flow may contain a `CNF`, but its `transform` has no arguments for these options.
They are therefore kept in a context variable while the call is traced.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

_current: ContextVar[Mapping[str, Any]] = ContextVar("hk_ode_flow_overrides")


def current() -> Mapping[str, Any]:
    return _current.get({})


def added(**options: Any) -> contextlib.AbstractContextManager[None]:
    """Adds the options that are not `None`. An enclosing call's options take precedence."""
    return _holding({name: x for name, x in options.items() if x is not None} | dict(current()))


def suspended() -> contextlib.AbstractContextManager[None]:
    """Clears the options while a field runs, so that they do not apply to flows inside it."""
    return _holding({})


@contextlib.contextmanager
def _holding(options: Mapping[str, Any]) -> Iterator[None]:
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)
