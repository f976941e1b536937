"""Refuses a function that would leave its tracers among the variables of a Flax linen module."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax


@contextlib.contextmanager
def refusing_writes() -> Iterator[None]:
    """For the code that traces a function. Flax itself does not check where a value comes from."""
    before = _variables()
    yield
    written = [
        name
        for name, value in _variables().items()
        if isinstance(value, jax.core.Tracer) and value is not before.get(name)
    ]
    if written:
        raise ValueError(
            f"The function that hk_ode traces creates or changes Flax variables: "
            f"{', '.join(written)}. It can do that only for Haiku's. Build the Flax module outside "
            "the function, and call it once before the solve, as in `if self.is_initializing(): "
            "layer(y0)`. Inside the function, use it in a way that changes no variable."
        )


def _variables() -> dict[str, Any]:
    """Those of the linen model that is running, if one is."""
    context = getattr(sys.modules.get("flax.linen.module"), "_context", None)
    running = getattr(context, "module_stack", None) or [None]
    scope = getattr(running[-1], "scope", None)
    entries = jax.tree.leaves_with_path(scope and scope.root.variables())
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in entries}
