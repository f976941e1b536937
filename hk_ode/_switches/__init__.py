"""Finds the discontinuities of a field, and rewrites the field to be smooth within each step.

A *switch* is an operation whose result is piecewise constant in its *argument*: a comparison, a
sign, a rounding. Its *level* says which piece the argument is in. The rewritten field reads the
levels from the end of the state vector, where they stay fixed until the loop finds a crossing.
"""
