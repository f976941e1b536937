"""Finds which entries of a graph's arrays are zero, and which depend on given entries.

Both analyses track entries through operations that only rearrange them, and are conservative about
other operations.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._jax.graph import Graph, Var, type_of
from .continuity import operand_axes
from .inlining import Eqn


def reached(graph: Graph, sources: Mapping[Var, Any]) -> dict[Var, np.ndarray]:
    """Returns the non-empty masks of the entries that depend on the entries marked in `sources`."""
    masks = {
        var: np.broadcast_to(mask, type_of(var).shape)
        for var, mask in sources.items()
        if np.any(mask)
    }
    for eqn in graph.eqns:
        given = [masks.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]
        if all(mask is None for mask in given) or not sources.keys().isdisjoint(eqn.outvars):
            continue
        pairs = zip(given, eqn.invars, strict=True)
        operands = [np.broadcast_to(False, type_of(x).shape) if m is None else m for m, x in pairs]
        results: Any = _rearranged(eqn, operands)
        if results is None and operand_axes(eqn) is not None:
            results = [functools.reduce(np.logical_or, operands)]
        for var, mask in zip(eqn.outvars, results or [True] * len(eqn.outvars), strict=True):
            if np.any(mask):
                masks[var] = np.broadcast_to(mask, type_of(var).shape)
    return masks


def zeros(graph: Graph) -> np.ndarray:
    """Returns a mask of the entries of the graph's single result that are 0 for all inputs."""
    masks: dict[Var, Any] = {}

    def read(atom: Any) -> np.ndarray:
        mask = masks.get(atom, False) if isinstance(atom, Var) else np.asarray(atom.val) == 0
        return np.broadcast_to(mask, type_of(atom).shape)

    for eqn in graph.eqns:
        if any(not isinstance(atom, Var) or atom in masks for atom in eqn.invars):
            operands = list(map(read, eqn.invars))
            results = _rearranged(eqn, operands) or []
            if eqn.primitive.name in ("mul", "convert_element_type", "pvary"):
                results = [functools.reduce(np.logical_or, operands)]
            masks.update(zip(eqn.outvars, results, strict=False))
    return read(graph.outputs[0])


def _rearranged(eqn: Eqn, operands: list[np.ndarray]) -> list[np.ndarray] | None:
    """Applies `eqn` to masks if it only rearranges entries, and otherwise returns `None`."""
    name, params = eqn.primitive.name, eqn.params
    x, shape = operands[0], type_of(eqn.outvars[0]).shape if eqn.outvars else ()
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [x.reshape(shape)]
    if name == "transpose":
        return [x.transpose(params["permutation"])]
    if name == "broadcast_in_dim":
        new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
        return [np.broadcast_to(np.expand_dims(x, new), shape)]
    if name == "slice":
        strides = params["strides"] or [1] * x.ndim
        return [x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
    if name == "concatenate":
        return [np.concatenate(operands, params["dimension"])]
    if name == "stack":
        return [np.stack(operands, params["axis"])]
    if name == "split":
        return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
    if name == "unstack":
        return list(np.moveaxis(x, params["axis"], 0))
    return None
