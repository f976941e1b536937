"""The JAX primitives that lead `jit`, `vmap`, `jvp` and `grad` to the loop and its adjoint."""
