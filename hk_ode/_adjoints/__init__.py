"""Adjoints: ways to compute the gradient of a solve. `x_bar` is the cotangent of `x`."""
