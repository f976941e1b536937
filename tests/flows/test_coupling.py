"""A field that couples rows is refused from its structure alone, and no other field is."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hk_ode
from hk_ode import CNF, ODEfunc, Standardize

from .tools import KEY, shapes_at_init

pytestmark = pytest.mark.usefixtures("standard_promotion")

# All axes have the same size, so that the check cannot tell them apart by size.
X = np.ones((4, 4, 4), np.float32)


def attention(y):
    return hk.MultiHeadAttention(2, 2, w_init=jnp.zeros, model_size=4)(y, y, y)


def recurrent(y):
    return hk.dynamic_unroll(hk.GRU(4), y, jnp.zeros((4, 4)), time_major=False)[0]


# Each mixes the entries along axis 1, and keeps those along axis 0 apart.
COUPLED = {
    "attention": attention,
    "recurrent": recurrent,
    "convolution": lambda y: hk.Conv1D(4, 3)(y),
    "pooling": lambda y: hk.avg_pool(y, (1, 2, 1), 1, "SAME"),
    "mean": lambda y: y - y.mean(1, keepdims=True),
    "distances": lambda y: jnp.exp(-((y[:, None] - y[:, :, None]) ** 2)).sum(1),
    "flattened": lambda y: hk.Linear(16)(y.reshape(4, 16)).reshape(y.shape),
    "transposed": lambda y: y.swapaxes(1, 2),
    "roll": lambda y: jnp.roll(y, 1, 1),
    "flip": lambda y: y[:, ::-1],
    "cumsum": lambda y: y.cumsum(1),
    "first": lambda y: y - y[:, :1],
    "difference": lambda y: y - jnp.pad(y[:, 1:], [(0, 0), (0, 1), (0, 0)]),
    "branch": lambda y: jax.lax.cond(True, jax.nn.tanh, lambda y: jax.nn.softmax(y, 1), y),
}
INDEPENDENT = {
    "a flow": lambda y: Standardize(0, 2)(y),
    "layer norm": lambda y: hk.LayerNorm(-1, True, True)(y),
    "merged rows": lambda y: hk.BatchApply(hk.nets.MLP([3, 4]))(y),
    "pointwise convolution": lambda y: hk.Conv1D(4, 1)(y),
    "columns": lambda y: jnp.stack([y[..., 1], -y[..., 0], *jnp.unstack(y, axis=2)[2:]], -1),
    "indexed": lambda y: y.T[np.array([1, 0, 3, 2])].T.at[..., 0].set(y.sum(-1)),
    "row by row": lambda y: jnp.stack([row * row.sum(-1, keepdims=True) for row in y]),
    "mapped": lambda y: jax.lax.map(jax.vmap(lambda row: jnp.outer(row, row) @ row), y),
    "doubled": lambda y: jnp.subtract(*jnp.split(jnp.sin(jnp.concatenate([y, 2 * y])), 2)),
    "halves": lambda y: jnp.concatenate([jnp.sin(y[:1]), y[1:]]) + y,
    "potential": jax.grad(lambda y: jnp.cos(y.sum(-1)).sum()),
    "linear solve": lambda y: jnp.linalg.solve(jnp.eye(4) + y[..., None], y[..., None])[..., 0],
    "inner solve": lambda y: hk_ode.odeint(lambda y, t: -y, y, [0, 1])[1],
}


def trace(field, event_ndims=1):
    def model():
        return CNF(ODEfunc(lambda y, t: field(y)), event_ndims=event_ndims).velocity(X, 0.0)

    shapes_at_init(model)


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_axes_must_be_part_of_the_event(name):
    with pytest.raises(ValueError, match=r"couples the rows of y along axis 1.*event_ndims"):
        trace(COUPLED[name])
    trace(COUPLED[name], event_ndims=2)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_allowed(name):
    trace(INDEPENDENT[name])


@pytest.mark.parametrize("use", ["log_prob", "matching_loss", "__call__"])
def test_batch_norm_is_refused_at_init_and_after_an_init_with_one_row(use):
    @hk.transform_with_state
    def model(x):
        func = ODEfunc(
            lambda y, t: hk.Linear(4, w_init=jnp.zeros)(hk.BatchNorm(1, 1, 0.9)(y, True))
        )
        return getattr(CNF(func, state_updates="discard"), use)(x)

    weights = jax.eval_shape(model.init, KEY, X[0, :1])
    with pytest.raises(ValueError, match="event_ndims"):
        jax.eval_shape(model.init, KEY, X[0])
    with pytest.raises(ValueError, match="event_ndims"):
        jax.eval_shape(model.apply, *weights, KEY, X[0])
