"""What a trained PointFlow run does on held-out shapes. docs/quality.md explains each figure."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import metrics
from hk_ode_pointflow.cores import in_threads
from hk_ode_pointflow.data import POINTS, load_split

PARTS = ("reconstruction", "generation", "copies", "completion", "refusals", "meshes", "speed")
STEPS = 16  # wherever the solver is not what is measured


def chamfer(ours: Iterable[np.ndarray], theirs: Iterable[np.ndarray]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return 1e4 * float(np.mean(list(in_threads(lambda pair: metrics.chamfer(*pair), pairs))))


class Report:
    def __init__(self, args: argparse.Namespace):
        self.args, self.rng = args, np.random.default_rng(0)
        self.model = pointflow.load(args.run, tolerance=1e-3)
        self.reconstruct = partial(self.model.reconstruct, max_misfit=math.inf)
        self.complete = partial(self.model.complete, max_misfit=math.inf)
        shapes = load_split(args.data, args.split)[: args.shapes]
        self.seen, self.unseen = zip(*(s.halves(POINTS, self.rng) for s in shapes), strict=True)
        self.train = [s.sample(POINTS, self.rng) for s in load_split(args.data, "train")]

    @cached_property
    def reconstructed(self) -> np.ndarray:
        return self.reconstruct(self.seen)

    def some_training_shapes(self) -> list[np.ndarray]:
        return [self.train[i] for i in self.rng.permutation(len(self.train))[: len(self.seen)]]

    def reconstruction(self) -> None:
        print(f"CD between two halves of a shape {chamfer(self.seen, self.unseen):.3f}")
        print(f"CD of reconstructions {chamfer(self.reconstructed, self.unseen):.3f}")
        for steps in (8, 12, 16):
            clouds = self.reconstruct(self.seen, steps=steps)
            print(f"  with steps={steps} {chamfer(clouds, self.unseen):.3f}")
        print(f"  with fit=150 {chamfer(self.reconstruct(self.seen, fit=150), self.unseen):.3f}")

    def generation(self) -> None:
        seeds = range(self.args.seeds)
        sets = {
            "new shapes": (self.model.sample(len(self.seen), seed=seed) for seed in seeds),
            "training shapes": (self.some_training_shapes() for _ in seeds),
        }
        for name, draws in sets.items():
            found = [metrics.chamfer_metrics(list(draw), self.unseen) for draw in draws]
            mean = {key: np.mean([figures[key] for figures in found]) for key in found[0]}
            print(
                f"{name}: MMD {1e4 * mean['mmd_cd']:.2f}, COV {mean['cov_cd']:.1%}, "
                f"1-NNA {mean['nna_cd']:.1%} {[figures['nna_cd'] for figures in found]}"
            )

    def copies(self) -> None:
        """Decoding blurs, which adds to any distance. So shapes are also compared as decoded."""
        sets = {
            "new shapes": self.model.sample(len(self.seen), steps=STEPS),
            "held-out shapes": self.seen,
            "held-out shapes, decoded": self.reconstruct(self.seen, steps=STEPS),
            "copies: training shapes, decoded": self.reconstruct(
                self.some_training_shapes(), steps=STEPS
            ),
        }
        found = metrics.nearest_chamfer([c for clouds in sets.values() for c in clouds], self.train)
        distances = 1e4 * np.array([neighbour.distance for neighbour in found])
        print("CD to the nearest training shape, quartiles")
        for name, row in zip(sets, distances.reshape(len(sets), -1), strict=True):
            print(f"  {name} {np.quantile(row, [0.25, 0.5, 0.75]).round(2)}")

    def completion(self) -> None:
        whole = chamfer(self.reconstruct(self.seen, steps=STEPS), self.unseen)
        planes = {"random": self.rng.normal(size=(len(self.seen), 3))}
        for name, axis in zip("xyz", np.eye(3), strict=True):
            planes[name] = np.tile(axis, (len(self.seen), 1))
        for name, normals in planes.items():
            for side in (1, -1):
                heights = [side * cloud @ n for cloud, n in zip(self.seen, normals, strict=True)]
                halves = [c[h > np.median(h)] for c, h in zip(self.seen, heights, strict=True)]
                found = chamfer(self.complete(halves, steps=STEPS), self.unseen)
                print(f"completion, {name} {side:+}: CD {found:.3f}, {found / whole:.2f} times")

    def refusals(self) -> None:
        cuts = [(-1) ** (i // 3) * cloud[:, i % 3] for i, cloud in enumerate(self.seen)]
        halves = [cloud[h > np.median(h)] for cloud, h in zip(self.seen, cuts, strict=True)]
        reconstruct, complete = self.model.reconstruct, self.model.complete
        inputs: dict[str, tuple[Callable, Iterable[np.ndarray]]] = {
            "shapes as they are": (reconstruct, self.seen),
            "shapes with z up": (reconstruct, (c[:, [0, 2, 1]] * [1, -1, 1] for c in self.seen)),
            "shapes turned about y": (reconstruct, (c[:, ::-1] * [1, 1, -1] for c in self.seen)),
            "halves as they are": (complete, halves),
            "halves, centred": (complete, (half - half.mean(axis=0) for half in halves)),
        }
        for name, (method, clouds) in inputs.items():
            refused = 0
            for cloud in clouds:
                try:
                    method([cloud], steps=STEPS)
                except pointflow.UserError:
                    refused += 1
            print(f"{name}: {refused} of {len(self.seen)} refused")

    def meshes(self) -> None:
        meshes = self.reconstruct(self.seen[::4], mesh=True)
        found = chamfer((mesh.sample(POINTS, seed=0) for mesh in meshes), self.unseen[::4])
        ratio = found / chamfer(self.reconstructed[::4], self.unseen[::4])
        closed = sum(mesh.is_watertight for mesh in meshes)
        print(f"meshes: CD {found:.3f}, {ratio:.2f} times; {closed} of {len(meshes)} closed")

    def speed(self) -> None:
        """Whole commands, by the clock. A shape's time is the slope between two counts."""
        libraries = [("ours", Path(__file__).parent.parent, self.args.run)]
        if self.args.against:
            libraries.append(("other", self.args.against[0], self.args.against[1]))
        for name, checkout, run in libraries:
            options: dict[str, tuple[int, list]] = {"adaptive": (32, [])}
            if name == "ours":
                options |= {f"{k} steps": (512, ["--steps", k]) for k in (8, 12, 16)}
            for label, (count, flags) in options.items():
                sample = ["sample", run, "--out", "a.npy", *flags, "--shapes"]
                _, few, many = (seconds(checkout, *sample, n) for n in (8, 8, 8 + count))
                print(f"{name}: decoding, {label}: {1000 * (many - few) / count:.0f} ms a shape")
            for start in ("first", "second") if name == "ours" else ("first",):
                taken = seconds(checkout, "evaluate", run, "--json", "--split", self.args.split)
                print(f"{name}: evaluate, {start} time: {taken:.1f} s")


def seconds(checkout: Path, *arguments: object) -> float:
    command = [sys.executable, checkout.resolve() / "examples/pointflow/train.py", *arguments]
    env = os.environ | {"PYTHONPATH": str(checkout.resolve())}  # Its hk_ode, not the installed one.
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(
            list(map(str, command)), cwd=folder, env=env, check=True, stderr=subprocess.DEVNULL
        )
        return time.perf_counter() - began


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=absolute)
    parser.add_argument("data", type=absolute, help="the run's data, with split folders")
    parser.add_argument("--split", default="val")
    parser.add_argument("--shapes", type=int, help="use only the first so many")
    parser.add_argument("--seeds", type=int, default=6, help="sets of new shapes to score")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--against", nargs=2, type=absolute, metavar=("CHECKOUT", "RUN"), help="to time as well"
    )
    args = parser.parse_args()
    report = Report(args)
    for part in args.parts:
        getattr(report, part)()


if __name__ == "__main__":
    main()
