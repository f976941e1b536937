"""Solves, flows and a short training run whose results are pinned in `results.json`.

A change that should alter no result must leave them as they are. After one that alters results on
purpose, run this file to write them again, and say why in the commit. The solves are in float64,
where rounding does not move a step.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import hk_ode
from hk_ode import RK4, Adams, Bosh3, Dopri5, Euler, Event, JaxDopri5, Jumps, Midpoint, Tsit5

RESULTS = Path(__file__).with_name("results.json")

W = np.array([[-0.3, 2.0], [-1.5, 0.1]])
Y0 = np.array([[1.0, -0.5], [0.2, 0.4], [0.0, 0.0]])
TIMES = np.array([[0.2, 0.9, 1.0, 3.0], [4.0, 1.5, 1.5, -2.0], [1.0, 1.0, 1.0, 1.0]])


def summary(values, solution, gradient):
    counts = solution.status, solution.num_steps, solution.num_evals, solution.event_counts
    return {"values": (values, solution.end_time), "gradient": gradient, "counts": counts}


def lanes(solver, mode=jax.grad, times=TIMES, growth=0.0, events=False, jumps=False):
    """Three lanes: forwards in time, backwards with a repeated time, and with no way to go.

    With `growth` the first blows up, and meets the step limit before rounding decides its steps.
    """

    def lane(w, y0, t):
        def field(y, t):
            return jnp.tanh(w @ y) + 0.7 * jnp.sin(2 * t) + growth * y**3

        options = {"rtol": 1e-5, "atol": 1e-5, "mxstep": 60 if growth else 900, "solver": solver}
        if events:
            update = None if events == "terminal" else lambda y, t: y + 0.25 * w[0]
            options["events"] = Event(lambda y, t: y[1] + 0.5 * w[0, 1], -1, update)
        if jumps:
            at = jnp.stack([t[0], t[1], (t[2] + t[3]) / 2])
            options["jumps"] = Jumps(at, lambda y, t, i: y * w[1, 1] + jnp.cos(t))
        return hk_ode.solve(field, y0, t, **options)

    def loss(w, y0, t):
        solution = jax.vmap(lane, (None, 0, 0))(w, y0, t)
        ys = jnp.where(jnp.isnan(solution.ys), 0, solution.ys)
        weights = np.cos(np.arange(ys.size)).reshape(ys.shape)
        return (ys * weights).sum() + solution.end_time.sum(), solution

    with jax.enable_x64():
        gradient, solution = jax.jit(mode(loss, (0, 1, 2), has_aux=True))(W, Y0, times)
    return summary(solution.ys, solution, gradient)


def plain(solver):
    """One solve that is not differentiated."""
    with jax.enable_x64():
        solution = hk_ode.solve(
            lambda y, t: jnp.stack([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]]),
            np.array([2.0, 0.0]),
            np.linspace(0, 6, 5),
            rtol=1e-6,
            atol=1e-6,
            solver=solver,
        )
    return summary(solution.ys, solution, None)


def flow(solver, divergence):
    def log_prob(x):
        func = hk_ode.ODEfunc(hk_ode.ODEnet([6]), divergence)
        return hk_ode.CNF(func, solver=solver).log_prob(x)

    model, key, rng = hk.transform(log_prob), jax.random.key(0), np.random.default_rng(0)

    def loss(params):
        values = model.apply(params, key, Y0)
        return values.sum(), values

    with jax.enable_x64():
        shapes = jax.eval_shape(model.init, key, Y0)
        params = jax.tree.map(lambda p: 0.7 * rng.normal(size=p.shape), shapes)
        gradient, values = jax.jit(jax.grad(loss, has_aux=True))(params)
    return {"values": values, "gradient": gradient}


def pointflow():
    """The weights' sums after five steps on the likelihood, in float32."""
    from hk_ode_pointflow import cli
    from hk_ode_pointflow.storage import runs

    flags = """--preset paper --steps 5 --devices 1 --model.code-size 4 --model.encoder-widths 16 16
        --model.head-widths --model.point-widths 16 --model.latent-widths 8
        --training.batch-size 4 --training.points 16 --training.encoder-points 16"""
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "clouds.npy"), Path(folder, "run")
        np.save(data, np.random.default_rng(0).normal(size=(6, 64, 3)))
        assert cli.main(["train", "--out", str(run), "--data", str(data), *flags.split()]) == 0
        last = json.loads((run / "log.jsonl").read_text().splitlines()[-1])
        params = runs.load(run).params
    flows = {name: params[name] for name in params if "flow" in name}
    return {"values": (last["loss"], jax.tree.map(lambda x: np.abs(x).sum(), flows))}


CASES = {
    "plain Dopri5": partial(plain, Dopri5()),
    "plain Adams": partial(plain, Adams()),
    "JaxDopri5": partial(lanes, JaxDopri5()),
    "Dopri5, recomputed, with a failure": partial(lanes, Dopri5(checkpoints=3), growth=0.4),
    "Tsit5, two times": partial(lanes, Tsit5(), times=TIMES[:, ::3]),
    "Bosh3, forward mode": partial(lanes, Bosh3(norm="rms", control_gradient=False), jax.jacfwd),
    "Adams": partial(lanes, Adams(checkpoints=400)),
    "Adams, recomputed": partial(lanes, Adams(checkpoints=5, control_gradient=False)),
    "RK4, recomputed": partial(lanes, RK4(3, checkpoints=4)),
    "Euler": partial(lanes, Euler(5)),
    "Tsit5, terminal event": partial(lanes, Tsit5(), events="terminal"),
    "Dopri5, events and jumps": partial(lanes, Dopri5(checkpoints=4), events=True, jumps=True),
    "Midpoint, events and jumps": partial(lanes, Midpoint(4), events=True, jumps=True),
    "flow": partial(flow, hk_ode.Dopri5(), "hutchinson"),
    "flow, exact on Adams": partial(flow, Adams(), "exact"),
    "PointFlow": pointflow,
}


def results_of(name):
    """Each kind of result as one list of numbers."""
    return {
        kind: [x for leaf in jax.tree.leaves(tree) for x in np.ravel(leaf).tolist()]
        for kind, tree in CASES[name]().items()
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(results_of(name))}" for name in CASES]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
