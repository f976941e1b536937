"""Sets up JAX for a process that does nothing but train: its CPU devices and its fellow hosts."""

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
# have harder shapes to solve. It accepts this as a compiler option too, but then ignores it.
_LONG_TIMEOUT = "--xla_cpu_collective_call_terminate_timeout_seconds=3600"


@dataclass(frozen=True)
class Hosts:
    """Several hosts run the same command, each with its own index, and share the run's folder."""

    count: int = 1
    """How many hosts train together."""
    index: int | None = None
    """This host's number, from 0. Slurm, Open MPI and Cloud TPU supply it."""
    coordinator: str | None = None
    """ADDRESS:PORT where host 0 listens. The same systems supply it."""


def set_up_jax(hosts: Hosts, devices: int | None) -> None:
    """On a CPU, a device for each core is faster than one device with many threads."""
    if hosts.count < 1 or not 0 <= (hosts.index or 0) < hosts.count:
        raise UserError("--hosts.count must be at least 1, and --hosts.index from 0 to one less.")
    if hosts.count == 1 and hosts.coordinator:
        raise UserError("--hosts.coordinator needs --hosts.count, the number of hosts.")
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.getenv(
        "XLA_FLAGS", ""
    )
    if not chosen and (devices or hosts.count == 1):
        with contextlib.suppress(RuntimeError):  # the caller has used JAX, and keeps its devices
            jax.config.update("jax_num_cpu_devices", devices or usable_cores())
    if _xla_knows_the_timeout():
        os.environ["XLA_FLAGS"] = f"{_LONG_TIMEOUT} {os.getenv('XLA_FLAGS', '')}"
    if hosts.count == 1:
        # JAX lets only host 0 write to the cache, so with several the others would gain nothing.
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
    """XLA aborts on a flag that it does not know, so a newer one is tried in another process."""
    if jax.__version_info__ < (0, 12):
        return True
    trial = [sys.executable, "-c", "import jax; jax.jit(abs)(0)"]
    env = os.environ | {"XLA_FLAGS": _LONG_TIMEOUT, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(trial, env=env, capture_output=True).returncode == 0


def _owns_all_visible_gpus() -> bool:
    """Under Slurm and Open MPI, JAX gives the nth process on a machine only the nth visible GPU.

    That is wrong for a process that is alone there, or that was already given a GPU of its own.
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
    """JAX's coordinator listens on every interface unless told that it need not."""
    return address if address and address.startswith(("localhost:", "127.")) else None
