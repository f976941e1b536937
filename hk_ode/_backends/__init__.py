"""What `odeint` asks of a solver, and the solvers that hand the work to another library."""
