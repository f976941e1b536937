"""The precision of sums and of matrix products inside a solve."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np


def widest(*dtypes: np.dtype) -> np.dtype:
    """Promotes `dtypes` and float32 to a common dtype, even under strict dtype promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes, np.float32)


def full_precision() -> contextlib.AbstractContextManager:
    """Makes matrix products use full precision, unless the user has set a default precision.

    GPUs and TPUs otherwise round the operands, and an adaptive solver mistakes the resulting noise
    for truncation error.
    """
    chosen = jax.default_matmul_precision.value
    return jax.default_matmul_precision(chosen or "highest")
