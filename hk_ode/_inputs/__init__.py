"""Checks the arguments of a solve and converts them to the form that solvers take."""
