"""Which operations of a field are taken for switches. Nothing here is solved."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from hk_ode._jax.graph import Graph
from hk_ode._switches.detection import find_switches

pytestmark = pytest.mark.core

KNOTS = np.linspace(0, 1, 7, dtype=np.float32)
MATRIX = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
ACTIVATIONS = """celu elu gelu glu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu
log_sigmoid log_softmax log1mexp logsumexp mish relu relu6 selu sigmoid silu soft_sign softmax
softplus sparse_plus sparse_sigmoid squareplus standardize swish tanh""".split()  # noqa: SIM905
# The slopes of these are continuous too, so a flow's divergence is.
SMOOTH = """celu elu gelu glu log_sigmoid log_softmax logsumexp mish sigmoid silu soft_sign softmax
softplus sparse_plus squareplus standardize tanh""".split()  # noqa: SIM905


def findings(field, size=4):
    def slope(y, t):
        return y + jnp.sum(field(y, t))

    return find_switches(*Graph.trace(slope, jnp.zeros(size), jnp.zeros(())))


def counts(field, size=4):
    """The numbers of searched and of timed levels."""
    found = findings(field, size)
    assert found.obstacle is None
    return tuple(sum(s.size for s in found.switches if s.is_timed == x) for x in (False, True))


def network(activation):
    def field(y, t):
        hidden = y.reshape(-1, 4) @ MATRIX + MATRIX[:1]
        hidden = hidden + activation(hidden @ MATRIX + t).sum(-1, keepdims=True).reshape(-1, 1)[:1]
        return (jnp.tanh(hidden) @ MATRIX).ravel()

    return field


def whole(name):
    fn = getattr(jax.nn, name)
    return (lambda x: fn(x, -1, keepdims=True)) if name == "logsumexp" else fn


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_activation_is_a_switch(name):
    assert findings(network(whole(name)), 12) is None


def divergence(field, mode):
    return lambda y, t: jnp.trace(mode(field)(y, t)) + field(y, t)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("name", SMOOTH)
def test_the_slope_of_a_smooth_activation_is_no_switch(name, mode):
    assert findings(divergence(network(whole(name)), mode), 12) is None


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(
    "kinked",
    [jax.nn.relu, jax.nn.leaky_relu, jax.nn.selu, jnp.abs, lambda x: jnp.maximum(x, 0.5)],
)
def test_the_slope_of_a_kink_is_a_switch(kinked, mode):
    assert counts(divergence(network(kinked), mode), 12) == (12, 0)


def test_no_haiku_layer_is_a_switch():
    def layers(y, t):
        x = y.reshape(2, 4, 2) + t
        x = hk.MultiHeadAttention(1, 2, w_init=hk.initializers.Constant(1))(x, x, x)
        x = hk.LayerNorm(-1, True, True)(x) + hk.RMSNorm(-1)(x) + hk.GroupNorm(2)(x)
        x = hk.BatchNorm(True, True, 0.9)(x, is_training=True) + hk.InstanceNorm(True, True)(x)
        x = hk.max_pool(hk.Conv1D(2, 3)(x), (1, 2, 1), 1, "SAME") + hk.SpectralNorm()(x)
        x = hk.dropout(hk.next_rng_key(), 0.5, hk.avg_pool(x, (1, 2, 1), 1, "SAME"))
        core = hk.DeepRNN([hk.LSTM(2), jax.nn.leaky_relu, hk.GRU(2)])
        x, _ = hk.dynamic_unroll(core, x, core.initial_state(4))
        return hk.nets.MLP([3, 2], activation=jax.nn.elu)(x).ravel()

    model, key = hk.transform_with_state(layers), jax.random.key(0)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        shapes = jax.eval_shape(model.init, key, jnp.zeros(16), 0.0)
        variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
        assert findings(lambda y, t: model.apply(*variables, key, y, t)[0], 16) is None


@jax.custom_jvp
def spike(x):
    return jnp.where(x > 0, 1.0, 0.0)


spike.defjvp(lambda x, dx: (spike(*x), dx[0] * jax.nn.sigmoid(*x)))


def huber(y, t):
    width = jnp.asarray(KNOTS)[3]
    return jnp.where(jnp.abs(y) < width, y**2 / 2, width * (jnp.abs(y) - width / 2))


def clipped_norm(y, t):
    rows = y.reshape(2, 2)
    norms = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return jnp.where(norms > 3, 3 * rows / norms, rows).ravel()


def newton(y, t):
    return lax.while_loop(lambda x: jnp.abs(x**2 - y).max() > 1e-6, lambda x: (x + y / x) / 2, y)


CONTINUOUS = {
    "kinks": lambda y, t: jnp.maximum(y, t) + jnp.abs(y) + jnp.clip(y, 0, 1) + jnp.sort(y),
    "interp": lambda y, t: jnp.interp(y + t, KNOTS, KNOTS**2),
    "guarded root": lambda y, t: jnp.where(y > 0, jnp.sqrt(jnp.where(y <= 0, 1, y)), 0),
    "bare root": lambda y, t: jnp.where(y[0] > 0, jnp.sqrt(2 * 9.81 * y[0]), 0),
    "ramp": lambda y, t: jnp.where(t < 0.1, 10 * t - 1, 0),
    "ramp by product": lambda y, t: (t > 3.6).astype(float) * (t - 3.6),
    "quadratic drag": lambda y, t: jnp.sign(y) * y**2,
    "signed root": lambda y, t: jnp.sign(y[0] - y[1]) * jnp.sqrt(jnp.abs(y[0] - y[1])),
    "branch": lambda y, t: lax.cond(y[0] > 1, lambda x: x**2, lambda x: x, y[0]),
    "soft threshold": lambda y, t: jnp.sign(y) * jnp.maximum(jnp.abs(y) - 1, 0),
    "series near 0": lambda y, t: jnp.where(jnp.abs(y) < 1e-4, 1, jnp.sin(y) / y),
    "huber": huber,
    "clipped norm": clipped_norm,
    "squared relu's slope": lambda y, t: jax.grad(lambda y: (jax.nn.relu(y) ** 2).sum())(y),
    "equality": lambda y, t: jnp.where(y == 0, 1, jnp.sinc(y)) + jnp.nan_to_num(y),
    "an even function of a sign": lambda y, t: jnp.cos(jnp.where(y >= 0, 1.0, -1.0)) * (y + 1),
    "a rule of the user's": lambda y, t: spike(y),
    "straight through": lambda y, t: y + lax.stop_gradient(jnp.round(y) - y),
    "constants": lambda y, t: jnp.where(jnp.asarray(KNOTS[:4]) > 0.2, y, 1),
    "linear algebra": lambda y, t: jnp.linalg.pinv(MATRIX + t) @ y * jnp.linalg.det(MATRIX * t),
    "matrix exponential": lambda y, t: jax.scipy.linalg.expm(MATRIX * t) @ y,
    "special functions": lambda y, t: special.ndtr(y) + special.i0(y) + jnp.hypot(y, y[0]),
    "score": lambda y, t: jax.grad(lambda y: special.logsumexp(y, b=KNOTS[1:5]))(y),
    "forces": lambda y, t: jax.grad(lambda y: jnp.linalg.norm(y) + jnp.hypot(y[0], y[1]))(y),
    "iteration": newton,
    "polar coordinates": lambda y, t: jnp.cos(2 * jnp.arctan2(y[1], y[0]) - t),
    "an angle far from its cut": lambda y, t: jnp.arctan2(y, 2.0) + jnp.arctan2(t, jnp.exp(y)),
    "long loop": lambda y, t: lax.fori_loop(0, 10**4, lambda _, x: jax.nn.leaky_relu(x), y),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_field_has_no_switch(name):
    assert findings(CONTINUOUS[name]) is None


def where(condition):
    return jnp.where(condition, 1.0, 0.0)


SWITCHED = {
    "threshold": (lambda y, t: where(y[0] < 1), 1, 0),
    "each entry": (lambda y, t: jnp.sign(y), 4, 0),
    "one difference": (lambda y, t: jnp.sign(y[0] - y[1]) + where(y[1] >= y[0]), 1, 0),
    "copysign": (lambda y, t: jnp.copysign(2, y[0]), 1, 0),
    "slope of a 1-norm": (lambda y, t: jax.grad(lambda y: jnp.linalg.norm(y, 1))(y), 4, 0),
    "an angle": (lambda y, t: jnp.sin(jnp.arctan2(y[1], y[0]) / 2), 1, 0),
    "not saturated": (lambda y, t: where(jnp.clip(y[0], -1, 1) == y[0]), 2, 0),
    "saturated by a wave": (lambda y, t: where(jnp.minimum(jnp.sin(t), 0.5) != jnp.sin(t)), 1, 0),
    "heaviside": (lambda y, t: jnp.heaviside(y[0], 0.5), 1, 0),
    "a tiny jump": (lambda y, t: jnp.where(y[0] > 0, 1e-12 - y[0], -y[0]), 1, 0),
    "at one of two roots": (lambda y, t: jnp.where(jnp.abs(y[0]) < 1, y[0], 1), 1, 0),
    "at one of two factors": (lambda y, t: jnp.where(y[0] * y[1] > 0, y[0], 0), 1, 0),
    "across entries": (lambda y, t: jnp.where(y[:, None] > 0, y[None], 0).sum(0), 4, 0),
    "behind a narrow gate": (lambda y, t: where((jnp.abs(y[1] - 77) < 1e-4) & (y[0] > 0)), 2, 0),
    "a moving threshold": (lambda y, t: where(y[0] > t), 1, 0),
    "curved in time": (lambda y, t: where(jnp.sin(t) > 0), 1, 0),
    "window": (lambda y, t: where((t > 1) & (2 * t < 3)), 0, 2),
    "a time for each row": (lambda y, t: where(jnp.broadcast_to(t, (4,)) > 1), 0, 1),
    "a narrow, late window": (lambda y, t: where((t >= 86400) & (t < 86401)), 0, 2),
    "a small, late step": (lambda y, t: jnp.where(t > 2020, 0.01 + (t - 2020), 0), 0, 1),
    "out of infinity": (lambda y, t: 1 / jnp.where(t < 1, jnp.inf, 2), 0, 1),
    "a sign as a quotient": (lambda y, t: y / jnp.abs(y), 4, 0),
    "duty cycle": (lambda y, t: where(t % 24 < 8), 0, 2),
    "fmod": (lambda y, t: jnp.fmod(t, 2.0), 0, 1),
    "quotient": (lambda y, t: t // 2, 0, 1),
    "held input": (lambda y, t: jnp.asarray(KNOTS)[(10 * t).astype(int)], 0, 1),
    "sorted search": (lambda y, t: jnp.asarray(KNOTS)[jnp.searchsorted(KNOTS, t)], 0, 3),
    "roundings": (lambda y, t: jnp.round(y[0]) + jnp.ceil(y[1]), 2, 0),
    "in a call": (lambda y, t: jax.checkpoint(jax.jit(jnp.sign))(y[0]), 1, 0),
    "in a branch": (lambda y, t: lax.cond(t > 1, jnp.sign, jnp.sin, y[0]), 1, 1),
    "in a loop": (
        lambda y, t: lax.fori_loop(0, 3, lambda i, x: x + where(t > KNOTS[1] * i.astype(float)), t),
        0,
        3,
    ),
}


@pytest.mark.parametrize("name", SWITCHED)
def test_switches_are_found_once_each(name):
    field, *expected = SWITCHED[name]
    assert counts(field) == tuple(expected)


@pytest.mark.parametrize(
    "diode", [jax.nn.relu, lambda x: jnp.maximum(x, 0), lambda x: jnp.where(x > 0, x, 0)]
)
def test_a_kink_is_located_if_it_can_hide_a_pulse_of_its_forcing(diode):
    found = findings(lambda y, t: diode(jnp.sin(t) - y[0]))
    assert [switch.is_kink for switch in found.switches] == [True] and not found.may_slide
    assert findings(lambda y, t: diode(t - y[0]) + jnp.sin(t)) is None
    assert findings(lambda y, t: diode(y @ MATRIX + jnp.sin(t))) is None
    assert findings(lambda y, t: diode(y + jnp.sin(t)), 2000) is None


def found_in(field):
    return find_switches(*Graph.trace(lambda y, t: jnp.stack(field(*y)), jnp.zeros(3), 0.0))


def test_a_mode_in_the_state_is_no_switch():
    assert found_in(lambda x, v, mode: [v, where(mode > 0), 0 * mode]) is None
    assert found_in(lambda x, v, mode: [v, where(mode > 0), x]) is not None


def test_only_a_switch_that_drives_its_own_argument_can_slide():
    assert found_in(lambda x, v, z: [v, -jnp.sign(v), z]).may_slide
    assert not found_in(lambda x, v, z: [v, -jnp.sign(x), z]).may_slide


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (x, None), lambda _, bar: (bar,))

OUT_OF_REACH = {
    "rank": lambda y, t: y[jnp.argmax(y)] * y[jnp.argmin(y) - 1],
    "their rank": lambda y, t: y[jnp.argsort(-y)[0] - 1],
    "by their rank": lambda y, t: jax.grad(jnp.max)(y),
    "more than 1024": lambda y, t: jnp.sign(jnp.tile(y, 300)).sum(),
    "inside the scan": lambda y, t: lax.fori_loop(0, 10**4, lambda _, x: x - jnp.sign(x), y),
    "inside the while": lambda y, t: lax.while_loop(lambda x: x < 9, lambda x: x + jnp.sign(x), t),
    "no forward-mode": lambda y, t: jnp.sign(reverse_only(y)),
}


@pytest.mark.parametrize("cause", OUT_OF_REACH)
def test_a_switch_that_cannot_be_located_is_named_with_its_line(cause):
    field = OUT_OF_REACH[cause]
    obstacle = findings(field).obstacle
    assert cause in obstacle
    assert f"test_detection.py:{field.__code__.co_firstlineno}:" in obstacle
