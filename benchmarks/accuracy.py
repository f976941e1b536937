"""How often each solver is right, fails openly, or is silently wrong, on random problems.

This is the development sweep, on which the solvers are tuned; `held_out.py` is the other one.
The method is in docs/accuracy.md. Nothing here is timed.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import family_sweep
import jax
import numpy as np
import report
from development_families import FAMILIES
from libraries import diffrax_odeint, installed, our_odeint, stock_odeint
from random_problems import FIELDS, Problem, fixed_dop853, problems, with_gradient
from scoring import distance, summary

import hk_ode

COUNTS = {1: 64, 100: 36, 10_000: 4}  # Of each kind of problem, by its rows.
DRAWS = 16  # Of each family with switches, kinks, units or long runs.
TOLERANCES = (1e-4, 1e-5, 1e-6)

SOLVERS = {
    "Auto": hk_ode.Auto(),
    "Rodas5P": hk_ode.Rodas5P(),
    "Dopri5": hk_ode.Dopri5(),
    "Tsit5": hk_ode.Tsit5(),
    "Bosh3": hk_ode.Bosh3(),
    "Dopri8": hk_ode.Dopri8(),
    "Adams": hk_ode.Adams(),
    "Dopri5, rms, gradient not controlled": hk_ode.Dopri5(norm="rms", control_gradient=False),
    "JaxDopri5": hk_ode.JaxDopri5(),
    "default": None,
}
CONTESTANTS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(our_odeint, solver) for name, solver in SOLVERS.items()},
    # It gets a step limit, without which it never returns on some contracting problems.
    "JAX's odeint": functools.partial(stock_odeint, mxstep=4096),
    "diffrax Dopri5": functools.partial(diffrax_odeint, "Dopri5", False),
}


def reference(solve: Any, steps: int, problem: Problem, tolerance: float) -> tuple[Any, float]:
    """The float64 result, and by how many tolerances it moves when the inputs move by one."""
    rng = np.random.default_rng(0)
    problem = jax.tree.map(np.float64, problem)
    y0, params = jax.tree.map(
        lambda x: x * (1 + tolerance * rng.choice([-1, 1], x.shape)), (problem.y0, problem.params)
    )
    counts = np.arange(steps + 1)
    with jax.enable_x64():
        exact, coarse, moved = (
            jax.device_get(solve(problem, grid / steps))
            for problem, grid in [
                (problem, counts),
                (problem, counts // 2 * 2),
                (problem._replace(y0=y0, params=params), counts),
            ]
        )
    # Halving the steps of a method of order 8 divides its error by 256.
    if not distance(coarse, exact, tolerance) < 256:
        raise RuntimeError(f"The reference is not within one tolerance in {steps} steps.")
    return exact, distance(moved, exact, tolerance)


def sweep(kind: str, rows: int, count: int, names: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Each library's errors on the first `count` problems of a kind and size."""
    field, steps = FIELDS[kind], 16 if kind == "neural" else 96
    # A tolerance is part of a compiled program, so kinds and sizes share out the three.
    tolerance = TOLERANCES[(list(FIELDS).index(kind) + list(COUNTS).index(rows)) % 3]
    exactly = with_gradient(fixed_dop853, field)
    solvers = {n: with_gradient(functools.partial(CONTESTANTS[n], tolerance), field) for n in names}
    for number, problem in enumerate(problems(kind, rows, count)):
        (ys, gradient), condition = reference(exactly, steps, problem, tolerance)
        case = {"kind": kind, "rows": rows, "number": number, "tolerance": tolerance}
        for name, solve in solvers.items():
            try:
                result = jax.device_get(solve(problem))
                errors = (
                    distance(result[0], ys, tolerance),
                    distance(result[1], gradient, tolerance),
                )
            # diffrax raises at a failure, and Rodas5P refuses a large state.
            except (jax.errors.JaxRuntimeError, ValueError):
                errors = np.nan, np.nan
            yield (
                case
                | {"condition": condition, "solver": name}
                | dict(zip(("value", "gradient"), errors, strict=True))
            )


def sweep_family(kind: str, count: int, names: Iterable[str]) -> list[dict[str, Any]]:
    """Each library's errors on a family, at our default tolerances."""
    solvers = {
        name: functools.partial(
            CONTESTANTS[name], None if name in SOLVERS else family_sweep.TOLERANCE
        )
        for name in names
    }
    return family_sweep.sweep(FAMILIES[kind], count, 0, solvers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = [*FIELDS, *FAMILIES]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--solvers", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    names = [name for name in args.solvers if "diffrax" not in name or installed("diffrax")]
    results = []
    for kind in args.kinds:
        if kind in FAMILIES:
            found = sweep_family(kind, DRAWS, names)
            print(family_sweep.describe(found), file=sys.stderr, flush=True)
            results += found
            continue
        for rows, count in COUNTS.items():
            print(f"{kind}, {rows} rows", file=sys.stderr)
            results += list(sweep(kind, rows, count, names))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "accuracy.json").write_text(json.dumps(results))
    print(report.markdown(summary(results)))


if __name__ == "__main__":
    main()
