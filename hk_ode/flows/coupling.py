"""Rejects a field that couples rows, because a row then has no log-density of its own.

The check reads the field's jaxpr and no values, so it works under `jit` and for any weights. It
tracks a row axis through each operation. If it loses track of that axis, it accepts the field.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util


class _Rows(NamedTuple):
    """Entry `i` along `axis` depends only on the row `first + i // stride % count`."""

    axis: int | None  # `None` if all entries depend on the same single row.
    count: Any  # type: ignore[assignment]
    first: Any = 0
    stride: Any = 1


class _Mixed(NamedTuple):
    """An entry depends on several rows, and `eqn` is the equation that first mixed them."""

    eqn: core.JaxprEqn


_UNTRACKED = "untracked"
# How a value depends on the rows. It is `None` if it does not.
_Dependence = _Rows | _Mixed | str | None

_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin")
# A loop whose condition reads the error of all rows, or a test that all rows are finite, does not
# make one row's result depend on another's.
_HARMLESS = ("while", "reduce_and", "reduce_or")


def refuse_coupled_rows(field: Callable[[jax.Array], Any], y: jax.Array, event_ndims: int) -> None:
    """Raises a `ValueError` if `field` couples rows. `field` is traced, so it must be pure."""
    rows = y.shape[: y.ndim - event_ndims]
    axes = [axis for axis, count in enumerate(rows) if count not in (0, 1)]
    jaxpr = jax.make_jaxpr(field)(y).jaxpr if axes else None
    for axis in axes:
        own = _Rows(axis, rows[axis])
        (found,) = _through(jaxpr, [own])
        if found in (None, _UNTRACKED, own):
            continue
        place = isinstance(found, _Mixed) and source_info_util.summarize(found.eqn.source_info)
        raise ValueError(
            f"The field couples the rows of y along axis {axis} of {y.shape}"
            f"{f', at {place}' if place else ''}, so a row has no density of its own. With "
            f"event_ndims={event_ndims}, the rows are {rows}. Make all coupled axes part of the "
            "event, as event_ndims=2 does for attention between points and event_ndims=3 for a "
            "convolution. Avoid layers that compute batch statistics: for example, replace "
            "hk.BatchNorm with hk.LayerNorm."
        )


def _through(jaxpr: Any, inputs: Sequence[_Dependence]) -> list[_Dependence]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[_Dependence]:
        return [known.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        if any(operands := read(eqn.invars)):
            known.update(zip(eqn.outvars, _results(eqn, operands), strict=True))
    return read(jaxpr.outvars)


def _results(eqn: core.JaxprEqn, operands: list[_Dependence]) -> Sequence[_Dependence]:
    name, bodies = eqn.primitive.name, list(core.jaxprs_in_params(eqn.params))
    if name in _HARMLESS or eqn.params.get("name") == "placeholder_row":
        return [_UNTRACKED] * len(eqn.outvars)
    if name == "scan":
        return _scanned(eqn, operands)
    if name == "cond":
        branches = [_through(body, operands[1:]) for body in bodies]
        return [_joined(eqn, results) for results in zip(*branches, strict=True)]
    if len(bodies) == 1 and _shapes(bodies[0].invars) == _shapes(eqn.invars):
        return _through(bodies[0], operands)
    if name == "concatenate" and (whole := _concatenated(eqn, operands)):
        return [whole]

    def result(index: int) -> _Dependence:
        moved = [
            _moved(eqn, i, x, index) if isinstance(x, _Rows) else x for i, x in enumerate(operands)
        ]
        return _joined(eqn, moved)

    return [result(index) for index in range(len(eqn.outvars))]


def _shapes(atoms: Sequence[Any]) -> list[Any]:
    return [getattr(atom.aval, "shape", ()) for atom in atoms]


def _joined(eqn: core.JaxprEqn, parts: Sequence[_Dependence]) -> _Dependence:
    """Returns the dependence of a value that combines `parts` elementwise."""
    if mixed := [part for part in parts if isinstance(part, _Mixed)]:
        return mixed[0]
    if rows := [part for part in parts if isinstance(part, _Rows)]:
        return rows[0] if all(part == rows[0] for part in rows) else _Mixed(eqn)
    return _UNTRACKED if any(parts) else None


def _moved(eqn: core.JaxprEqn, operand: int, rows: _Rows, result: int) -> _Dependence:
    """Returns where the rows of one operand of `eqn` end up in one of its results."""
    name, params, axis = eqn.primitive.name, eqn.params, rows.axis
    old, new = _shapes(eqn.invars)[operand], _shapes(eqn.outvars)[result]
    if name.startswith(("scatter", "dynamic_update")) and operand:
        return _UNTRACKED
    if axis is None:
        return _UNTRACKED if name in ("concatenate", "stack", "pad") else rows

    def without(dropped: Sequence[int]) -> int:
        return axis - sum(other < axis for other in dropped)

    def shifted(by: Any) -> _Dependence:
        if rows.count != old[axis]:
            return _UNTRACKED
        return _Rows(None if new[axis] == 1 else axis, new[axis], rows.first + by)

    if name in _REDUCTIONS:
        mixes = axis in params["axes"]
        return _Mixed(eqn) if mixes else rows._replace(axis=without(params["axes"]))
    if name == "dot_general":
        contracted, batch = (pair[operand] for pair in params["dimension_numbers"])
        if axis in contracted:
            return _Mixed(eqn)
        if axis in batch:
            return rows._replace(axis=batch.index(axis))
        free = len(old) - len(contracted) - len(batch)
        before = len(new) - free if operand else len(batch)
        return rows._replace(axis=before + without([*contracted, *batch]))
    if name == "conv_general_dilated":
        image, kernel, out = params["dimension_numbers"]
        if operand or (axis == image[1] and params["feature_group_count"] != 1):
            return _UNTRACKED
        role = image.index(axis)
        if role and _shapes(eqn.invars)[1][kernel[role]] != 1:
            return _Mixed(eqn)
        return rows._replace(axis=out[role]) if new[out[role]] == old[axis] else _UNTRACKED
    if _acts_along(eqn, axis):
        return _Mixed(eqn)
    if name == "broadcast_in_dim":
        return rows._replace(axis=params["broadcast_dimensions"][axis])
    if name == "transpose":
        return rows._replace(axis=params["permutation"].index(axis))
    if name == "squeeze":
        return rows._replace(axis=without(params["dimensions"]))
    if name == "stack":
        return rows._replace(axis=axis + (axis >= params["axis"]))
    if name == "unstack" and axis != params["axis"]:
        return rows._replace(axis=without([params["axis"]]))
    if name == "reshape":
        return _reshaped(rows, old[axis + 1 :], new) if params["dimensions"] is None else _UNTRACKED
    if name == "gather":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        if operand or params["slice_sizes"][axis] != old[axis]:
            return _UNTRACKED
        return rows._replace(axis=numbers.offset_dims[without(dropped)])
    if name == "slice" and new[axis] != old[axis]:
        is_strided = params["strides"] is not None and params["strides"][axis] != 1
        return _UNTRACKED if is_strided else shifted(params["start_indices"][axis])
    if name == "pad" and any(config := params["padding_config"][axis]):
        return _UNTRACKED if config[2] else shifted(-config[0])
    is_plain = len(eqn.outvars) == 1 or name in ("split", "sort")
    return rows if is_plain and len(new) == len(old) and new[axis] == old[axis] else _UNTRACKED


def _acts_along(eqn: core.JaxprEqn, axis: int) -> bool:
    """Returns whether `eqn` keeps its operand's axes but mixes or reorders entries on `axis`."""
    name, params = eqn.primitive.name, eqn.params
    if name.startswith("cum"):
        return axis == params["axis"]
    if name == "fft":
        return axis >= len(_shapes(eqn.invars)[0]) - len(params["fft_lengths"])
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] != 1
    return (name == "sort" and axis == params["dimension"]) or (
        name == "rev" and axis in params["dimensions"]
    )


