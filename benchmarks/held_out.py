"""How often each solver is right with no options given, on problems that it was not tuned on.

The method is in docs/accuracy.md. Nothing here is timed.
"""

import argparse
import functools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import family_sweep
import report
from held_out_families import FAMILIES
from scoring import WRONG, summary

import hk_ode

SOLVERS = ("default", "Auto", "Dopri5", "Tsit5", "Bosh3", "Dopri8", "Adams", "Rodas5P")


def odeint(solver: str, field: Any, y0: Any, t: Any, params: Any) -> Any:
    options = {} if solver == "default" else {"solver": getattr(hk_ode, solver)()}
    return hk_ode.odeint(field, y0, t, params, **options)[1:]


def sweep(family: str, draws: int, seed: int, names: list[str]) -> list[dict[str, Any]]:
    solvers = {name: functools.partial(odeint, name) for name in names}
    return family_sweep.sweep(FAMILIES[family], draws, seed, solvers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--seed", type=int, default=0, help="Another seed draws other problems.")
    parser.add_argument("--draws", type=int, default=16, help="Number of problems per family.")
    parser.add_argument("--jobs", type=int, default=2, help="Number of processes.")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(sweep, f, args.draws, args.seed, args.solvers) for f in args.families]
        for job in as_completed(jobs):
            print(family_sweep.describe(job.result()), flush=True)
            results += job.result()
            (args.out / "held_out.json").write_text(json.dumps(results))
    kept = [row for row in results if row["condition"] <= WRONG]
    drawn, excluded = (n // len(args.solvers) for n in (len(results), len(results) - len(kept)))
    print(f"Of {drawn} problems, {excluded} were excluded as ill-conditioned.\n")
    print(report.markdown(summary(kept)))


if __name__ == "__main__":
    main()
