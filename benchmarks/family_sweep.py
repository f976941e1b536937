"""Compares solvers with the float64 reference on the problems of one family."""

import functools
import hashlib
import inspect
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import piecewise
import report
import scoring
from families import Family
from jax.flatten_util import ravel_pytree
from random_problems import Problem, with_gradient
from scoring import WRONG, distance, outcome, summary

TOLERANCE = 1e-6  # The default in float32.


class Reference(NamedTuple):
    """An exact result. Its values are divided by their sizes, and its gradient is multiplied."""

    values: Any
    gradient: Any
    sizes: Any  # They are shaped like `(y0, params)`, and are 1 unless the family has units.
    condition: float  # The result moves by this many tolerances when the inputs move by one.
    disagreement: float  # Solves at two tolerances differ by this many tolerances.


def reference(solver: piecewise.Piecewise, problem: Problem, has_units: bool) -> Reference:
    flat, unravel = ravel_pytree((problem.y0, problem.params))
    inputs, n = np.asarray(flat), solver.entries
    sizes, least = np.ones(inputs.size), np.ones(n)
    if has_units:  # A rough solve, with relative control of the state alone, finds the sizes.
        rough: Any = np.append(np.full(n, 1e-40), np.full(n * inputs.size, np.inf))
        sizes = np.append(solver.solve(inputs, problem.t, 1e-6, rough)[1], np.abs(inputs[n:]))
        least = np.where(inputs[:n] == 0, sizes[:n], np.abs(inputs[:n]))
    scales: Any = np.append(least, sizes[:n] / sizes[:, None])

    def solve(inputs: Any, rtol: float) -> Any:
        z = solver.solve(inputs, problem.t, rtol, rtol * scales)[0] / sizes[:n]
        gradient = sizes * np.einsum("tin,tn->i", z[:, 1:], problem.weights.reshape(-1, n))
        return z[:, 0].reshape(problem.weights.shape), jax.device_get(unravel(gradient))

    moves = TOLERANCE * np.random.default_rng(0).choice([-1, 1], inputs.size)
    coarse, exact = solve(inputs, 1e-9), solve(inputs, 1e-11)
    if not distance(coarse, exact, TOLERANCE) < 1:
        coarse, exact = exact, solve(inputs, 1e-13)
    disagreement = distance(coarse, exact, TOLERANCE)
    condition = distance(solve(inputs * (1 + moves), 1e-9), exact, TOLERANCE)
    if not (disagreement < 1 or condition > WRONG):
        raise RuntimeError(f"The reference disagrees with itself by {disagreement} tolerances.")
    return Reference(
        exact[0], exact[1], jax.device_get(unravel(jnp.asarray(sizes))), condition, disagreement
    )


@jax.enable_x64()
def references(family: Family, problems: list[Problem]) -> list[Reference]:
    """The references are kept in the user's cache, under a hash of all that they depend on."""
    problems = jax.tree.map(np.float64, problems)
    inputs, unravel = ravel_pytree((problems[0].y0, problems[0].params))
    shape, entries = problems[0].y0.shape, problems[0].y0.size

    def field(xp: Any, y: Any, t: Any, inputs: Any) -> jax.Array:
        return family.field(xp, y.reshape(shape), t, **unravel(inputs)[1]).ravel()

    program = jax.jit(functools.partial(field, piecewise.PLAIN)).lower(
        inputs[:entries], 0.0, inputs
    )
    sources = [inspect.getsource(code) for code in (piecewise, reference, scoring.distance)]
    key = hashlib.sha256(repr((program.as_text(), sources, family.has_units, TOLERANCE)).encode())
    key.update(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(problems)))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "hk_ode" / "references" / key.hexdigest()
    if not path.exists():
        solver = piecewise.Piecewise(field, entries, family.is_stiff)
        found = [reference(solver, problem, family.has_units) for problem in problems]
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(pickle.dumps(found))
        unfinished.replace(path)
    return pickle.loads(path.read_bytes())


def sweep(
    family: Family, count: int, seed: int, solvers: Mapping[str, Callable[..., jax.Array]]
) -> list[dict[str, Any]]:
    """Each solver's errors on `count` problems. A solver returns the states at `t[1:]`."""
    problems = list(family.problems(count, seed))
    exact = references(family, problems)

    def field(y: jax.Array, t: jax.Array, params: Any) -> jax.Array:
        return family.field(piecewise.PLAIN, y, t, **params)

    def value_error(solve: Any, problem: Problem, exact: Reference) -> float:
        values = np.asarray(solve(problem.y0, problem.t, problem.params))
        return distance(values / exact.sizes[0], exact.values, TOLERANCE)

    def gradient_error(solve: Any, problem: Problem, exact: Reference) -> float:
        _, gradient = solve(problem._replace(weights=np.float32(problem.weights / exact.sizes[0])))
        return distance(jax.tree.map(np.multiply, gradient, exact.sizes), exact.gradient, TOLERANCE)

    results = []
    for name, odeint in solvers.items():
        rows = [
            {"kind": family.name, "number": i, "solver": name, "condition": exact[i].condition}
            for i in range(count)
        ]
        for part, error, solve in [
            ("value", value_error, jax.jit(functools.partial(odeint, field))),
            ("gradient", gradient_error, with_gradient(odeint, field)),
        ]:
            for row, problem, right in zip(rows, problems, exact, strict=True):
                try:
                    row[part] = error(solve, problem, right)
                except Exception as refusal:  # Whatever a solver raises is an open failure.
                    row |= {part: np.nan, "error": repr(refusal)}
        results += rows
    jax.clear_caches()
    return results


def describe(results: list[dict[str, Any]]) -> str:
    """A table of one family's well-conditioned problems, and a line for each that is not right."""
    kept = [row for row in results if row["condition"] <= WRONG]
    excluded = len({row["number"] for row in results if row["condition"] > WRONG})
    title = f"{results[0]['kind']} ({excluded} excluded as ill-conditioned)"
    misses = [
        "- {solver}, problem {number}: value {value:.3g}, gradient {gradient:.3g}, "
        "condition {condition:.3g} {note:.200}\n".format(**row, note=row.get("error", ""))
        for row in kept
        if outcome(row) != "right"
    ]
    return report.markdown({title: summary(kept)["well-conditioned"]}) + "\n" + "".join(misses)
