"""Random directions, and a derivative along them that avoids most matrix products."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from .._jax.graph import Graph, Var, types, variables
from .._jax.shapes import known_or_large

_LARGE_MATRIX = 32  # A sketch saves time on a matrix with at least this many rows and columns.
_LARGEST_CONSTANT = 2**14
# An elementwise sketch keeps its operand alive for longer, which is slow beyond the cache's size.
_LARGEST_ELEMENTWISE = 2**18


def random_entries(shape: tuple[int, ...], seed: int) -> Any:
    """Returns magnitudes from 0.5 to 1.5 with random signs, so none is lost and no two cancel.

    The entries come from a hash of the index, since JAX's generators are slow to compile. NumPy
    computes a small array, which then needs no kernel at all.
    """
    size = math.prod(shape)
    xp: Any = np if known_or_large(size) <= _LARGEST_CONSTANT else jnp
    bits = xp.arange(size, dtype=np.uint32) + np.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    uniform = (bits >> 8).astype(np.float32) / 2**23 - 1
    return xp.where(uniform < 0, uniform - 0.5, uniform + 0.5).reshape(shape)


class SketchedProducts:
    """A rewrite of a field that gives each product `x @ w` with large weights a cheaper derivative.

    Error control needs a derivative that changes as fast as the true one, but not its exact value.
    So in `dx @ w + x @ dw`, a term `a @ b` may be replaced by the sketch `(a @ u) (u @ b)`, for a
    random unit vector `u`. The second term is always sketched, which amounts to choosing another
    random direction. The first term determines whether steps are stable, so it is sketched only if
    the method is not `implicit` and the product never feeds back into the field, as with a flow's
    divergence. The values of the products stay exact.

    A divergence repeats the layers of the field. For a square layer, the repetition is sketched by
    the elementwise product `a * (u @ b)`, which has the same expected norm and saves a product. A
    mask can hide a row of `b` from that sketch, so the layer itself never uses it.
    """

    def __init__(self, field: Graph, y: Var, implicit: bool):
        self._from_state = field.downstream([y])
        fed_back = field.outputs if implicit else _slopes_of_entries_read(field, y)
        feedback = field.cut(field.inputs, fed_back)
        self._fed_back = {var for eqn in feedback.eqns for var in eqn.outvars}
        layers = [eqn for eqn in feedback.eqns if eqn.primitive is core.primitives.dot_general_p]
        self._layer_weights = {var for eqn in layers for var in variables(eqn.invars[1:])}

    def __call__(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        if eqn.primitive is not core.primitives.dot_general_p:
            return None
        moving = [isinstance(atom, Var) and atom in self._from_state for atom in eqn.invars]
        (summed, batch), weights = eqn.params["dimension_numbers"], int(moving[0])
        shape = operands[weights].shape
        is_matrix = len(shape) == 2 and len(summed[0]) == 1 and not batch[0]
        if sum(moving) != 1 or not is_matrix or min(shape) < _LARGE_MATRIX:
            return None
        # A sketch of explicitly sharded weights would need shardings of its own.
        left, right = specs = [x.sharding.spec for x in types(eqn.invars)]
        if any(specs[weights]) or left[summed[0][0]] or right[summed[1][0]]:
            return None
        size = shape[summed[weights][0]]
        is_square = weights and shape == (size, size) and summed[0][0] == operands[0].ndim - 1
        is_fed_back = eqn.outvars[0] in self._fed_back
        repeats = not (is_fed_back or self._layer_weights.isdisjoint(variables(eqn.invars[1:])))
        is_small = known_or_large(operands[0].size) <= _LARGEST_ELEMENTWISE

        def exact(a: jax.Array, b: jax.Array) -> jax.Array:
            return eqn.primitive.bind(a, b, **eqn.params)

        def sketch(pair: list[jax.Array], gain: float) -> jax.Array:
            u = random_entries((size,), 0) * math.sqrt(gain / size)

            def along_u(i: int) -> jax.Array:
                return jnp.tensordot(pair[i], u.astype(pair[i].dtype), (summed[i], (0,)))

            if repeats and is_square and is_small and not eqn.params["out_sharding"]:
                (dtype,) = (x.dtype for x in types(eqn.outvars))
                diagonal = jnp.expand_dims(math.sqrt(gain) * along_u(1), range(pair[0].ndim - 1))
                return pair[0].astype(dtype) * diagonal.astype(dtype)
            return exact(*(jnp.expand_dims(along_u(i), summed[i]) for i in (0, 1)))

        def term(primals: list[jax.Array], i: int, tangent: jax.Array) -> jax.Array:
            pair = [primals[0], tangent] if i else [tangent, primals[1]]
            if i == weights:  # No gain, so that a wide layer does not mask a single parameter.
                return sketch(pair, 1)
            return exact(*pair) if is_fed_back else sketch(pair, size**0.5)

        def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            given = [(i, x) for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]
            first, *others = (term(primals, i, tangent) for i, tangent in given)
            return exact(*primals), sum(others, first)

        product = jax.custom_jvp(exact)
        product.defjvp(jvp, symbolic_zeros=True)
        return [product(*operands)]


def _slopes_of_entries_read(field: Graph, y: Var) -> list[Any]:
    """Returns the slopes of the leaves that the field reads, or all slopes if that is unclear.

    The state's leaves are slices of `y`, and the last equation concatenates their slopes.
    """
    readers = [eqn for eqn in field.eqns if any(atom is y for atom in eqn.invars)]
    joins = [eqn for eqn in field.eqns[-1:] if eqn.primitive is core.primitives.concatenate_p]
    sliced = all(eqn.primitive is core.primitives.slice_p for eqn in readers)
    if not (sliced and joins and joins[0].outvars[0] is field.outputs[0]):
        return list(field.outputs)
    read = [(eqn.params["start_indices"][0], eqn.params["limit_indices"][0]) for eqn in readers]
    parts = joins[0].invars
    edges = itertools.pairwise(
        itertools.accumulate((aval.size for aval in types(parts)), initial=0)
    )
    return [
        part
        for part, (start, end) in zip(parts, edges, strict=True)
        if any(first < end and start < limit for first, limit in read)
    ]
