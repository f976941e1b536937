"""The options of a flow's call, which hold for every solve that the call leads to.

A flow of the user's own may hold a `CNF`, and its `transform` has no argument for these options.
So they are kept in a context while the call is traced.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

_current: ContextVar[Mapping[str, Any]] = ContextVar("hk_ode_flow_overrides")


def current() -> Mapping[str, Any]:
    return _current.get({})


def added(**options: Any) -> contextlib.AbstractContextManager[None]:
    """Adds the options that are not `None`. Those of an enclosing call take precedence."""
    return _holding({name: x for name, x in options.items() if x is not None} | dict(current()))


def suspended() -> contextlib.AbstractContextManager[None]:
    """For a field, whose own use of a flow is no part of the enclosing call's density."""
    return _holding({})


@contextlib.contextmanager
def _holding(options: Mapping[str, Any]) -> Iterator[None]:
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)
