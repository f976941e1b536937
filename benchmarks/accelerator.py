"""Tries hk_ode on this machine's accelerator, and writes one report.

It runs the tests, the benchmark beside its peers, and PointFlow's `paper` preset for a few steps.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import report

ROOT = Path(__file__).resolve().parent.parent

# In a process of its own, since one that has used a TPU keeps it from all others.
_DESCRIBE = """
import json, jax
device = jax.devices()[0]
memory = (device.memory_stats() or {}).get("bytes_limit", 0)
print(json.dumps([device.platform, f"{jax.device_count()} {device.device_kind}", memory]))
"""
_MEMORY_A_WORKER = 2**31
_HUNG = 3600  # Seconds for one check. A TPU runs the tests in a single process.
_PARTS = "defaults", "lanes", "small", "paper", "sampling", "tiny", "uneven", "ode_rnn", "balls"


class Check(NamedTuple):
    name: str
    arguments: list[str]  # Of Python.
    summarise: Callable[[str], str]  # From what it printed.


def last_lines(output: str, count: int) -> str:
    return "\n".join(["```", *output.strip().splitlines()[-count:], "```", ""])


def tests(platform: str, memory: int, smoke: bool) -> Check:
    """They spend their time compiling, so each core gets a worker if the accelerator allows it."""
    most = max(memory // _MEMORY_A_WORKER, 1) if platform == "gpu" else 4
    workers = "0" if platform == "tpu" else "logical"
    flags = ["--all", "-n", workers, f"--maxprocesses={most}", "--dist=worksteal"]
    flags = ["tests/_jax/test_private.py"] if smoke else flags
    return Check("tests", ["-m", "pytest", "-q", "--tb=short", *flags], lambda x: last_lines(x, 1))


def benchmark(platform: str, smoke: bool, out: Path) -> Check:
    flags = ["--parts", *_PARTS, "--quick", *["--parallel"] * (platform == "gpu")]
    flags = ["--parts", "tiny", "--quick", "--no-peers"] if smoke else flags
    arguments = ["benchmarks/run.py", "--out", str(out), *flags]
    return Check("benchmark", arguments, lambda _: (out / "benchmark.md").read_text())


def training(smoke: bool, run: Path) -> Check:
    flags = ["--steps", "50"]
    if smoke:
        flags = ["--steps", "2", "--training.points", "8", "--model.point-widths", "8"]
        flags += ["--objective", "matching", "--solver", "euler", "--devices", "1"]

    def summarise(_: str) -> str:
        records = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
        first, last = records[0], records[-1]
        row = {
            "seconds to the first step": first["seconds"],
            "seconds a step": (last["seconds"] - first["seconds"]) / (last["step"] - first["step"]),
            "steps": last["step"],
            "skipped": last["skipped"],
            "first loss": first["loss"],
            "last loss": last["loss"],
        }
        return report.markdown({"the paper preset": [row]})

    command = ["examples/pointflow/train.py", "train", "--preset", "paper", "--out", str(run)]
    return Check("training", [*command, *flags], summarise)


def perform(check: Check, out: Path, limit: float | None) -> tuple[bool, str]:
    """Whether the check passed, and its section of the report."""
    log, start = out / f"{check.name}.log", time.monotonic()
    print(f"Running the {check.name}; see {log}.", flush=True)
    with log.open("w") as stream:
        command = [sys.executable, *check.arguments]
        try:
            done = subprocess.run(command, cwd=ROOT, stdout=stream, stderr=stream, timeout=limit)
            passed = not done.returncode
        except subprocess.TimeoutExpired:
            passed = False
            print(f"\nStopped after {limit} s.", file=stream)
    title = (
        f"## {check.name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
    )
    output = log.read_text(errors="replace")
    return passed, f"{title}\n\n{check.summarise(output) if passed else last_lines(output, 40)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="gets report.md and logs")
    parser.add_argument("--smoke", action="store_true", help="a token of each, to try this script")
    args = parser.parse_args()
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform, devices, memory = json.loads(
        subprocess.check_output([sys.executable, "-c", _DESCRIBE])
    )
    print(f"JAX takes {devices}.")
    if platform == "cpu" and not args.smoke and os.getenv("JAX_PLATFORMS") != "cpu":
        raise SystemExit(
            "JAX sees no accelerator. Check the driver, and install the cuda or tpu extra; "
            "or set JAX_PLATFORMS=cpu to run it all on the CPU, which takes hours."
        )

    sections, failed = [f"# hk_ode on {devices}\n"], False
    with TemporaryDirectory() as folder:
        for check in (
            training(args.smoke, Path(folder, "run")),
            benchmark(platform, args.smoke, out),
            tests(platform, memory, args.smoke),
        ):
            passed, section = perform(check, out, None if platform == "cpu" else _HUNG)
            sections.append(section)
            failed |= not passed
            (out / "report.md").write_text("\n".join(sections))
    print(*sections, f"This is {out / 'report.md'}.", sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
