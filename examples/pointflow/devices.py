"""Data parallelism: the devices and hosts that share a batch, each with a copy of the model."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .errors import UserError

AXIS = "shapes"
# XLA ends the process when a CPU device has waited a minute for another, which may just have
# harder shapes to solve.
_PATIENCE = "--xla_cpu_collective_call_terminate_timeout_seconds=3600"


@dataclass(frozen=True)
class Hosts:
    """Several hosts run the same command, each with its own index, and share the run's folder."""

    count: int = 1
    """How many hosts train together."""
    index: int | None = None
    """This host's number, from 0. Slurm, Open MPI and Cloud TPU supply it."""
    coordinator: str | None = None
    """ADDRESS:PORT where host 0 listens. The same systems supply it."""


def start(hosts: Hosts, devices: int | None) -> None:
    """Sets up JAX's back ends. On a CPU, a device for each core beats threaded small products."""
    if hosts.count < 1 or not 0 <= (hosts.index or 0) < hosts.count:
        raise UserError("--hosts.count must be at least 1, and --hosts.index from 0 to one less.")
    if hosts.count == 1 and hosts.coordinator:
        raise UserError("--hosts.coordinator needs --hosts.count, the number of hosts.")
    if devices is not None and devices < 1:
        raise UserError("--devices must be at least 1.")
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.getenv(
        "XLA_FLAGS", ""
    )
    if not chosen and (devices or hosts.count == 1):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # the caller has used JAX, and keeps its devices
            jax.config.update("jax_num_cpu_devices", devices or cores or 1)
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it does not know
        os.environ["XLA_FLAGS"] = f"{_PATIENCE} {os.getenv('XLA_FLAGS', '')}"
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


def make_mesh(batch_size: int, devices: int | None = None) -> Mesh:
    """`devices` on each host, or as many as share the batch evenly."""
    hosts = jax.process_count()
    local = [jax.local_devices(process_index=host) for host in range(hosts)]
    most = min(map(len, local))
    if devices and devices > most:
        raise UserError(f"--devices is {devices}, but JAX sees {most}.")
    for count in [devices] if devices else range(most, 0, -1):
        if batch_size % (count * hosts) == 0:
            return Mesh(np.array([device for own in local for device in own[:count]]), (AXIS,))
    raise UserError(
        f"a batch of {batch_size} cannot be shared evenly by {count * hosts} devices. "
        "Change --training.batch-size or --devices."
    )


def compiler_options() -> dict[str, Any]:
    """On a CPU, XLA's own kernels beat its YNNPACK ones on the small arrays of a training step."""
    options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(abs, compiler_options=options).lower(0).compile()
    except jax.errors.JaxRuntimeError:  # a version of XLA without the option
        return {}
    return options if jax.default_backend() == "cpu" else {}


def own_rows(batch_size: int) -> range:
    """The rows of a batch that this host prepares."""
    share = batch_size // jax.process_count()
    return range(share * jax.process_index(), share * (jax.process_index() + 1))


def place(tree: Any, mesh: Mesh, *, split: bool = False) -> Any:
    """Copies host arrays to every device, or with `split` deals out this host's rows."""
    sharding = NamedSharding(mesh, PartitionSpec(AXIS) if split else PartitionSpec())
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree
    )


def largest(*values: float) -> list[float]:
    """The largest of each value over the hosts, so that all decide alike. Waits for them all."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def _loopback(address: str | None) -> str | None:
    """JAX's coordinator listens on every interface unless told that it need not."""
    return address if address and address.startswith(("localhost:", "127.")) else None
