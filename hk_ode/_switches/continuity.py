"""Distinguishes kinks from switches: `where(x > 0, x, 0.1 * x)` compares, but is continuous.

The jump in a comparison's result is followed through the elementwise operations that use it. The
comparison is a kink if the jump vanishes on every path before any other operation reads it. Each
operation on the way is written as a scalar formula, whose *leaves* are the results of other
operations. The formula is evaluated in NumPy on both sides of the comparison's roots, with random
values for the leaves. A doubtful case is classified as a switch, which is the safe choice.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._jax.graph import Var, type_of, variables
from .inlining import Eqn, FlatGraph, is_real

_IDENTITIES = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("copy", "name", "pvary", "sharding_constraint", "stop_gradient"),
)
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_IDENTITIES, lambda x: x),
    **{name: getattr(np, name) for name in ("abs", "cbrt", "ceil", "cos", "cosh", "exp", "exp2")},
    **{name: getattr(np, name) for name in ("expm1", "floor", "log", "log1p", "round", "sign")},
    **{name: getattr(np, name) for name in ("sin", "sinh", "sqrt", "square", "tan", "tanh")},
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "neg": np.negative},
    **{"mul": np.multiply, "div": np.divide, "pow": np.power, "integer_pow": np.power},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "is_finite": np.isfinite, "atan": np.arctan},
    **{"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not},
    **{"max": np.maximum, "min": np.minimum, "to_integer": np.trunc, "to_bool": lambda x: x != 0},
    **{"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)},
    "rsqrt": lambda x: x**-0.5,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}
_CAN_CANCEL = ("select_n", "mul", "div", "add", "add_any", "sub", "max", "min")

_MAX_DEPTH = 100  # A value more than this many operations back is treated as a leaf.
_NEAR = 1e-13  # The relative distance from a root at which a one-sided limit is evaluated.
_SAMPLES = 48
_SIZES = np.outer(10.0 ** np.arange(-12, 12), [1.1, 1.9, 3.3, 5.9]).ravel()
_GRID = np.concatenate([-_SIZES[::-1], _SIZES])  # The grid on which roots are bracketed.

# One entry for each axis that is longer than 1. Equal labels mean the same position along them.
Labels = tuple[Any, ...]


class _Line(NamedTuple):
    name: str  # The name of an operation, or the kind of a leaf.
    operands: tuple[int, ...] = ()  # The indices of earlier lines.
    value: float = 0.0  # The value, if the line is a literal.


Formula = tuple[_Line, ...]


def is_kink(flat: FlatGraph, test: Eqn, later: Sequence[Eqn]) -> bool:
    """Whether the graph's results are continuous where `test` jumps.

    `later` holds the equations after `test`, which may read its result.
    """
    (outcome,) = test.outvars
    labels = tuple(range(len(_long_axes(outcome))))
    jumping: dict[Var, Labels] = {outcome: labels}
    eps = min(float(jnp.finfo(type_of(test.invars[0]).dtype).eps), 2.0**-23)
    for eqn in later:
        name = eqn.primitive.name
        if jumping.keys().isdisjoint(variables(eqn.invars)) or name == "stop_gradient":
            continue
        if (own := _labels_of_result(eqn, jumping)) is None:
            return False
        (result,) = eqn.outvars
        if name in _CAN_CANCEL and is_real(result):
            entry = result, tuple(-1 - i if x is None else x for i, x in enumerate(own))
            # Usually the origin of the compared values is irrelevant, so try them as leaves first.
            writers = (
                _FormulaWriter(flat, set(variables(test.invars)) & flat.moving),
                _FormulaWriter(flat, set()),
            )
            formulas = (writer.formula((outcome, labels), entry) for writer in writers)
            if any(_is_continuous(*formula, eps, flat.reads_state(test)) for formula in formulas):
                continue
        jumping[result] = own
    return jumping.keys().isdisjoint(variables(flat.outputs))


def _long_axes(atom: Any) -> list[int]:
    return [axis for axis, size in enumerate(type_of(atom).shape) if size != 1]


def operand_axes(eqn: Eqn) -> list[list[int]] | None:
    """For an elementwise `eqn`, maps each operand's axes of size other than 1 to the result's."""
    name = _operation(eqn)
    if name is None:
        return None
    (result,), first = eqn.outvars, eqn.invars[0]
    own = _long_axes(result)
    if name in ("reshape", "squeeze"):
        sizes = [[type_of(x).shape[axis] for axis in _long_axes(x)] for x in (first, result)]
        permutes = name == "reshape" and eqn.params["dimensions"] is not None
        return [list(range(len(own)))] if sizes[0] == sizes[1] and not permutes else None
    if name == "broadcast_in_dim":
        places = eqn.params["broadcast_dimensions"]
    elif name == "transpose":
        places = np.argsort(eqn.params["permutation"])
    else:
        places = range(type_of(result).ndim)
    return [[own.index(places[axis]) for axis in _long_axes(atom)] for atom in eqn.invars]


def _operation(eqn: Eqn) -> str | None:
    """Returns the key in `_IN_NUMPY` of the operation that `eqn` performs, if there is one."""
    name = eqn.primitive.name
    if name not in _IN_NUMPY and name != "convert_element_type":
        return None
    dtypes = [type_of(atom).dtype for atom in (*eqn.invars, *eqn.outvars)]
    kinds = jnp.bool_, jnp.integer, jnp.floating
    if not all(any(jnp.issubdtype(dtype, kind) for kind in kinds) for dtype in dtypes):
        return None
    is_integer = jnp.issubdtype(dtypes[-1], jnp.integer)
    if name == "convert_element_type":
        return "to_bool" if dtypes[-1] == np.bool_ else "to_integer" if is_integer else "copy"
    return None if is_integer and name in ("div", "and", "or", "xor", "not") else name


def _labels_of_result(eqn: Eqn, jumping: dict[Var, Labels]) -> Labels | None:
    """Returns the result's labels if each entry reads one entry of the comparison, else `None`."""
    if (axes := operand_axes(eqn)) is None:
        return None
    found = set()
    for atom, places in zip(eqn.invars, axes, strict=True):
        if isinstance(atom, Var) and atom in jumping:
            labels = dict(zip(places, jumping[atom], strict=True))
            found.add(tuple(map(labels.get, range(len(_long_axes(eqn.outvars[0]))))))
    return found.pop() if len(found) == 1 else None


