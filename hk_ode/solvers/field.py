"""The pure function that a solver integrates."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from .._graph import Graph, types, variables

Mask = tuple[bool, ...]


class Field:
    """A graph of `(*consts, y, t)` in two parts.

    `prepare` does the work that depends on neither `y` nor `t`, such as drawing noise or projecting
    a context, once for a solve. `rate` does the rest at every stage.
    """

    def __init__(self, graph: Graph):
        self.graph = graph
        self._before, self._during = graph.split(graph.inputs[-2:])

    @classmethod
    def of(cls, graph: Graph, consts: Sequence[Any]) -> tuple["Field", list[Any]]:
        """The field of a traced function of `(y, t)`, and those of its constants that it uses."""
        graph = graph.cut(graph.inputs, graph.outputs, effects=True)
        read = {var for eqn in graph.eqns for var in variables(eqn.invars)}
        read.update(variables(graph.outputs))
        used = [var in read for var in graph.inputs[:-2]]
        inputs = [*compress(graph.inputs, used), *graph.inputs[-2:]]
        return cls(graph.cut(inputs, graph.outputs, effects=True)), list(compress(consts, used))

    def prepare(self, consts: Sequence[Any]) -> list[Any]:
        return self._before(*consts)

    def rate(self, prepared: Sequence[Any], y: jax.Array, t: jax.Array) -> jax.Array:
        return self._during(*prepared, y, t)[0]

    def depending_on(self, consts: Mask) -> Mask:
        """Which prepared values depend on the chosen constants."""
        reached = self._before.downstream(compress(self._before.inputs, consts))
        return tuple(var in reached for var in self._before.outputs)

    def perturbed_by(self, consts: Mask) -> Mask:
        """Which prepared values have a derivative with respect to the chosen constants."""
        inexact = (jnp.issubdtype(x.dtype, jnp.inexact) for x in types(self._before.outputs))
        return tuple(a and b for a, b in zip(self.depending_on(consts), inexact, strict=True))

    @property
    def reads_time(self) -> bool:
        reached = self._during.downstream(self._during.inputs[-1:])
        return not reached.isdisjoint(variables(self._during.outputs))

    @property
    def largest_array(self) -> int:
        """The most elements in an array that `rate` computes from the state."""
        return max(x.size for x in types(self._during.downstream(self._during.inputs[-2:-1])))


def merge(mask: Mask, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with the values of `chosen` in the places that `mask` marks."""
    values = iter(chosen)
    return [next(values) if flag else other for flag, other in zip(mask, others, strict=True)]


class Prepared:
    """The prepared values of a solve, set up to differentiate by the perturbed constants alone."""

    def __init__(
        self, field: Field, prepare: Callable[..., list[Any]], consts: Sequence[Any], moving: Mask
    ):
        self._mask = field.perturbed_by(moving)

        def run(chosen: list[Any]) -> tuple[list[Any], list[Any]]:
            values = prepare(merge(moving, chosen, consts))
            return list(compress(values, self._mask)), values

        self.moving, self._pull, self.values = jax.vjp(
            run, list(compress(consts, moving)), has_aux=True
        )

    def replace(self, moving: Sequence[Any]) -> list[Any]:
        return merge(self._mask, moving, self.values)

    def zero_sums(self) -> list[jax.Array]:
        """Accumulators for the cotangents of `moving`, in float32 or better."""
        return [jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)) for x in self.moving]

    def pull_back(self, sums: Sequence[jax.Array]) -> list[jax.Array]:
        """The cotangents of the perturbed constants."""
        return self._pull([s.astype(x.dtype) for s, x in zip(sums, self.moving, strict=True)])[0]
