"""`jax.export` with a symbolic batch size."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import CNF, Dopri5, JaxDopri5, Jumps, ODEfunc, ODEnet, odeint

pytestmark = pytest.mark.unoptimized
X = np.linspace(0.5, 1, 6, dtype=np.float32).reshape(3, 2)


def export(fn):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), jnp.float32)
    return jax.export.export(jax.jit(fn))(batch)


def end(y, **options):
    return odeint(lambda y, t: -y, y, [0, 0.5, 1], **options)[-1]


@pytest.mark.parametrize(
    "fn",
    [
        end,
        jax.vmap(lambda y: end(y, solver=JaxDopri5())),
        jax.vmap(lambda y: end(y, solver=Dopri5())),
        jax.grad(lambda y: (end(y) ** 2).sum() * np.e / 2),
    ],
    ids=["state", "lanes of jax", "native lanes", "gradient"],
)
def test_a_solve(fn):
    assert_allclose(export(fn).call(X), X / np.e, rtol=1e-5)


def test_a_flow():
    model = hk.transform(lambda x: CNF(ODEfunc(ODEnet([]), "exact")).log_prob(x))
    params = model.init(jax.random.key(0), X)
    exported = export(lambda x: model.apply(params, None, x))
    assert_allclose(exported.call(X), model.apply(params, None, X), rtol=1e-5)


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda x: end(x, solver=JaxDopri5()), r"symbolic.*Dopri5\(\)"),
        (lambda x: end(x, atol=np.ones(2)), "symbolic.*one number"),
        (lambda x: odeint(jnp.add, 1.0, x[:, 0]), "output times symbolic.*pad"),
        (lambda x: end(1.0, jumps=Jumps(x[:, 0])), "jump times symbolic.*pad"),
    ],
)
def test_what_needs_a_known_size_is_refused(fn, message):
    with pytest.raises(ValueError, match=message):
        export(fn)
