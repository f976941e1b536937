"""Compares hk_ode with its peers at equal accuracy. The method is in docs/performance.md.

Run it with nothing else on the machine. JAX_PLATFORMS chooses the back end.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import comparisons
import jax
import libraries
import report
import studies
import switch_workload
from cnf_workload import make_inputs, trained_weights

from hk_ode_pointflow.cores import usable_cores

STUDIES = "defaults", "compile", "leaves", "overhead", "auto", "growth", "second_order", "switches"
PARTS = (*comparisons.NAMES, *STUDIES)
CORES = usable_cores()

Results = tuple[list[dict[str, Any]], list[dict[str, Any]]]  # A table, and the settings tried.

# Compiled programs cannot leave their process.
_tuned: dict[str, comparisons.Comparison | studies.Defaults] = {}


def versions(args: argparse.Namespace) -> list[libraries.Ours]:
    other = [libraries.other_version(args.against)] if args.against else []
    return [libraries.DEFAULT, *other, *([] if args.quick else [libraries.LIKE_PEERS])]


def tune(part: str, args: argparse.Namespace) -> None:
    print(part, file=sys.stderr)
    if part in comparisons.NAMES:
        options = {"peers": not args.no_peers, "quick": args.quick, "at_once": args.parallel}
        _tuned[part] = comparisons.Comparison(part, args.out, versions(args), **options)
    elif part == "defaults":
        ours = [who for who in versions(args) if not who.options]
        _tuned[part] = studies.Defaults(args.out, ours, not args.no_peers, args.parallel)
    if part in _tuned:
        _tuned[part].tune()


def measure(part: str, args: argparse.Namespace) -> Results:
    rounds = 3
    if part in _tuned:
        return _tuned.pop(part).results(rounds)
    if part in ("overhead", "second_order"):
        return list(getattr(studies, part)(rounds)), []
    if part == "switches":
        return list(switch_workload.switches(rounds)), []
    ours = [who for who in versions(args) if not who.options]
    if part == "leaves":
        return list(studies.many_leaves(ours)), []
    small = comparisons.WORKLOADS["small"]
    params = trained_weights(small, args.out)
    if part in ("auto", "growth"):
        return list(getattr(studies, part)(params, rounds)), []
    given = small, params, make_inputs(small)
    families = [family for who in versions(args) for family in libraries.ours(who, *given)]
    families += [] if args.no_peers else libraries.peers(*given)
    families = [f for f in families if f.settings in ("Adams", *["Tsit5"] * (not args.quick))]
    return list(studies.compile_times(families, 7 * rounds)), []


def in_turn(parts: list[str], args: argparse.Namespace) -> Iterator[Results]:
    for part in parts:
        tune(part, args)
        yield measure(part, args)


def in_parallel(parts: list[str], args: argparse.Namespace) -> Iterator[Results]:
    """Each part is tuned in a process of its own. Once all are, one after another is timed."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {
            part: stack.enter_context(ProcessPoolExecutor(1, spawn, set_up)) for part in parts
        }
        for tuning in [worker.submit(tune, part, args) for part, worker in workers.items()]:
            tuning.result()
        for part, worker in workers.items():
            yield worker.submit(measure, part, args).result()


def set_up() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    jax.config.update("jax_num_cpu_devices", CORES)


def machine() -> dict[str, Any]:
    installed = {
        name: metadata.version(name)
        if libraries.installed(name)
        else "missing: see the bench extra"
        for name in ("jax", "diffrax", "torch", "torchdiffeq")
    }
    return {
        "devices": f"{jax.device_count()} {jax.devices()[0].device_kind}",
        "cores": CORES,
    } | installed


def parse(flags: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="all unless given")
    parser.add_argument("--quick", action="store_true", help="fewer workloads and solvers")
    parser.add_argument("--no-peers", action="store_true", help="run hk_ode alone")
    parser.add_argument(
        "--against", type=Path, help="a checkout of another version, to compare with"
    )
    parser.add_argument(
        "--parallel", action="store_true", help="compile on all cores first; for an accelerator"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="also keeps the weights")
    args = parser.parse_args(flags)
    if args.against and not (args.against / "hk_ode" / "__init__.py").is_file():
        parser.error(
            f"{args.against} holds no hk_ode. Make one with git worktree add FOLDER COMMIT."
        )
    return args


def run(args: argparse.Namespace) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    parts = list(dict.fromkeys(args.parts or (("lanes", "small", "tiny") if args.quick else PARTS)))
    tables: report.Tables = {"machine": [machine()]}
    sweeps: report.Tables = {}
    print(report.markdown(tables), file=sys.stderr)
    results = (in_parallel if args.parallel else in_turn)(parts, args)
    for part, (table, tried) in zip(parts, results, strict=True):
        tables[part] = table
        if tried:
            sweeps[part] = tried
        report.write(args.out, tables, sweeps)
    print(report.markdown(tables))


if __name__ == "__main__":
    set_up()
    run(parse())
