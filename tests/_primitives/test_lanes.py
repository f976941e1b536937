"""Solves under `vmap`: every lane has its own steps, and shared parameters one gradient."""

import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, vmap
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Dopri5, JaxDopri5, odeint, solve

RATES = np.array([0.5, 1.0, 2.0], np.float32)
STARTS = np.array([1.0, -2.0], np.float32)


def ours(solver, size=1):
    def end(a, b, y0, t):
        ys = odeint(lambda y, t: -jnp.sin(a) * b * y, jnp.full(size, y0), [0, t], solver=solver)
        return ys[1, 0]

    return end


def closed_form(a, b, y0, t):
    return y0 * jnp.exp(-jnp.sin(a) * b * t)


def assert_same(program, end):
    def check(got, expected):
        assert got.shape == expected.shape
        assert_allclose(got, expected, rtol=5e-4, atol=2e-5)

    jax.tree.map(check, jit(lambda: program(end))(), jit(lambda: program(closed_form))())


def total(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


def nested(f):
    inner = vmap(jit(f), (None, 0, None, 0))
    outer = vmap(jit(inner), (None, None, 0, 1))
    return grad(total(outer), range(4))(0.7, RATES, STARTS, np.outer(RATES, STARTS) / 4)


def gradient_in_each_lane(f):
    return vmap(grad(f, (0, 1)), (None, 0, None, None))(0.7, RATES, 1.0, 1.0)


def gradient_between_maps(f):
    inner = grad(total(vmap(f, (None, 0, None, None))), (0, 1))
    return vmap(jit(inner), (None, None, 0, None))(0.7, RATES, STARTS, 1.0)


def jacrev(f):
    return jax.jacrev(vmap(f, (None, 0, None, None)), (0, 1))(0.7, RATES, 1.0, 1.0)


def jacfwd(f):
    return jax.jacfwd(vmap(f, (None, 0, None, None)), (0, 1))(0.7, RATES, 1.0, 1.0)


def no_lanes(f):
    return jax.value_and_grad(total(vmap(f, (None, 0, None, None))), (0, 1))(
        0.7, RATES[:0], 1.0, 1.0
    )


def scanned_and_rematerialised(f):
    def loss(a):
        lanes = jax.checkpoint(vmap(f, (None, 0, 0, None)))
        return jax.lax.scan(lambda y, t: (lanes(a, RATES, y, t), None), RATES, STARTS)[0].sum()

    return grad(loss)(0.7)


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "program",
    [nested, gradient_in_each_lane, jacrev, no_lanes],
)
@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)
def test_jit_vmap_and_grad_compose_in_any_order(solver, program):
    assert_same(program, ours(solver))


@pytest.mark.parametrize("program", [gradient_between_maps, jacfwd, scanned_and_rematerialised])
@pytest.mark.core
def test_jit_vmap_and_grad_compose_with_fixed_steps(program):
    assert_same(program, ours(RK4(24)))


@pytest.mark.parametrize(
    "solver, program, size",
    [
        (Dopri5(), nested, 2**14),
        (RK4(24), nested, 2**13),  # Only the outer lanes are large.
        (RK4(24), jacrev, 2**14),
        (RK4(24), jacfwd, 2**14),
        (RK4(24), no_lanes, 2**14),
    ],
)
def test_large_lanes_which_a_cpu_runs_in_turn(solver, program, size):
    assert_same(program, ours(solver, size))


def test_a_large_failed_lane_adds_nothing():
    def loss(a, b):
        def lane(b):
            return solve(lambda y, t: -a * b * y, jnp.ones(2**14), [0, 1], solver=RK4(24))

        solution = vmap(lane)(b)
        return jnp.where(solution.ok, solution.ys[:, 1, 0], 0).sum()

    a_bar, b_bar = jit(grad(loss, (0, 1)))(1.0, np.array([np.nan, 2.0]))
    assert_allclose([a_bar, *b_bar], np.exp(-2) * np.array([-2, 0, -1]), rtol=1e-4)


def test_a_failed_lane_of_nested_maps_adds_nothing():
    def loss(a, rows, columns):
        def lane(row, column):
            return solve(lambda y, t: -a * row * column * y, 1.0, [0, 1], solver=RK4(24))

        solution = vmap(vmap(lane, (None, 0)), (0, None))(rows, columns)
        return jnp.where(solution.ok, solution.ys[..., 1], 0).sum()

    grads = jit(grad(loss, (0, 1, 2)))(1.0, np.array([np.nan, 2.0]), np.array([1.0, np.nan]))
    assert_allclose(np.hstack(grads), np.exp(-2) * np.array([-2, 0, -1, -2, 0]), rtol=1e-4)


@pytest.mark.core
def test_each_lane_takes_the_steps_that_it_takes_alone(x64):
    def lane(speed):
        return solve(lambda y, t: jnp.cos(speed * t) * y, 1.0, [0, 0.3, 1], solver=Dopri5())

    speeds = np.array([0.1, 5.0, 50.0])
    together, alone = vmap(lane)(speeds), [lane(jnp.asarray(speed)) for speed in speeds]
    assert_array_equal(together.num_steps, [one.num_steps for one in alone])
    assert_array_equal(together.num_evals, [one.num_evals for one in alone])
    assert_allclose(together.ys, [one.ys for one in alone], rtol=1e-11)
    assert together.num_steps[2] > 5 * together.num_steps[0]


@pytest.mark.unoptimized
@pytest.mark.parametrize("mapping", ["haiku", "nested"])
def test_shared_parameters_have_one_accumulator(mapping):
    lanes, width = 64, 256

    def lane(x):
        net = hk.nets.MLP([width, width, 2], activation=jnp.tanh)
        return odeint(lambda y, t: net(y), x, [0, 1], solver=Dopri5(checkpoints=4))[1]

    mapped = {
        "haiku": hk.vmap(lane, split_rng=False),
        "nested": lambda x: vmap(vmap(lane))(x.reshape(8, 8, 2)),
    }[mapping]
    model, x = hk.transform(lambda x: mapped(x).sum()), np.ones((lanes, 2), np.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    program = jit(grad(model.apply)).lower(params, None, x).compile()
    shapes = set(re.findall(r"f32\[([\d,]+)\]", program.as_text()))
    assert max(np.prod(np.int64(shape.split(","))) for shape in shapes) < lanes * width**2 / 6
    if jax.default_backend() == "cpu":  # On a GPU, the workspace of cuBLAS alone takes 32 MiB.
        assert program.memory_analysis().temp_size_in_bytes < lanes * width**2 * 4 / 6


@pytest.mark.parametrize("split_rng", [False, True])
def test_hk_vmap_decides_whether_lanes_share_a_draw(split_rng):
    def draw(x):
        return x + jax.random.normal(hk.next_rng_key())

    def lane(x):
        return odeint(lambda y, t: draw(0.0), x, [0, 1], solver=RK4(1))[1]

    got, expected = (
        jit(hk.transform(hk.vmap(fn, split_rng=split_rng)).apply)({}, jax.random.key(0), RATES * 0)
        for fn in (lane, draw)
    )
    assert_allclose(got, expected, rtol=1e-5)
    assert len(set(got.tolist())) == (3 if split_rng else 1)
