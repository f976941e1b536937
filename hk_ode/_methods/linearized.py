"""The field of an implicit method, as real vectors with their Jacobian.

The loop's state vector has one block for the solution, and one for each direction of gradient
control. A block may end with the levels of switches, which are constant within a step. Here the
vectors have the shape `(lanes, blocks, entries)` and hold only real entries, without the levels.
The full Jacobian is block triangular, with the solution's Jacobian in each diagonal block, so one
inverse serves all blocks.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.arrays import select
from .._jax.manual_axes import repeat, vary, varying_axes, while_loop
from .._jax.matrices import inverse, times
from .base import Field, MassField

_MAX_NEWTON_STEPS = 128


class Jacobian(NamedTuple):
    slope: jax.Array  # The field itself.
    of_time: jax.Array  # Its derivative with respect to the time.
    own: jax.Array  # (lanes, entries, entries)
    coupling: jax.Array  # The Jacobians of the other blocks with respect to the first, stacked.


class _Newton(NamedTuple):
    count: Any
    move: jax.Array
    change: jax.Array  # The update to try next.
    matrix: jax.Array  # The inverse at `move`.
    length: jax.Array  # The norm of the undamped Newton update from `move`.
    going: jax.Array


def _length(vectors: jax.Array) -> jax.Array:
    return jnp.abs(vectors[:, 0]).max(-1)


class Linearized:
    """`field` near `state`. Each block has `size` entries, of which the first `moving` evolve.

    Attributes:
        y: the vectors of `state`.
        mass: the mass matrix, or `None`. Its rows of zeros belong to constraints.
    """

    def __init__(self, field: Field, state: jax.Array, size: int, moving: int):
        self._field, self._state, self._size, self._moving = field, state, size, moving
        self._is_complex = jnp.iscomplexobj(state)
        self.y, self.mass = self.vectors(state), None
        if isinstance(field, MassField):
            pairs = jnp.eye(1 + self._is_complex, dtype=self.y.dtype)[None]
            self.mass = jnp.kron(pairs, field.mass.astype(self.y.dtype))

    def moved(self, field: Field, state: jax.Array) -> "Linearized":
        return Linearized(field, state, self._size, self._moving)

    def vectors(self, state: jax.Array) -> jax.Array:
        blocks = state.reshape(len(state), -1, self._size)[..., : self._moving]
        return jnp.concatenate([blocks.real, blocks.imag], -1) if self._is_complex else blocks

    def state(self, vectors: jax.Array) -> jax.Array:
        """Inverts `vectors`, with zeros for the levels. Additional leading axes are kept."""
        blocks = lax.complex(*jnp.split(vectors, 2, -1)) if self._is_complex else vectors
        padding = [(0, 0)] * (blocks.ndim - 1) + [(0, self._size - self._moving)]
        return jnp.pad(blocks, padding).reshape(*blocks.shape[:-2], -1)

    def __call__(self, move: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the slopes after a `move` from the state."""
        return self.vectors(self._field(self._state + self.state(move), t))

    def times_mass(self, vectors: jax.Array) -> jax.Array:
        return vectors if self.mass is None else times(self.mass, vectors)

    @property
    def is_constraint(self) -> Any:
        """For each entry of the vectors, whether its slope is the residual of a constraint."""
        return self.mass is not None and (self.mass == 0).all(-1)[:, None]

    def jacobian(self, move: jax.Array, t: jax.Array) -> Jacobian:
        """Returns the Jacobian. A non-finite derivative, as for `sqrt` at 0, is taken as 0."""
        _, blocks, entries = self.y.shape

        def along(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
            of_move = jnp.pad(direction[None, None, :-1], [(0, 0), (0, blocks - 1), (0, 0)])
            of_t = jnp.broadcast_to(direction[-1].astype(t.dtype), t.shape)
            tangents = vary([jnp.broadcast_to(of_move, move.shape), of_t], varying_axes(move))
            return jax.jvp(self, [move, t], tangents)

        directions = jnp.eye(entries + 1, dtype=move.dtype)  # The last direction is time.
        # This dummy dependence on `t` keeps XLA from hoisting work out of Auto's implicit branch.
        directions = jnp.where(jnp.isnan(t).all(), 0, directions)
        slope, columns = jax.vmap(along, out_axes=(None, -1))(directions)
        columns = jnp.where(jnp.isfinite(columns), columns, 0)
        columns, of_time = columns[..., :-1], columns[..., -1]
        coupling = lax.stop_gradient(columns[:, 1:]).reshape(len(move), -1, entries)
        return Jacobian(slope, of_time, columns[:, 0], coupling)

    def onto_constraints(self, t: jax.Array) -> jax.Array:
        """Returns the move that satisfies the constraints and leaves `mass @ y` as it is.

        A damped Newton iteration finds the move. Two more iterations make its first and second
        derivatives correct.
        """
        if self.mass is None:
            return jnp.zeros_like(self.y)
        mass, eps = self.mass, float(jnp.finfo(self.y.dtype).eps)

        def correction(matrix: jax.Array, slope: jax.Array) -> jax.Array:
            return -times(matrix, jnp.where(self.is_constraint, slope, 0))

        def newton(old: _Newton) -> _Newton:
            """Tries an update, and halves it if the next update with the old matrix is larger."""
            move = old.move + old.change
            slope, _, own, _ = self.jacobian(move, t)
            is_better = ~(_length(correction(old.matrix, slope)) > old.length)
            is_better &= jnp.isfinite(slope).all((1, 2)) | (old.count == 0)
            matrix = inverse(jnp.where(self.is_constraint.mT, own, mass))
            change, size = correction(matrix, slope), jnp.abs(self.y + move)[:, :1]
            small = eps**0.5 * size + 8 * eps * size.max(-1, keepdims=True)
            going = (jnp.abs(change[:, :1]) > small).any((1, 2))
            shorter = old.move, old.change / 2, old.matrix, old.length, old.going
            new = select(is_better, (move, change, matrix, _length(change), going), shorter)
            return lax.stop_gradient(_Newton(old.count + 1, *select(old.going, new, old[1:])))

        def unfinished(now: _Newton) -> jax.Array:
            return now.going.any() & (now.count < _MAX_NEWTON_STEPS)

        zero, going = jnp.zeros_like(self.y), jnp.ones_like(t, bool)
        first = _Newton(0, zero, zero, lax.stop_gradient(mass), _length(zero) + jnp.inf, going)
        end = while_loop(unfinished, newton, first)
        move, matrix = end.move + end.change, end.matrix
        return repeat(2, lambda _, move: move + correction(matrix, self(move, t)), move)
