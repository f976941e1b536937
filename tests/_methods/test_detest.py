"""The non-stiff DETEST problems of Hull, Enright, Fellen and Sedgwick (1972), against SciPy.

C5, the outer planets, is left out: it rests on a table of masses and positions. States are padded
with constant leaves, so that one compiled program serves all problems.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from hk_ode import Adams, Bosh3, Dopri5, Dopri8, JaxDopri5, Tsit5, solve


def chain(diagonal, below, above=0):
    size = len(diagonal)
    matrix = np.diag(diagonal) + np.eye(size, k=-1) * below + np.eye(size, k=1) * above
    return np.eye(size)[0], lambda xp, y, t: matrix @ y


def orbit(eccentricity):
    speed = np.sqrt((1 + eccentricity) / (1 - eccentricity))
    start = [1 - eccentricity, 0, 0, speed]
    return start, lambda xp, y, t: [y[2], y[3], *(-y[:2] / xp.hypot(y[0], y[1]) ** 3)]


def b4(xp, y, t):
    r = xp.hypot(y[0], y[1])
    return [-y[1] - y[0] * y[2] / r, y[0] - y[1] * y[2] / r, y[0] / r]


def second_order(start, acceleration):
    return start, lambda xp, y, t: [y[1], acceleration(xp, y[0], y[1], t)]


PROBLEMS = {
    "A1": ([1], lambda xp, y, t: -y),
    "A2": ([1], lambda xp, y, t: -(y**3) / 2),
    "A3": ([1], lambda xp, y, t: y * xp.cos(t)),
    "A4": ([1], lambda xp, y, t: y / 4 * (1 - y / 20)),
    "A5": ([4], lambda xp, y, t: (y - t) / (y + t)),
    "B1": ([1, 3], lambda xp, y, t: [2 * y[0] * (1 - y[1]), y[1] * (y[0] - 1)]),
    "B2": ([2, 0, 1], chain([-1, -2, -1], 1, 1)[1]),
    "B3": ([1, 0, 0], lambda xp, y, t: [-y[0], y[0] - y[1] ** 2, y[1] ** 2]),
    "B4": ([3, 0, 0], b4),
    "B5": ([0, 1, 1], lambda xp, y, t: [y[1] * y[2], -y[0] * y[2], -0.51 * y[0] * y[1]]),
    "C1": chain([-1] * 9 + [0], 1),
    "C2": chain([*range(-1, -10, -1), 0], np.arange(1, 11)),
    "C3": chain([-2] * 10, 1, 1),
    "C4": chain([-2] * 51, 1, 1),
    **{f"D{i + 1}": orbit(0.1 + 0.2 * i) for i in range(5)},
    "E1": second_order(
        [0.6713967071418030, 0.09540051444747446],
        lambda xp, x, v, t: -v / (t + 1) - (1 - 0.25 / (t + 1) ** 2) * x,
    ),
    "E2": second_order([2, 0], lambda xp, x, v, t: (1 - x**2) * v - x),
    "E3": second_order([0, 0], lambda xp, x, v, t: x**3 / 6 - x + 2 * xp.sin(2.78535 * t)),
    "E4": second_order([30, 0], lambda xp, x, v, t: 0.032 - 0.4 * v**2),
    "E5": second_order([0, 0], lambda xp, x, v, t: xp.sqrt(1 + v**2) / (25 - t)),
}
TIMES = np.linspace(0, 20, 9)
SIZES = sorted({len(start) for start, _ in PROBLEMS.values()})


@cache
def scipys(name, method, tolerance):
    start, field = PROBLEMS[name]
    options = dict(t_eval=TIMES, rtol=3e-14, atol=tolerance)
    return solve_ivp(lambda t, y: field(np, y, t), (0, 20), start, method, **options).y.T


def error(name, ys):
    return np.abs(ys - scipys(name, "DOP853", 1e-13)).max()


def rate(start, field, y, t, unit):
    dy = jnp.asarray(field(jnp, y[len(start)] * unit, t)) / unit
    return {**jax.tree.map(jnp.zeros_like, y), len(start): dy}


@partial(jax.jit, static_argnums=0)
def ours(solver, number, y0, unit):
    """With an absolute tolerance of one `unit`, in which the state is measured."""
    func = partial(jax.lax.switch, number, [partial(rate, *p) for p in PROBLEMS.values()])
    return solve(func, y0, TIMES, unit, rtol=0, atol=1, mxstep=10**5, solver=solver).ys


@pytest.mark.parametrize("tolerance", [1e-4, 1e-6, 1e-8])
@pytest.mark.parametrize(
    "solver", [JaxDopri5(), Dopri5(), Tsit5(), Bosh3(), Dopri8(), Adams()], ids=repr
)
def test_the_error_is_of_the_size_of_scipys(solver, tolerance, x64):
    """Orbits amplify errors ten-thousandfold, so SciPy's RK45 shows what a tolerance can buy."""
    for number, (name, (start, _)) in enumerate(PROBLEMS.items()):
        size = len(start)
        y0 = {n: np.zeros(n) for n in SIZES} | {size: np.array(start) / tolerance}
        ys = ours(solver, number, y0, tolerance)[size] * tolerance
        bound = 20 * (error(name, scipys(name, "RK45", tolerance)) + tolerance)
        assert error(name, ys) <= bound, name
