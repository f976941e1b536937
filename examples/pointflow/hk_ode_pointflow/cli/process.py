"""Sets up JAX's CPU devices and multi-host runtime, for a process that only trains."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass

import jax

from ..cores import usable_cores
from ..errors import UserError
from .compile_cache import keep_compiled_programs

# By default XLA ends the process when a CPU device has waited a minute for another, which may just
# have harder shapes to solve. XLA also accepts this flag as a compiler option, but ignores it
# there.
_LONG_TIMEOUT = "--xla_cpu_collective_call_terminate_timeout_seconds=3600"


@dataclass(frozen=True)
class Hosts:
    """Multi-host training. All hosts run the same command and share the run's folder."""

    count: int = 1
    """Number of hosts that train together."""
    index: int | None = None
    """Index of this host, from 0. Detected under Slurm, Open MPI and Cloud TPU."""
    coordinator: str | None = None
    """ADDRESS:PORT on which host 0 listens. Detected under Slurm, Open MPI and Cloud TPU."""


def set_up_jax(hosts: Hosts, devices: int | None) -> None:
    """Sets up devices and hosts. One CPU device per core beats one device with many threads."""
    if hosts.count < 1 or not 0 <= (hosts.index or 0) < hosts.count:
        raise UserError(
            "--hosts.count must be at least 1, and --hosts.index from 0 to the count minus 1."
        )
    if hosts.count == 1 and hosts.coordinator:
        raise UserError("--hosts.coordinator needs --hosts.count, the number of hosts.")
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.getenv(
        "XLA_FLAGS", ""
    )
    if not chosen and (devices or hosts.count == 1):
        with contextlib.suppress(RuntimeError):  # JAX is already in use, and keeps its devices
            jax.config.update("jax_num_cpu_devices", devices or usable_cores())
    if _xla_knows_the_timeout():
        os.environ["XLA_FLAGS"] = f"{_LONG_TIMEOUT} {os.getenv('XLA_FLAGS', '')}"
    if hosts.count == 1:
        # JAX lets only host 0 write to the cache, so a multi-host run would gain nothing.
        keep_compiled_programs()
        return
    try:
        jax.distributed.initialize(
            hosts.coordinator,
            hosts.count,
            hosts.index,
            local_device_ids=[] if _owns_all_visible_gpus() else None,  # empty sets no limit
            coordinator_bind_address=_loopback(hosts.coordinator),
        )
    except ValueError as error:
        raise UserError(f"{error} Give --hosts.coordinator and --hosts.index.") from error


def _xla_knows_the_timeout() -> bool:
    """XLA aborts on an unknown flag, so a newer XLA is tested in a subprocess."""
    if jax.__version_info__ < (0, 12):
        return True
    trial = [sys.executable, "-c", "import jax; jax.jit(abs)(0)"]
    env = os.environ | {"XLA_FLAGS": _LONG_TIMEOUT, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(trial, env=env, capture_output=True).returncode == 0


def _owns_all_visible_gpus() -> bool:
    """Under Slurm and Open MPI, JAX gives the nth process on a machine only the nth visible GPU.

    That is wrong for the only process on a machine, or one that was already given its own GPU.
    """
    env = os.environ
    if env.get("JAX_LOCAL_DEVICE_IDS"):  # the user's own choice
        return False
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) and "," not in visible:
        return True
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # first, as in JAX: mpirun may run in a Slurm job
        return env["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return "SLURM_NTASKS" in env and env["SLURM_NTASKS"] == env.get("SLURM_STEP_NUM_NODES")


def _loopback(address: str | None) -> str | None:
    """Returns `address` if it is local. By default the coordinator listens on every interface."""
    return address if address and address.startswith(("localhost:", "127.")) else None
