"""Checks the arguments of a solve, and puts them in the form that solvers take."""
