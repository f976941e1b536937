"""The libraries that run each workload, and the table of their fastest accurate settings."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hybrid_workload
import jax
import jax.numpy as jnp
import libraries
import numpy as np
import stiff_workload
import tiny_workload
import uneven_workload
from cnf_workload import Inputs, Workload, make_inputs, peer_lane, trained_weights, whole
from filelock import FileLock
from libraries import Ours
from measure import (
    Family,
    Trial,
    attempt,
    contenders,
    in_float64,
    interleave,
    retime_loosest,
    sweep,
    winners,
)

import hk_ode

WORKLOADS = {
    "lanes": Workload("lanes", 128, 256, None),
    "small": Workload("small", 128, 8, 512),
    "paper": Workload("paper", 512, 2, 2048, training_steps=250),
    "sampling": Workload("sampling", 128, 16, 2048, sampling=True),
}
NAMES = (*WORKLOADS, "tiny", "uneven", *hybrid_workload.WORKLOADS, *stiff_workload.WORKLOADS)
LEAST_SECONDS = 10  # Of timing for each comparison.
PER_DEVICE = ", split over devices"

_STIFF = {"Rodas5P": 1e-2, "Auto": 2e-2}

# A quick run tries only the solvers that are fastest in full runs, starting from these tolerances.
# The first are ours, and the second the peers'. JAX's odeint's one solver has no name.
_USUAL_BEST: dict[str, tuple[dict[str, float], dict[str, float]]] = {
    "lanes": ({"Adams": 2e-1}, {"Dopri5": 2e-4}),
    "small": ({"Adams": 1e-1}, {"Dopri5": 2e-5, "dopri5": 1e-4, "": 2e-6}),
    "paper": ({"Adams": 2e-1}, {"Bosh3": 2e-4, "bosh3": 1e-3, "": 1e-5}),
    "sampling": ({"Adams": 1e-1}, {"Bosh3": 5e-4, "bosh3": 1e-4, "": 5e-5}),
    "tiny": ({"Tsit5": 5e-5}, {"Tsit5": 2e-5, "dopri5": 1e-5, "": 1e-5}),
    "uneven": ({"Tsit5": 1e-4}, {"Tsit5": 2e-5}),
    "ode_rnn": ({"Bosh3": 5}, {"Bosh3": 5, "Bosh3, dt0 1": 5}),
    "balls": ({"Tsit5": 5}, {"Dopri5": 5e-2, "Dopri5, dt0 0.05": 5e-2}),
    "robertson": (_STIFF, {"Kvaerno3": 1e-4, "forward": 1e-4}),
    "robertson_lanes": (_STIFF, {"Kvaerno3": 1e-4, "forward": 5e-5}),
    "hires": (_STIFF, {"Kvaerno5, PI": 2e-3, "forward": 5e-6}),
    "hires_lanes": (_STIFF, {"Kvaerno5, PI": 2e-3, "forward": 1e-5}),
    "dosing_lanes": (_STIFF, {"Kvaerno3": 5e-5, "forward": 2e-7}),
    "stiff_network": (_STIFF, {"Kvaerno5, PI": 1e-2}),
}


def reference(workload: Workload, params: Any, inputs: Inputs, folder: Path) -> Any:
    """The result in float64 at 1e-7, on the plain field. It is kept for later runs."""
    path = folder / f"reference-{workload.name}-{workload.training_steps}.npz"
    if not path.exists():
        solver = hk_ode.Tsit5(checkpoints=128, norm="rms", control_gradient=False)
        odeint = functools.partial(libraries.our_odeint, solver, 1e-7)
        with in_float64():
            wide = jax.tree.map(lambda x: x.astype(float), (params, inputs))
            lane = peer_lane(workload, libraries.to_the_end(odeint), optimised=True)
            np.savez(path, *jax.tree.leaves(jax.device_get(whole(workload, lane)(*wide))))
    first, *gradient = np.load(path).values()
    return first if workload.sampling else (first, gradient)


def prepared(workload: Workload, folder: Path) -> tuple[Any, Inputs, Any]:
    """The weights, the inputs and the reference. Parts that run in parallel share their files."""
    with FileLock(folder / f"weights-{workload.width}.lock"):
        params, inputs = trained_weights(workload, folder), make_inputs(workload)
    with FileLock(folder / f"reference-{workload.name}.lock"):
        return params, inputs, reference(workload, params, inputs, folder)


@dataclass
class Comparison:
    """One workload. `tune` finds each library's accurate settings, and `results` times them."""

    name: str
    folder: Path  # Keeps weights and references.
    versions: list[Ours]
    peers: bool = True
    quick: bool = (
        False  # Only each library's usual best solver, and no variant but the optimised field.
    )
    at_once: bool = False  # As for `sweep`.

    def tune(self) -> None:
        if self.name in WORKLOADS:
            self.trials = self._cnf(WORKLOADS[self.name])
        elif self.name == "tiny":
            params = tiny_workload.trained_weights()
            ours = [f for who in self.versions for f in tiny_workload.ours(who, params)]
            families = self._chosen(ours, tiny_workload.peers(params))
            self.trials = sweep(families, tiny_workload.reference(params), at_once=self.at_once)
        elif self.name == "uneven":
            ours = [family for who in self.versions for family in uneven_workload.ours(who)]
            families = self._chosen(ours, uneven_workload.peers())
            self.trials = sweep(families, uneven_workload.reference(), at_once=self.at_once)
        elif self.name in stiff_workload.WORKLOADS:
            stiff = stiff_workload.WORKLOADS[self.name]()
            families = self._chosen(stiff_workload.ours(stiff), stiff_workload.peers(stiff))
            self.trials = sweep(families, stiff_workload.reference(stiff), at_once=self.at_once)
        else:
            workload = hybrid_workload.WORKLOADS[self.name]()
            ours = [
                family for who in self.versions for family in hybrid_workload.ours(who, workload)
            ]
            families = self._chosen(ours, hybrid_workload.peers(workload))
            self.trials = sweep(families, hybrid_workload.reference(workload), at_once=self.at_once)

    def results(self, rounds: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """A row for each library, timed in turn with the others; and one for each trial."""
        least = 0 if self.quick or self.at_once else LEAST_SECONDS
        retime_loosest(self.trials, least)
        best = winners(self.trials)
        if "hk_ode" not in best:
            raise SystemExit(f"hk_ode was not accurate on {self.name} at any tolerance.")
        # A library that was never accurate shows with its least error.
        closest = {t.family.library: t for t in sorted(self.trials, key=lambda t: -t.error)}
        names = dict.fromkeys(trial.family.library for trial in self.trials)
        finalists = [best.get(name, closest[name]) for name in names]
        seconds = interleave([trial.runner.call for trial in finalists], rounds, seconds=least)
        table = [
            trial.row()
            | {"accurate": trial.accurate, "seconds": taken, "over hk_ode": taken / seconds[0]}
            | {"scratch MB": trial.runner.megabytes(), "compile s": trial.runner.compile_seconds}
            for trial, taken in zip(finalists, seconds, strict=True)
        ]
        tried = [t.row() | {"seconds": t.seconds, "error / allowed": t.error} for t in self.trials]
        return table, tried

    def _chosen(self, ours: Iterable[Family], peers: Iterable[Family]) -> list[Family]:
        families = [*ours, *(peers if self.peers else ())]
        if not self.quick:
            return families
        own = tuple(who.name for who in self.versions)
        our_best, their_best = _USUAL_BEST[self.name]
        return [
            family._replace(first=best[family.settings])
            for family in families
            if family.settings
            in (best := our_best if family.library.startswith(own) else their_best)
        ]

    def _cnf(self, workload: Workload) -> list[Trial]:
        params, inputs, exact = prepared(workload, self.folder)
        given = workload, params, inputs
        ours = [family for who in self.versions for family in libraries.ours(who, *given)]
        families = self._chosen(ours, libraries.peers(*given))
        # JAX's odeint takes long on lanes, so it runs at 1e-5 alone, accurate or not.
        slow = [f for f in families if workload.points is None and f.library == "JAX's odeint"]
        trials = sweep([f for f in families if f not in slow], exact, at_once=self.at_once)

        # A variant differs in no more than its arithmetic, so it starts at the same tolerance.
        found = {(t.family.library, t.family.settings): t.tolerance for t in contenders(trials)}
        variants = [
            family._replace(first=found[key])
            for label, families in self._variants(*given).items()
            for family in families
            if (key := (family.library.removesuffix(label), family.settings)) in found
        ]
        trials += [attempt(family, 1e-5, exact) for family in slow]
        return trials + sweep(variants, exact, loosen=False, at_once=self.at_once)

    def _variants(
        self, workload: Workload, params: Any, inputs: Inputs
    ) -> dict[str, Iterable[Family]]:
        """By the label that each adds to a library's name."""
        given, devices = (workload, params, inputs), math.gcd(workload.lanes, jax.device_count())
        variants: dict[str, Iterable[Family]] = {}
        if devices > 1 and not self.quick:
            variants[PER_DEVICE] = [
                family
                for who in self.versions
                for family in libraries.ours(who, *given, PER_DEVICE, devices)
            ]
        if workload.name == "paper" and not self.quick:
            variants[", bfloat16"] = libraries.ours(
                libraries.DEFAULT, *given, ", bfloat16", compute_dtype=jnp.bfloat16
            )
        return variants | {libraries.OPTIMISED: libraries.optimised_peers(*given, devices)}
