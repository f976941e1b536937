"""The precision of sums and of matrix products inside a solve."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np


def widest(*dtypes: np.dtype) -> np.dtype:
    """The dtype that holds all these and float32, also where JAX's promotion is set to strict."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes, np.float32)


def full_precision() -> contextlib.AbstractContextManager:
    """Makes full precision the default of products, unless the user has set a default.

    GPUs and TPUs otherwise round their operands, and an adaptive solver takes the noise for error.
    """
    chosen = jax.default_matmul_precision.value
    return jax.default_matmul_precision(chosen or "highest")
