"""Published models of systems biology, solved with no solver given and no jump declared."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hk_ode


def negative_log_likelihood(problem, log10):
    params, states = dict(zip(problem["params"], 10**log10, strict=True)), problem["states"]
    rows, conditions = problem["rows"], problem["conditions"]
    times = sorted({0.0, *(row["t"] for row in rows)})

    def names(y, condition):
        return {"exp": jnp.exp, **params, **condition, **dict(zip(states, y, strict=True))}

    def field(y, t, condition):
        switches = {f"on_{name}": t >= condition[name] for name in problem["switches"]}
        return [eval(rhs, names(y, condition) | switches | {"time": t}) for rhs in problem["rhs"]]

    y0, (before,) = jnp.array(problem["y0"]), {row["pre"] for row in rows}
    if before:
        y0 = hk_ode.solve(field, y0, [0, jnp.inf], conditions[before]).ys[-1]
    lanes = jax.tree.map(lambda *x: jnp.array(x), *conditions.values())
    solve = jax.vmap(lambda c: hk_ode.solve(field, y0, times, c).ys, axis_size=len(conditions))
    ys, total = solve(lanes), 0
    for kind in sorted({(row["cond"], row["obs"], row["sigma"]) for row in rows}):
        own = [row for row in rows if (row["cond"], row["obs"], row["sigma"]) == kind]
        at = ys[list(conditions).index(kind[0]), np.array([times.index(row["t"]) for row in own])]
        mean, deviation = (eval(formula, names(at.T, conditions[kind[0]])) for formula in kind[1:])
        values = np.array([row["value"] for row in own])
        total -= jax.scipy.stats.norm.logpdf(values, mean, deviation).sum()
    return total


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["Boehm_JProteomeRes2014", "Weber_BMC2015", "Brannmark_JBC2010"])
def test_the_likelihood_and_its_gradient(name, outside_data, x64, standard_promotion):
    problem = json.loads((outside_data / "stiff" / f"{name}.json").read_text())
    both = jax.jit(jax.value_and_grad(lambda x: negative_log_likelihood(problem, x)))
    value, _ = both(np.array(problem["log10_nominal"]))
    _, gradient = both(np.array(problem["log10_shifted"]))
    exact = np.array(problem["scipy_grad_shifted"])
    assert value == pytest.approx(problem["published_nll"], abs=1e-3)
    np.testing.assert_allclose(gradient, exact, atol=1e-4 * np.abs(exact).max())
