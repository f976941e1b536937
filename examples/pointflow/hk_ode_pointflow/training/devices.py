"""Data parallelism: the devices and hosts that share a batch, each with a copy of the model."""

from collections import Counter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import UserError

AXIS = "shapes"

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # XLA's own kernels beat its YNNPACK ones on the small arrays of a training step.
    "cpu": {"xla_cpu_experimental_ynn_fusion_type": ""},
    # Tuning Triton's matrix products takes most of the compilation, and cuBLAS is as fast.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}


def make_mesh(batch_size: int, devices: int | None = None) -> Mesh:
    """A mesh of `devices` per host, or of the most over which the batch divides evenly."""
    hosts = jax.process_count()
    local = [jax.local_devices(process_index=host) for host in range(hosts)]
    most = min(map(len, local))
    if devices and devices > most:
        raise UserError(f"`devices=` is {devices}, but JAX sees {most}.")
    for count in [devices] if devices else range(most, 0, -1):
        if batch_size % (count * hosts) == 0:
            return Mesh(np.array([device for own in local for device in own[:count]]), (AXIS,))
    raise UserError(
        f"a batch of {batch_size} cannot be shared evenly by {count * hosts} devices. "
        "Change `training.batch_size=` or `devices=`."
    )


def describe(mesh: Mesh) -> str:
    """The number and kind of the devices, as in "8 NVIDIA H100 devices on 2 hosts"."""
    kinds = Counter(device.device_kind for device in mesh.devices.flat)
    hosts = len({device.process_index for device in mesh.devices.flat})
    text = " and ".join(f"{count} {kind}" for kind, count in kinds.items())
    return f"{text} device{'s' * (mesh.size > 1)}" + f" on {hosts} hosts" * (hosts > 1)


def compiler_options() -> dict[str, Any]:
    """The options for compiling a training step on the default back end."""
    options = _COMPILER_OPTIONS.get(jax.default_backend(), {})
    try:
        jax.jit(abs, compiler_options=options).lower(0).compile()
    except jax.errors.JaxRuntimeError:  # a version of XLA without the option
        return {}
    return options


def own_rows(batch_size: int) -> range:
    """The rows of a batch that this host prepares."""
    per_host = batch_size // jax.process_count()
    return range(per_host * jax.process_index(), per_host * (jax.process_index() + 1))


def place(tree: Any, mesh: Mesh, *, split: bool = False) -> Any:
    """Replicates host arrays on every device, or with `split` shards this host's rows."""
    sharding = NamedSharding(mesh, PartitionSpec(AXIS) if split else PartitionSpec())
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree
    )
