"""A large batch is solved in tiles, and its slow lanes are deferred, with the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hk_ode
from hk_ode._primitives import tiles

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU takes tiles")

DOPRI5 = hk_ode.Dopri5(checkpoints=16)
LANES = 37
ENDS = np.float32(np.where(np.arange(LANES) % 6 == 1, 30, 0.5) * np.linspace(1, 2, LANES))
STARTS = np.linspace(0.5, 1.5, LANES, dtype=np.float32)
SPEEDS = np.linspace(1, 0.6, LANES, dtype=np.float32)


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_SIZES", (8, 8))


def rotated(shared, start, speed, end, solver=DOPRI5, **options):
    def field(y, t):
        return shared * speed * jnp.stack([-y[1], y[0]])

    times = end * jnp.array([0, 0.4, 1])
    return hk_ode.solve(field, jnp.stack([start, 0 * start]), times, solver=solver, **options)


def lane(*args):
    return rotated(*args).ys[1:, 0].sum()


def exact(shared, start, speed, end):
    return start * jnp.cos(shared * speed * end * jnp.array([0.4, 1])).sum()


def batch(fn):
    return lambda *args: jax.vmap(fn, (None, 0, 0, 0))(*args).sum()


def test_every_lane_takes_the_steps_and_has_the_status_that_it_would_in_a_small_batch():
    solve = jax.vmap(lambda *args: rotated(1.0, *args, mxstep=100))
    args = np.where(np.arange(LANES) == 9, np.nan, STARTS), SPEEDS, ENDS
    tiled, whole = jax.tree.map(lambda x: x[-31:], solve(*args)), solve(*(x[-31:] for x in args))
    assert len(set(whole.status.tolist())) == 3
    np.testing.assert_array_equal(tiled.status, whole.status)
    np.testing.assert_allclose(tiled.num_steps, whole.num_steps, rtol=0.02)  # Rounding may differ.
    np.testing.assert_allclose(tiled.ys, whole.ys, atol=2e-5)


def work(monkeypatch, lanes, longest):
    """The calls of the field in a batch where one lane in 8 is slow, and each lane's own count."""
    monkeypatch.setattr(tiles, "effects_of", lambda functions: set())
    calls = []

    def solve(end):
        def field(y, t):
            jax.debug.callback(calls.append, y)
            return jnp.stack([-y[1], y[0]])

        return hk_ode.solve(
            field, jnp.ones(2), jnp.stack([0 * end, end]), solver=hk_ode.Bosh3(), rtol=1e-2
        )

    evals = jax.vmap(solve)(
        np.where(np.arange(lanes) % 8, 0.5, longest).astype(np.float32)
    ).num_evals
    jax.effects_barrier()
    return len(calls), np.asarray(evals)


def test_the_work_of_a_batch_does_not_follow_its_slowest_lane(monkeypatch):
    calls, evals = work(monkeypatch, 64, 30)
    assert evals.sum() < calls < 2.5 * evals.sum() < evals.size * evals.max() / 2


