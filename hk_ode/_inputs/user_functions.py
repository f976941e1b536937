"""Wraps the user's functions for the solvers, which pass a flat state vector and a time offset."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.errors import TracerArrayConversionError, TracerIntegerConversionError

from .._jax.cpu import computed_once
from .._jax.packing import Packing
from .._tracing.haiku_frame import inside_transform
from .._tracing.lifting import Call
from .events import Event
from .jump_times import JumpTimes
from .mass import Mass
from .mistakes import explain_calls
from .state import StateTree
from .times import Times


class UserFunctions:
    """Each method returns named calls that are ready to be lifted. `Resets` lists the names."""

    def __init__(self, state: StateTree, packing: Packing, times: Times, args: tuple):
        self.state, self.packing, self.times, self.args = state, packing, times, args
        self.y0, self.zero = packing.pack(state.leaves), jnp.zeros((), times.offsets.dtype)

    def field(
        self, func: Callable[..., Any], clocked: bool, mass: Mass | None, divides: bool
    ) -> dict[str, Call]:
        """Wraps the field. It takes the user's time if `clocked`, and otherwise the time offset.

        The wrapped field returns the user's time along with the derivative, so that the time can be
        identified in its graph. If `divides` is true, it applies the inverse of `mass`. Otherwise a
        second call, "mass", returns the mass matrix that the solver must apply.
        """
        combine, others = (lambda slope: slope), {}
        if mass is not None and divides:
            combine = mass.divided()
        elif mass is not None:
            combine, matrix = mass.separated()
            others = {"mass": Call(lambda _: matrix, (self.zero,))}
        call = explain_calls(func, lambda y, t: self.state.derivative(func(y, t, *self.args)))

        def field(y: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
            # With the time computed once, XLA can share kernels between the copies of the field.
            tree, time = self._tree(y), t if clocked else computed_once(self.times.at(t))
            dy = [x * self.times.direction.astype(x.dtype) for x in call(tree, time)]
            return combine(self.packing.pack(dy)), time

        return {
            "field": Call(field, (self.y0, self.times.start if clocked else self.zero)),
            **others,
        }

    def events(self, events: Sequence[Event]) -> dict[str, Call]:
        calls, start = {}, (self.y0, self.zero)
        for j, event in enumerate(events):
            condition = self._of_vector(event.condition, "condition", self._scalar)
            calls[f"condition_{j}"] = Call(condition, start)
            if event.update is not None:
                update = self._of_vector(event.update, "update", self._new_state)
                calls[f"update_{j}"] = Call(update, start)
        return calls

    def jumps(self, update: Callable[..., Any] | None, jumps: JumpTimes) -> dict[str, Call]:
        first = jnp.zeros((), jnp.int32)
        calls = {
            "jump_time": Call(lambda n: jumps.offsets[n], (first,)),
            "clock": Call(partial(jumps.clock, self.times), (self.zero, first)),
        }
        # Without jumps an update has no data to index. It is still traced inside a Haiku transform,
        # so that its modules claim their names.
        is_empty = len(jumps.indices) == 1
        if update is None or (is_empty and not inside_transform()):
            return calls
        call = explain_calls(update, lambda *at: self._new_state(update(*at, *self.args)), "update")

        def jump(y: jax.Array, n: jax.Array) -> jax.Array:
            try:
                return call(self._tree(y), jumps.for_update(n), jumps.indices[n])
            except (TracerArrayConversionError, TracerIntegerConversionError) as error:
                raise TypeError(
                    "The index passed to a jump's update is traced, like the time and the state, "
                    "so it cannot index a list or a NumPy array. Write jnp.asarray(values)[i]."
                ) from error
            except IndexError as error:
                if is_empty:
                    error.add_note(
                        "The jump times are empty. Pad them with inf, and pad their data to match."
                    )
                raise

        return calls | {"jump": Call(jump, (self.y0, first))}

    def _of_vector(
        self, fn: Callable[..., Any], name: str, check: Callable[[Any], jax.Array]
    ) -> Callable[..., jax.Array]:
        call = explain_calls(fn, lambda y, t: check(fn(y, t, *self.args)), name)
        return lambda y, offset: call(self._tree(y), self.times.at(offset))

    def _tree(self, y: jax.Array) -> Any:
        return self.state.structure.unflatten(self.packing.unpack(y))

    def _new_state(self, y: Any) -> jax.Array:
        return self.packing.pack(self.state.updated(y))

    def _scalar(self, value: Any) -> jax.Array:
        if not isinstance(value, float | int) and getattr(value, "size", None) != 1:
            got = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ValueError(
                f"An event's condition must return a scalar, but returned {got}. For several "
                "conditions pass a list of events, and for a batch of states vmap the solve."
            )
        value = jnp.asarray(value)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                f"An event's condition must return a real float that crosses zero, not "
                f"{value.dtype}. Instead of y < 1, return y - 1 and pass direction=-1."
            )
        return value.reshape(()).astype(self.zero.dtype)
