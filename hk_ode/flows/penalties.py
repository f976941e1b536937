"""Regularisers that are integrated along with the state (Finlay et al. 2020, arXiv 2002.02798)."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from .checks import row_sum


class Evaluation(NamedTuple):
    """The values from one evaluation of an `ODEfunc`, which a penalty maps to one value per row.

    Attributes:
        y: the state, of shape `(*rows, *event)`.
        t: the time.
        dy: the value of the field at `(y, t)`.
        divergence: the exact or estimated divergence of the field, of shape `rows`.
        jacobian_norm: the exact or estimated squared Frobenius norm of the field's Jacobian, of
            shape `rows`.
    """

    y: jax.Array
    t: jax.Array
    dy: jax.Array
    divergence: jax.Array
    jacobian_norm: jax.Array


Penalty = Callable[[Evaluation], jax.Array]


def kinetic_energy(at: Evaluation) -> jax.Array:
    """The penalty `|f|^2`, which favours straight paths at constant speed."""
    return row_sum(at.dy**2, at.dy.ndim - at.divergence.ndim)


def jacobian_norm(at: Evaluation) -> jax.Array:
    """The penalty `|df/dy|_F^2`, which favours smooth fields.

    It reuses the Jacobian-vector products that are computed for the divergence.
    """
    return at.jacobian_norm
