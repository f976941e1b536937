"""Sets up JAX for a process that does nothing but train: its CPU devices and its fellow hosts."""

import contextlib
import os
from dataclasses import dataclass

import jax

from ..errors import UserError

# By default XLA ends the process when a CPU device has waited a minute for another, which may just
# have harder shapes to solve.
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
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # the caller has used JAX, and keeps its devices
            jax.config.update("jax_num_cpu_devices", devices or cores or 1)
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it does not know
        os.environ["XLA_FLAGS"] = f"{_LONG_TIMEOUT} {os.getenv('XLA_FLAGS', '')}"
    if hosts.count > 1:
        try:
            jax.distributed.initialize(
                hosts.coordinator,
                hosts.count,
                hosts.index,
                coordinator_bind_address=_loopback(hosts.coordinator),
            )
        except ValueError as error:
            raise UserError(f"{error} Give --hosts.coordinator and --hosts.index.") from error


def _loopback(address: str | None) -> str | None:
    """JAX's coordinator listens on every interface unless told that it need not."""
    return address if address and address.startswith(("localhost:", "127.")) else None
