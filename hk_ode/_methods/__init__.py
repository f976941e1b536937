"""Numerical methods: how one step is computed, interpolated and differentiated."""
