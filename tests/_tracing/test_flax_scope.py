"""Flax and Equinox modules work in a field, and writes to their variables are refused."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import Euler, lift, odeint

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("standard_promotion")]

KEY = jax.random.key(0)
X = np.array([[0.5, -1.0], [2.0, 0.3], [-0.7, 0.1], [0.2, 1.5]], np.float32)
W = np.array([[0.3, -0.8], [0.6, 0.4]], np.float32)


def import_nnx():
    """NNX uses private names of JAX, so it may fail to import on the newest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def end(func, y0, *args):
    return odeint(func, y0, [0, 1], *args, solver=Euler(2))[1]


def linen_loss(w):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, y):
            h = nn.Dense(2, use_bias=False, name="dense")(y)
            return jnp.tanh(nn.BatchNorm(False, use_bias=False, use_scale=False, name="norm")(h))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            net = Net(name="net")
            net(x)
            pure, variables = net.unbind()
            return end(lambda y, t: pure.apply(variables, y, mutable=True)[0], x)

    variables = {"params": {"net": {"dense": {"kernel": w}}}}
    y, new = Model().apply(variables, X, mutable=["batch_stats"])
    return (y**2).sum(), new["batch_stats"]["net"]["norm"]["mean"]


def nnx_loss(w):
    nnx = import_nnx()
    dense = nnx.Linear(2, 2, use_bias=False, kernel_init=lambda *_: w, rngs=nnx.Rngs(0))
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    net = nnx.Sequential(dense, norm, jnp.tanh)
    net(X)
    return (end(lambda y, t: nnx.clone(net)(y), X) ** 2).sum(), norm.mean[...]


def equinox_loss(w):
    dense = eqx.tree_at(lambda m: m.weight, eqx.nn.Linear(2, 2, use_bias=False, key=KEY), w.T)
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    net = jax.vmap(lambda y, s: norm(dense(y), s), (0, None), (0, None), axis_name="batch")
    _, state = net(X, state)
    y = end(lambda y, t: jnp.tanh(net(y, state)[0]), X)
    return (y**2).sum(), state.get(norm.batch_state_index)[0]


@jax.jit
@jax.grad
def plain_gradient(w):
    y = X
    for _ in range(2):
        h = y @ w
        y = y + 0.5 * jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5))
    return (y**2).sum()


@pytest.mark.parametrize("loss", [linen_loss, nnx_loss, equinox_loss])
def test_batch_norm_has_the_gradient_of_a_plain_function_and_is_updated_once(loss):
    gradient, mean = jax.jit(jax.grad(loss, has_aux=True))(W)
    assert_allclose(gradient, plain_gradient(W), rtol=1e-4, atol=1e-5)
    assert_allclose(mean, 0.01 * (X @ W).mean(0), rtol=1e-4)


def test_nnx_dropout_has_one_mask_per_solve():
    nnx = import_nnx()

    @nnx.jit
    def solve(dropout):
        dropout(jnp.ones(64))
        return end(lambda y, t: nnx.clone(dropout)(y), jnp.ones(64))

    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    first, second = np.asarray(solve(dropout)), np.asarray(solve(dropout))
    assert set(first) == set(second) == {1, 4} and (first != second).any()


def test_a_linen_parameter_created_in_the_field_is_refused():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return end(lambda y, t: nn.Dense(2)(y), x)

    with pytest.raises(ValueError, match=r"Flax variables: params/Dense_0/.*once before the solve"):
        Model().init(KEY, X)


def test_a_write_by_a_bound_linen_module_is_refused():
    norm = nn.BatchNorm(False, use_bias=False, use_scale=False)
    stats = {"batch_stats": {"mean": np.zeros(2, np.float32), "var": np.ones(2, np.float32)}}
    bound = norm.bind(stats, mutable=["batch_stats"])
    with pytest.raises(ValueError, match=r"batch_stats/mean.*unbind"):
        end(lambda y, t: bound(y), X)


@pytest.mark.parametrize(
    "case", ["batch_norm", "jit", "update", "dropout", "vmap", "lazy", "lazy_in_a_dict"]
)
def test_a_write_to_nnx_variables_is_refused(case):
    nnx = import_nnx()

    class Lazy(nnx.Module):
        def __call__(self, y):
            self.gain = nnx.Param(jnp.ones(2))
            return self.gain * y

    def call(net, y):
        return net(y)

    def split_and_update(net, y):
        copy = nnx.clone(net)
        dy = copy(y)
        nnx.update(net, nnx.state(copy))
        return dy

    make, use = {
        "batch_norm": (lambda: nnx.BatchNorm(2, rngs=nnx.Rngs(0)), call),
        "jit": (lambda: nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.jit(call)),
        "update": (lambda: nnx.BatchNorm(2, rngs=nnx.Rngs(0)), split_and_update),
        "dropout": (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), call),
        "vmap": (lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.vmap(call, in_axes=(None, 0))),
        "lazy": (Lazy, call),
        "lazy_in_a_dict": (dict, lambda net, y: net.setdefault("gain", nnx.Param(jnp.ones(2))) * y),
    }[case]

    def solve():
        return end(lambda y, t, net: use(net, y), X, make())

    with pytest.raises(ValueError, match=r"Flax NNX variables.*nnx\.clone"):
        jax.eval_shape(solve)


class Counter(eqx.Module):
    index: eqx.nn.StateIndex

    def __init__(self):
        self.index = eqx.nn.StateIndex(np.float32(1))

    def __call__(self, y, state):
        count = state.get(self.index)
        return count * y, state.set(self.index, count + 1)


def test_an_equinox_state_must_be_copied():
    counter, state = eqx.nn.make_with_state(Counter)()
    assert end(lambda y, t: counter(y, jax.tree.map(lambda x: x, state))[0], 1.0) == 2.25
    with pytest.raises(ValueError, match=r"Equinox State: state\..*pass a copy"):
        lift(lambda y: counter(y, state)[0], 1.0)


def test_an_equinox_state_that_leaves_the_field_is_refused():
    counter, state = eqx.nn.make_with_state(Counter)()

    def field(y, t):
        nonlocal state
        dy, state = jax.vmap(counter, (0, None), (0, None))(y, state)
        return dy

    with pytest.raises(ValueError, match=r"Equinox State: state\..*once before the solve"):
        end(field, X)


@pytest.mark.parametrize(
    "module",
    [
        lambda: nn.Dense(2).bind({"params": {"kernel": np.eye(2), "bias": np.zeros(2)}}),
        lambda: import_nnx().Linear(2, 2, rngs=import_nnx().Rngs(0)),
        lambda: eqx.nn.Linear(2, 2, key=jax.random.key(0)),
    ],
    ids=["linen", "nnx", "equinox"],
)
def test_a_module_that_takes_no_time_gets_advice(module):
    with pytest.raises(TypeError, match=r"no time argument.*lambda y, t: module\(y\)"):
        odeint(module(), np.ones(2), [0, 1])


def test_an_error_inside_a_wrapper_module_is_not_blamed_on_its_signature():
    def field(y, t, rate):
        raise ValueError("the user's own")

    with pytest.raises(ValueError, match=r"^the user's own"):
        odeint(eqx.Partial(field, rate=1.0), np.ones(2), [0, 1])
