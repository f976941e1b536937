"""Plumbing for JAX: traced graphs, pytrees, meshes and CPUs. Nothing here knows of ODEs."""