class _FormulaWriter:
    """Builds the formula of one entry of an array, without expanding the variables in `leaves`."""

    def __init__(self, flat: FlatGraph, leaves: set[Var]):
        self.flat, self.leaves, self.lines = flat, leaves, list[_Line]()
        self._numbers: dict[tuple[Var, Labels], int] = {}

    def formula(self, test: tuple[Var, Labels], entry: tuple[Var, Labels]) -> tuple[Formula, int]:
        """Returns the formula of `entry`, and the number of leading lines that compute `test`."""
        count = self.write(*test) + 1
        self.write(*entry)
        return tuple(self.lines), count

    def write(self, atom: Any, labels: Labels, depth: int = 0) -> int:
        """Returns the index of the line that computes the entry of `atom` at `labels`."""
        if not isinstance(atom, Var):
            if np.size(atom.val) != 1:
                return self._line("fixed")
            return self._line("literal", value=np.asarray(atom.val, float).item())
        if (atom, labels) not in self._numbers:
            self._numbers[atom, labels] = self._define(atom, labels, depth + 1)
        return self._numbers[atom, labels]

    def _define(self, var: Var, labels: Labels, depth: int) -> int:
        is_leaf = var in self.leaves or depth > _MAX_DEPTH
        if var in self.flat.definitions and not is_leaf:
            return self.write(self.flat.definitions[var], labels, depth)
        eqn = self.flat.producers.get(var)
        if is_leaf or eqn is None or (axes := operand_axes(eqn)) is None:
            kind = "moving" if var in self.flat.moving else "fixed"
            return self._line(kind if is_real(var) else "flag")
        operands = [
            self.write(atom, tuple(labels[axis] for axis in places), depth)
            for atom, places in zip(eqn.invars, axes, strict=True)
        ]
        if eqn.primitive.name == "integer_pow":
            operands.append(self._line("literal", value=eqn.params["y"]))
        return self._line(str(_operation(eqn)), tuple(operands))

    def _line(self, name: str, operands: tuple[int, ...] = (), value: float = 0.0) -> int:
        self.lines.append(_Line(name, operands, value))
        return len(self.lines) - 1


class _Points(NamedTuple):
    """Evaluation points. Each takes its leaves from one random sample, but sets `leaf` to `x`."""

    sample: np.ndarray
    leaf: np.ndarray
    x: np.ndarray