def test_shared_and_own_gradients_are_right_and_a_failed_lane_that_is_left_out_spoils_none():
    def loss(fn, shared, starts, *others):
        starts = starts.at[3].set(jnp.nan if fn is lane else 0)
        return jnp.nansum(jax.vmap(fn, (None, 0, 0, 0))(shared, starts, *others))

    args = 1.0, jnp.asarray(STARTS), SPEEDS, ENDS
    found, expected = (
        jax.jit(jax.grad(loss, (1, 2, 3, 4)), static_argnums=0)(fn, *args) for fn in (lane, exact)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: jax.vmap(jax.grad(fn), (None, 0, 0, 0)),
        lambda fn: jax.jacfwd(jax.grad(batch(fn))),
    ],
    ids=["a gradient in each lane", "a second derivative"],
)
def test_other_derivatives_are_right(transform):
    found, expected = (jax.jit(transform(fn))(1.0, STARTS, SPEEDS, ENDS) for fn in (lane, exact))
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.unoptimized
@pytest.mark.four_devices
@pytest.mark.parametrize("size", [8, 16], ids=["tiles", "stragglers"])
def test_each_device_divides_its_own_lanes(size, monkeypatch):
    monkeypatch.setattr(tiles, "_SIZES", (size, size))
    monkeypatch.setattr(tiles, "_COSTLY", 1)

    def total(fn, *args):
        mesh, split = jax.sharding.Mesh(jax.devices()[:2], "lanes"), jax.P("lanes")
        specs = {"in_specs": (jax.P(), split, split, split), "out_specs": split}
        return jax.shard_map(lambda *x: batch(fn)(*x)[None], mesh=mesh, **specs)(*args).sum()

    args = 1.0, np.tile(STARTS, 2), np.tile(SPEEDS, 2), np.append(ENDS, ENDS / 3)
    found, expected = (
        jax.jit(jax.grad(total, 1), static_argnums=0)(f, *args) for f in (lane, exact)
    )
    np.testing.assert_allclose(found, expected, rtol=2e-4)


@pytest.fixture
def _stragglers(monkeypatch):
    """The batch is too small for tiles, and its field counts as costly."""
    monkeypatch.setattr(tiles, "_SIZES", (16, 16))
    monkeypatch.setattr(tiles, "_COSTLY", 1)


@pytest.mark.usefixtures("_stragglers")
@pytest.mark.parametrize("solver", [DOPRI5, hk_ode.Adams(checkpoints=2048)], ids=repr)
def test_the_gradient_is_right_if_the_slowest_lanes_finish_apart(solver):
    """Dopri5's slow lanes overwrite the whole tape, and Adams's leave the others' steps on it."""

    def own(*args):
        return rotated(*args, solver=solver).ys[1:, 0].sum()

    def loss(fn, shared, starts, *others):
        starts = starts.at[3].set(0 if fn is exact else jnp.nan)
        return jnp.nansum(jax.vmap(fn, (None, 0, 0, 0))(shared, starts, *others))

    args = 1.0, jnp.asarray(STARTS), SPEEDS, ENDS / 3
    found, expected = (
        jax.jit(jax.value_and_grad(loss, (1, 2, 3, 4)), static_argnums=0)(fn, *args)
        for fn in (own, exact)
    )
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


@pytest.mark.usefixtures("_stragglers")
def test_finished_lanes_cost_little_while_the_slowest_go_on(monkeypatch):
    calls, evals = work(monkeypatch, 32, 20)
    assert evals.sum() < calls < 0.4 * 32 * evals.max()


@pytest.mark.unoptimized
@pytest.mark.usefixtures("_stragglers")
def test_the_slowest_lanes_keep_their_dense_output():
    def halfway(end):
        return rotated(1.0, jnp.ones(()), 1.0, end, dense=256).evaluate(end / 2)[0]

    np.testing.assert_allclose(jax.jit(jax.vmap(halfway))(ENDS / 3), np.cos(ENDS / 6), atol=1e-4)


@pytest.mark.usefixtures("_stragglers")
@pytest.mark.parametrize("room", [32, 8], ids=["any lane may be implicit", "only a quarter could"])
@pytest.mark.unoptimized
def test_the_slowest_lanes_of_the_default_solver_may_be_stiff(room, monkeypatch):
    monkeypatch.setattr("hk_ode._methods.switching._JACOBIAN_ENTRIES", room)
    rates = np.float32(np.where(np.arange(32) % 8, 1, 300))

    def loss(a):
        def one(rate):
            def field(y, t):
                return -rate * (y - a * jnp.cos(t)) - a * jnp.sin(t)

            return hk_ode.solve(field, a, [0, 3], rtol=1e-4, atol=1e-4)

        solution = jax.vmap(one)(rates)
        return solution.ys[:, -1].sum(), solution.num_steps

    slope, steps = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    assert slope == pytest.approx(32 * np.cos(3), rel=1e-3)
    assert (steps.max() < 200) == (room == 32)  # Explicit steps alone would number over 200.
