"""Synchronises several hosts. Every host must make the same calls, in the same order."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint.multihost import get_barrier_sync_fn

from ..errors import UserError
from .devices import AXIS

_TIMEOUT_MS = 24 * 3600 * 1000  # JAX itself detects a host that dies.
_barrier_ids = itertools.count()


def _barrier() -> None:
    """Waits for every host. A collective would time out: CPUs get only 30 seconds to connect."""
    if jax.distributed.is_initialized():
        get_barrier_sync_fn()(key=f"pointflow_{next(_barrier_ids)}", timeout_ms=_TIMEOUT_MS)


def connect(mesh: Mesh) -> None:
    """Connects the devices now, since hosts may finish compiling their first step far apart."""
    if jax.distributed.is_initialized():
        whole = NamedSharding(mesh, PartitionSpec())
        one = jax.make_array_from_process_local_data(whole, np.float32(1))
        total = jax.shard_map(
            lambda x: jax.lax.psum(x * jax.lax.axis_index(AXIS), AXIS),
            mesh=mesh,
            out_specs=whole.spec,
            in_specs=whole.spec,
        )
        _barrier()
        jax.jit(total)(one).block_until_ready()


def _gather(values: np.ndarray) -> np.ndarray:
    """A row of values from each host. Waits for them all."""
    return values[None] if jax.process_count() == 1 else multihost_utils.process_allgather(values)


def largest(*values: float) -> list[float]:
    """The maximum of each value over the hosts, so that all hosts make the same decision."""
    if jax.process_count() == 1:
        return list(values)
    return _gather(np.array(values, np.float32)).max(0).tolist()


def wait() -> None:
    largest(0)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """No host leaves the block until all have finished it, and one host's error stops them all."""
    try:
        yield
    except Exception:
        _barrier()
        _gather(np.array([True]))
        raise
    _barrier()
    if len(failed := np.flatnonzero(_gather(np.array([False])))):
        raise UserError(f"host {failed[0]} cannot train. Its own error message says why.")


def check_same(facts: Mapping[str, str]) -> None:
    """Stops every host unless all give the same text for each fact."""
    digests = _gather(np.array([zlib.crc32(text.encode()) for text in facts.values()], np.uint32))
    for (name, text), column in zip(facts.items(), digests.T, strict=True):
        if len(others := np.flatnonzero(column != column[0])):
            raise UserError(
                f"hosts 0 and {others[0]} differ in their {name}; host {jax.process_index()} has "
                f"{text}. Run the same command on every host, with the same `data=`, and with "
                "`out=` on a file system that they all share."
            )
