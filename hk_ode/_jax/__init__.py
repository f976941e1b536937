"""Plumbing for JAX: traced graphs, pytrees, meshes and CPUs. It holds no numerical method."""
