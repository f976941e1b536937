"""Lists the loops that XLA compiles for an H100, with their kernels. It needs no GPU.

A loop of unknown length synchronises with the host in each iteration, and so does a branch.
This needs the cuda extra and JAX 0.11 or later; without a GPU, set JAX_PLATFORMS=cpu.
"""

import argparse
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import hybrid_workload
import jax
import libraries
import report
import tiny_workload
from cnf_workload import make_inputs, our_lane, peer_lane, trained_weights, whole
from comparisons import WORKLOADS
from jax.experimental import topologies

import hk_ode

_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "call"}


def compiled_for_h100(fn: Any, *args: Any) -> str:
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "device"), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(fn).lower(*shapes).compile().as_text() or ""


def loops(hlo: str) -> Iterator[dict[str, Any]]:
    """A row for the program and for each loop in it. Kernels of inner loops have their own row."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)+)", hlo, re.MULTILINE))

    def instructions(name: str) -> Iterator[tuple[str, str]]:
        for line in bodies[name].splitlines():
            operation = re.findall(r" ([a-z][a-z-]*)\(", line)[0]
            yield operation, line
            if operation in ("call", "conditional"):
                for inner in re.findall(r"%([\w.-]+)", line.partition("), ")[2]):
                    yield from instructions(inner) if inner in bodies else ()

    def walk(label: str, rounds: str, *names: str) -> Iterator[dict[str, Any]]:
        own = [instruction for name in names for instruction in instructions(name)]
        operations = [operation for operation, _ in own]
        yield {
            "loop": label or "outside",
            "iterations": rounds,
            "kernels per iteration": sum(operation not in _NO_KERNEL for operation in operations),
            "branches": operations.count("conditional"),
        }
        for i, line in enumerate((line for operation, line in own if operation == "while"), 1):
            condition, body = re.findall(r"condition=%([^,]+), body=%([^,]+)", line)[0]
            known = re.findall(r'"known_trip_count":\{"n":"(\d+)"', line)
            parts = (known[0], body) if known else ("unknown", body, condition)
            yield from walk(f"{label}.{i}".lstrip("."), *parts)

    return walk("", "1", re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[0])


def programs(name: str, solver: str, steps: int) -> dict[str, tuple]:
    """Each library's function and arguments."""
    if name in hybrid_workload.WORKLOADS:
        hybrid = hybrid_workload.WORKLOADS[name]()
        fn = hybrid_workload.make(hybrid.ours, getattr(hk_ode, solver)(), 1e-3)
        return {"hk_ode": (fn, hybrid.params, hybrid.data)}
    ours = getattr(hk_ode, solver)
    solvers = {"hk_ode": ours(steps) if steps else ours()}
    has_peer = solver in libraries.RUNGE_KUTTA
    theirs = functools.partial(libraries.diffrax_odeint, solver, False, 1e-3)
    if name == "tiny":
        odeints = {k: functools.partial(libraries.our_odeint, s, 1e-3) for k, s in solvers.items()}
        odeints |= {"diffrax": theirs} if has_peer else {}
        return {
            k: (tiny_workload.make(f), tiny_workload.trained_weights()) for k, f in odeints.items()
        }
    workload = replace(WORKLOADS[name], training_steps=0)
    lanes = {k: our_lane(workload, solver=s, rtol=1e-3, atol=1e-3) for k, s in solvers.items()}
    lanes |= {"diffrax": peer_lane(workload, libraries.to_the_end(theirs))} if has_peer else {}
    args = trained_weights(workload, Path()), make_inputs(workload)
    return {k: (whole(workload, lane), *args) for k, lane in lanes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, "tiny", *hybrid_workload.WORKLOADS])
    parser.add_argument("--solver", default="Tsit5", choices=[*libraries.SOLVERS, "Auto"])
    parser.add_argument("--steps", type=int, default=0, help="of RK4, in place of that solver")
    args = parser.parse_args()
    os.environ["EQX_ON_ERROR"] = "nan"  # diffrax otherwise calls back, which needs a real device.
    solver = "RK4" if args.steps else args.solver
    for name, program in programs(args.workload, solver, args.steps).items():
        print(report.markdown({name: list(loops(compiled_for_h100(*program)))}))


if __name__ == "__main__":
    main()