@functools.cache
def _random_leaf(number: int) -> np.ndarray:
    """Returns random values for a leaf.

    About half have magnitudes near 1, as most constants do. The rest span many orders of magnitude.
    """
    random = np.random.default_rng(number)
    decades = random.uniform(-1, 1, _SAMPLES) * random.choice([1, 6], _SAMPLES)
    return random.choice([-1, 1], _SAMPLES) * 10**decades


def _evaluate(formula: Formula, at: _Points, inverted: int | None = None) -> np.ndarray:
    """Evaluates the last line. Line `inverted`, a comparison or a sign, has its result flipped."""
    values: list[Any] = []
    with np.errstate(all="ignore"):
        for number, (name, operands, value) in enumerate(formula):
            if operands:
                x = np.asarray(_IN_NUMPY[name](*(values[i] for i in operands)), float)
            elif name == "literal":
                x = np.asarray(value, float)
            else:
                x = _random_leaf(number)[at.sample]
                x = (x > 0) * 1.0 if name == "flag" else np.where(at.leaf == number, at.x, x)
            values.append(x if number != inverted else -x if name == "sign" else 1 - x)
    return np.broadcast_to(values[-1], at.x.shape)


@functools.lru_cache(maxsize=256)
def _roots(test: Formula) -> tuple[_Points, np.ndarray]:
    """Returns points at which the result of `test` changes, and distances that bracket each."""
    moving = [number for number, line in enumerate(test) if line.name == "moving"] or [-1]
    count = max(_SAMPLES, 4 * len(moving))
    sample, leaf = np.arange(count) % _SAMPLES, np.resize(moving, count)
    grid = np.broadcast_to(_GRID, (count, len(_GRID)))
    answers = _evaluate(test, _Points(sample[:, None], leaf[:, None], grid))
    rows, columns = np.nonzero(np.abs(np.diff(answers)) > 0)
    low, high = _GRID[columns], _GRID[columns + 1]
    at = _Points(sample[rows], leaf[rows], low)
    for _ in range(64 if len(rows) else 0):
        middle = (low + high) / 2
        same = _evaluate(test, at._replace(x=middle)) == answers[rows, columns]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return at._replace(x=low), np.maximum(2 * (high - low), _NEAR * np.abs(low))


@functools.lru_cache(maxsize=1024)
def _is_continuous(formula: Formula, count: int, eps: float, of_state: bool) -> bool:
    """Whether `formula` is continuous at the roots of the test in its first `count` lines.

    Constants are rounded, so the pieces need not meet exactly. They count as meeting if the gap is
    smaller than the change of a piece within a few rounding errors of the root.
    """
    roots, distance = _roots(formula[:count])
    if not len(distance):
        return False
    sides, growth = np.array([-1.0, 1.0])[:, None, None], max(8 * eps / _NEAR, 1e3) ** (1 / 3)
    steps = sides * growth ** np.arange(4)[None, :, None]
    values = _evaluate(formula, roots._replace(x=roots.x + steps * distance))
    # With several leaves, whose true values may be tiny, a gap is not attributed to rounding.
    is_scalar = sum(line.name in ("moving", "fixed", "flag") for line in formula) == 1
    with np.errstate(all="ignore"):
        left, right = values[:, 0]
        change = np.fmax.reduce(np.abs(values - values[:, :1]), (0, 1))
        allowed = change / 2 + max(eps * is_scalar, 1e-12) * np.abs(left) + 1e-300
        meet = np.isfinite(left - right) & (np.abs(left - right) <= allowed)
        # No solution crosses a pole, such as the pole in the derivative of log |x|.
        is_pole = (np.abs(values[:, :-1]) > growth / 4 * np.abs(values[:, 1:])).all(1).any(0)
    undefined = ~np.isfinite(left) & ~np.isfinite(right) & (left != -right)

    # With one root and one leaf, nothing is left to chance. A test of the time is cheap to locate,
    # and must be located to find a steady state, so it stays a switch even if it has no effect.
    if of_state and is_scalar and not any(line.operands for line in formula[: count - 1]):
        return bool((meet | is_pole | undefined).all())
    # Another condition may mask the jump in every sample, so require that the test has an effect.
    reach = sides * np.array([1e-5, 0.1, 100])[None, :, None] * np.maximum(np.abs(roots.x), 1)
    away = roots._replace(x=roots.x + reach)
    plain, inverted = _evaluate(formula, away), _evaluate(formula, away, count - 1)
    matters = (np.isfinite(plain) & (plain != inverted)).any()
    return bool(matters and (meet | is_pole | undefined).all())
