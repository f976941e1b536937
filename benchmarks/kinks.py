"""How many evaluations a network takes with ReLU and with tanh. Nothing here is timed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import report

import hk_ode


def evaluations(solver: Any, activation: Any, rows: int, width: int, draws: int) -> dict[str, Any]:
    """The median over random networks, for a plain solve and for a differentiated one."""
    rng = np.random.default_rng(0)

    def loss(weights: Any, y0: jax.Array) -> tuple[jax.Array, Any]:
        def field(y: jax.Array, t: jax.Array) -> jax.Array:
            return activation(y @ weights[0]) @ weights[1]

        solution: Any = hk_ode.solve(field, y0, [0, 3], solver=solver)
        return solution.ys[-1].sum(), jnp.where(solution.ok, solution.num_evals, jnp.nan)

    programs = {"plain": jax.jit(loss), "gradient": jax.jit(jax.grad(loss, has_aux=True))}
    counts: dict[str, list[Any]] = {name: [] for name in programs}
    for _ in range(draws):
        weights = [rng.normal(size=s) / s[0] ** 0.5 for s in ((4, width), (width, 4))]
        y0 = rng.normal(size=(rows, 4))
        for name, program in programs.items():
            counts[name].append(program(weights, y0)[1])
    return {name: f"{np.median(found):,.0f}" for name, found in counts.items()}


def main() -> None:
    table = [
        {"rows": rows, "solver": type(solver).__name__, "activation": name}
        | evaluations(solver, activation, rows, width, draws)
        for rows, width, draws in ((1, 32, 21), (128, 64, 1))
        for solver, name, activation in (
            (hk_ode.Dopri5(), "tanh", jnp.tanh),
            (hk_ode.Dopri5(), "relu", jax.nn.relu),
            (hk_ode.Adams(), "relu", jax.nn.relu),
        )
    ]
    print(report.markdown({"evaluations in the forward pass": table}))


if __name__ == "__main__":
    main()
