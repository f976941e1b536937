"""The JAX primitives that connect `jit`, `vmap`, `jvp` and `grad` to the loop and its adjoint."""