def _reshaped(rows: _Rows, after: tuple[int, ...], new: tuple[int, ...]) -> _Dependence:
    """Tracks rows through a reshape. `after` is the shape of the old axes after the row axis."""
    stride = rows.stride * math.prod(after)
    for axis, size in enumerate(new):
        inner = math.prod(new[axis + 1 :])
        if inner != 0 and stride % inner == 0 and size % (stride // inner * rows.count) == 0:
            return rows._replace(axis=axis, stride=stride // inner)
    return _UNTRACKED


def _concatenated(eqn: core.JaxprEqn, operands: list[_Dependence]) -> _Dependence:
    """Tracks a concatenation of ranges of rows. Returns `None` if `eqn` does something else."""
    axis, position, firsts, offsets = eqn.params["dimension"], 0, [], set()
    for part, shape in zip(operands, _shapes(eqn.invars), strict=True):
        if isinstance(part, _Rows) and part.axis in (axis, None) and part.count == shape[axis]:
            firsts.append(part.first)
            offsets.add(part.first - position)
        elif part:
            return None
        position += shape[axis]
    if len(offsets) == 1:
        return _Rows(axis, position, *offsets)
    is_reordered = all(operands) and len(set(firsts)) == len(firsts)
    return _Mixed(eqn) if is_reordered else _UNTRACKED


def _scanned(eqn: core.JaxprEqn, operands: list[_Dependence]) -> list[_Dependence]:
    body, params = eqn.params["jaxpr"], eqn.params
    if "ft_in" in params:
        consts, count, _ = map(len, params["ft_in"].unpack())
    else:  # JAX 0.10
        consts, count = params["num_consts"], params["num_carry"]
    fixed, carry, xs = operands[:consts], operands[consts:][:count], operands[consts + count :]

    def shifted(x: _Dependence, by: int) -> _Dependence:
        if not isinstance(x, _Rows) or x.axis is None:
            return x
        return x._replace(axis=x.axis + by) if x.axis + by >= 0 else _UNTRACKED

    # A scan over the rows mixes them in whatever it carries from one row to the next.
    over_rows = [_Mixed(eqn) if isinstance(x, _Rows) and x.axis == 0 else None for x in xs]
    carried = _through(body, [None] * (consts + count) + over_rows)[:count]
    slices = [shifted(x, -1) for x in xs]
    after = _through(body, [*fixed, *carry, *slices])[:count]
    carry = [_joined(eqn, parts) for parts in zip(carry, carried, after, strict=True)]
    results = _through(body, [*fixed, *carry, *slices])
    return [*results[:count], *(shifted(y, 1) for y in results[count:])]
