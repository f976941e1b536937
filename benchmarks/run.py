"""Races hk_ode against its peers at equal accuracy. The method is in docs/performance.md.

Run it with nothing else on the machine. JAX_PLATFORMS chooses the back end.
"""

import argparse
import functools
import math
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import contestants
import hybrid_work
import jax
import jax.numpy as jnp
import numpy as np
import report
import studies
import tiny_work
from cnf_work import Inputs, Work, make_inputs, peer_lane, trained_weights, whole
from measure import Family, Trial, attempt, interleave, sweep, winners

import hk_ode

WORKS = {
    "lanes": Work("lanes", 128, 256, None),
    "small": Work("small", 128, 8, 512),
    "paper": Work("paper", 512, 2, 2048, training_steps=250),
    "sampling": Work("sampling", 128, 16, 2048, sampling=True),
}
PARTS = (*WORKS, "tiny", *hybrid_work.WORKS, "overhead", "growth", "second_order")
PER_CORE = ", a device a core"


def reference(work: Work, params: Any, inputs: Inputs, folder: Path) -> Any:
    """The result in float64 at 1e-10, on the plain field. It is kept for later runs."""
    path = folder / f"reference-{work.name}-{work.training_steps}.npz"
    if not path.exists():
        solver = hk_ode.Tsit5(checkpoints=128, norm="rms", control_gradient=False)
        odeint = functools.partial(contestants.our_odeint, solver, 1e-10)
        with jax.enable_x64():
            wide = jax.tree.map(lambda x: x.astype(float), (params, inputs))
            result = whole(work, peer_lane(work, contestants.to_the_end(odeint), tricks=True))(
                *wide
            )
            np.savez(path, *jax.tree.leaves(jax.device_get(result)))
    first, *gradient = np.load(path).values()
    return first if work.sampling else (first, gradient)


class Benchmark:
    def __init__(self, folder: Path, quick: bool, peers: bool):
        self.folder, self.quick, self.peers = folder, quick, peers
        self.rounds = 1 if quick else 3
        self.tables: report.Tables = {}
        self.sweeps: report.Tables = {}

    def chosen(self, ours: Iterable[Family], peers: Iterable[Family]) -> list[Family]:
        families = [*ours, *(peers if self.peers else ())]
        return [f for f in families if not self.quick or f.settings in ("Tsit5", "dopri5", "")]

    def race(self, name: str, trials: list[Trial], also: Iterable[Trial] = ()) -> None:
        """Times each contestant's winner, and the trials in `also`, in turn."""
        best = winners(trials)
        if "hk_ode" not in best:
            raise SystemExit(f"hk_ode was not accurate on {name} at any tolerance.")
        names = dict.fromkeys(trial.family.contestant for trial in trials)
        finalists = [best[name] for name in names if name in best]
        finalists += [trial for trial in also if not any(trial is other for other in finalists)]
        seconds = interleave([trial.runner.call for trial in finalists], self.rounds)
        self.tables[name] = [
            trial.row()
            | {
                "seconds": taken,
                "over hk_ode": taken / seconds[0],
                "scratch MB": trial.runner.megabytes(),
            }
            | {"compile s": trial.runner.compile_seconds}
            for trial, taken in zip(finalists, seconds, strict=True)
        ]
        self.sweeps[name] = [
            t.row() | {"seconds": t.seconds, "error / allowed": t.error} for t in trials
        ]

    def cnf(self, work: Work) -> None:
        params, inputs = trained_weights(work, self.folder), make_inputs(work)
        exact = reference(work, params, inputs, self.folder)
        given = work, params, inputs
        families = self.chosen(contestants.ours(*given), contestants.peers(*given))
        # Stock odeint takes long on lanes, so it runs at 1e-5 alone, accurate or not.
        slow = [f for f in families if work.points is None and f.contestant == "stock odeint"]
        trials = sweep([f for f in families if f not in slow], exact)
        stock = [attempt(family, 1e-5, exact) for family in slow if not self.quick]
        trials += stock
        best = winners(trials)

        def variant(of: str, families: Iterable[Family]) -> list[Trial]:
            """Families that differ from the contestant `of` in no more than their arithmetic."""
            if of not in best:
                return []
            same = [
                f._replace(first=best[of].tolerance)
                for f in families
                if f.contestant.startswith(of) and f.settings == best[of].family.settings
            ]
            return sweep(same, exact, loosen=False)

        devices = math.gcd(work.lanes, jax.device_count())
        if not self.quick:
            if devices > 1:
                trials += variant("hk_ode", contestants.ours(*given, PER_CORE, devices))
            for peer in "stock odeint", "diffrax":
                if not (slow and peer == "stock odeint"):
                    trials += variant(peer, contestants.peers_with_our_tricks(*given, devices))
        mixed = []
        if work.name == "paper":
            mixed = variant(
                "hk_ode", contestants.ours(*given, ", bfloat16", compute_dtype=jnp.bfloat16)
            )
        self.race(work.name, trials + mixed, stock)

        if work.name == "small" and "diffrax" in best:
            pair = [best["hk_ode"], best["diffrax"]]
            self.tables["trace and compile of small"] = list(
                studies.compile_times(pair, self.rounds)
            )
        if work.name == "paper":
            ours = [t for name, t in winners(trials).items() if name.startswith("hk_ode")]
            solver = contestants.OURS[best["hk_ode"].family.settings]
            self.tables["matmul share of paper"] = list(
                studies.matmul_share(work, params, solver, ours)
            )

    def run(self, part: str) -> None:
        print(part, file=sys.stderr)
        if part in WORKS:
            self.cnf(WORKS[part])
        elif part == "tiny":
            params = tiny_work.trained_weights()
            families = self.chosen(tiny_work.ours(params), tiny_work.peers(params))
            self.race(part, sweep(families, tiny_work.reference(params)))
        elif part in hybrid_work.WORKS:
            work = hybrid_work.WORKS[part]()
            families = self.chosen(hybrid_work.ours(work), hybrid_work.peers(work))
            self.race(part, sweep(families, hybrid_work.reference(work)))
        elif part in ("overhead", "second_order"):
            self.tables[part] = list(getattr(studies, part)(self.rounds))
        else:
            params = trained_weights(WORKS["small"], self.folder)
            self.tables[part] = list(studies.growth(params, self.rounds))
        report.write(self.folder, self.tables, self.sweeps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="all unless given")
    parser.add_argument("--quick", action="store_true", help="fewer works, solvers and repeats")
    parser.add_argument("--no-peers", action="store_true", help="run hk_ode alone")
    parser.add_argument("--out", type=Path, default=Path("results"), help="also keeps the weights")
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jax.config.update("jax_num_cpu_devices", cores or 1)
    args.out.mkdir(parents=True, exist_ok=True)

    benchmark = Benchmark(args.out, args.quick, not args.no_peers)
    libraries = {
        name: metadata.version(name)
        if contestants.installed(name)
        else "missing: see the bench extra"
        for name in ("jax", "diffrax", "torch", "torchdiffeq")
    }
    benchmark.tables["machine"] = [
        {"device": jax.devices()[0].device_kind, "cores": cores, **libraries}
    ]
    for part in args.parts or (("lanes", "small", "tiny") if args.quick else PARTS):
        benchmark.run(part)
    print(report.markdown(benchmark.tables))


if __name__ == "__main__":
    main()
