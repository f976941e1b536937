"""The interface of a solver, and the solvers that delegate to another library."""
