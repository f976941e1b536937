"""JAX utilities for traced graphs, pytrees, meshes and CPUs. No numerical method lives here."""
