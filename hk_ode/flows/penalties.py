"""Regularisers that are integrated along with the state (Finlay et al. 2020, arXiv 2002.02798)."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from .checks import row_sum


class Evaluation(NamedTuple):
    """What one evaluation of an `ODEfunc` has at hand. A penalty maps it to a value for each row.

    Attributes:
        y: the state, `(*rows, *event)`.
        t: the time.
        dy: the field there.
        divergence: its divergence or the estimate of that, `rows`.
        jacobian_norm: the squared Frobenius norm of its Jacobian or the estimate of that, `rows`.
    """

    y: jax.Array
    t: jax.Array
    dy: jax.Array
    divergence: jax.Array
    jacobian_norm: jax.Array


Penalty = Callable[[Evaluation], jax.Array]


def kinetic_energy(at: Evaluation) -> jax.Array:
    """`|f|^2`, which favours straight paths at constant speed."""
    return row_sum(at.dy**2, at.dy.ndim - at.divergence.ndim)


def jacobian_norm(at: Evaluation) -> jax.Array:
    """`|df/dy|_F^2`, which favours smooth fields. It reuses the divergence's products."""
    return at.jacobian_norm
