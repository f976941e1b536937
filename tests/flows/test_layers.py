import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.special import expit

from hk_ode import ODELayer, ODEnet

from .tools import KEY, assert_gradient, normal, random_params, run, shapes_at_init

FORMULAS = {
    "ignore": lambda p, h, u: h,
    "concat": lambda p, h, u: h + u @ p["shift_w"],
    "scale": lambda p, h, u: h * (u @ p["gate_w"] + p["gate_b"]),
    "squash": lambda p, h, u: h * expit(u @ p["gate_w"] + p["gate_b"]),
    "concatscale": lambda p, h, u: h * (u @ p["gate_w"] + p["gate_b"]) + u @ p["shift_w"],
    "concatsquash": lambda p, h, u: h * expit(u @ p["gate_w"] + p["gate_b"]) + u @ p["shift_w"],
}

# The shape of x, and those of the context's leaves.
SHAPES = [
    ((3,), []),
    ((3,), [(2,)]),
    ((2, 3), []),
    ((9, 3), []),
    ((9, 3), [(2,)]),
    ((9, 3), [(9, 2)]),
    ((9, 3), [(1, 2)]),
    ((4, 2, 3), [(4, 1, 2)]),
    ((4, 4, 3), [(4, 2)]),
    ((1, 9, 3), [(1, 2)]),
    ((4, 1, 3), [(4, 2)]),
    ((4, 9, 3), [(4, 2), (), (4, 9, 1)]),
    ((4, 2, 9, 3), [(5,), (4, 3)]),
]


def by_rows(kind, p, x, t, leaves):
    out = np.empty((*x.shape[:-1], len(p["b"])))
    for row in np.ndindex(x.shape[:-1]):
        u = [[t]]
        for leaf in map(np.atleast_1d, leaves):
            u.append(leaf[tuple(i % n for i, n in zip(row, leaf.shape[:-1], strict=False))])
        out[row] = FORMULAS[kind](p, x[row] @ p["w"] + p["b"], np.concatenate(u))
    return out


@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.unoptimized
def test_each_kind_follows_its_formula(x64, kind):
    def model(cases):
        return [
            ODELayer(5, kind, name=f"case_{i}")(x, 0.3, dict(enumerate(leaves)) or None)
            for i, (x, leaves) in enumerate(cases)
        ]

    cases = [(normal(*x), [normal(*leaf, seed=1) for leaf in leaves]) for x, leaves in SHAPES]
    params = random_params(model, cases)
    for i, (out, (x, leaves)) in enumerate(zip(run(model, cases), cases, strict=True)):
        expected = by_rows(kind, params[f"case_{i}"], x, 0.3, leaves)
        assert_allclose(out, expected, atol=1e-12, strict=True, err_msg=str(SHAPES[i]))


def test_net_chains_layers_with_no_activation_at_the_ends(x64):
    def model(y, context):
        return ODEnet([4, 6], "concatscale", jnp.sin)(y, 0.3, context)

    y, context = normal(2, 7, 3), normal(2, 5)
    params, expected = random_params(model, y, context), y
    for i in range(3):
        p = params[f"ode_net/layer_{i}"]
        expected = by_rows("concatscale", p, np.sin(expected) if i else y, 0.3, [context])
    assert_allclose(run(model, y, context), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("rows", [1, 9])
def test_gradients_match_finite_differences(x64, rows):
    def model(y, t, context):
        return jnp.sum(ODEnet([4])(y, t, context) ** 2)

    args = normal(2, rows, 3), np.float64(0.3), normal(2, 2)
    apply = hk.transform(model).apply
    assert_gradient(lambda v: apply(v[0], None, *v[1:]), (random_params(model, *args), *args))


def test_parameters_have_their_names_and_start_within_the_fan_in_bound():
    model = hk.transform(lambda x, context: ODELayer(200)(x, 0.0, context))
    params = jax.jit(model.init)(KEY, np.ones(16), np.ones(3))["ode_layer"]
    shapes = {
        "w": (16, 200),
        "b": (200,),
        "gate_w": (4, 200),
        "gate_b": (200,),
        "shift_w": (4, 200),
    }
    assert {name: p.shape for name, p in params.items()} == shapes
    for name, p in params.items():
        assert_allclose(np.abs(p).max(), 0.25 if name in ("w", "b") else 0.5, rtol=0.05)


def test_compute_dtype_rounds_only_between_hidden_layers():
    def model(y, hidden, dtype):
        return ODEnet(hidden, compute_dtype=dtype, precision="highest")(y, 0.3)

    def change(hidden):
        rounded = run(lambda y: model(y, hidden, jnp.bfloat16), normal(9, 3))
        assert rounded.dtype == np.float32
        return abs(rounded - run(lambda y: model(y, hidden, None), normal(9, 3))).max()

    assert change([8]) == 0
    assert 1e-5 < change([8, 8]) < 3e-2


@pytest.mark.unoptimized
def test_bfloat16_serves_the_backward_products_too():
    def gradient(dtype):
        net = hk.transform(lambda y: (ODEnet([7, 7], compute_dtype=dtype)(y, 0.3) ** 2).sum())
        params = net.init(jax.random.key(0), y)
        return jax.jit(jax.grad(net.apply)), params

    y = normal(9, 3)
    (rounded, params), (exact, _) = gradient(jnp.bfloat16), gradient(None)
    lines = rounded.trace(params, None, y).lower(lowering_platforms=("cuda",)).as_text()
    hidden = [line for line in lines.splitlines() if "dot_general" in line and "<7x7x" in line]
    assert len(hidden) == 3 and not any("f32" in line.split("->")[0] for line in hidden)
    assert sum("f32" in line for line in hidden) == 1  # The forward product's sum is not rounded.
    got, wanted = (ravel_pytree(fn(params, None, y))[0] for fn in (rounded, exact))
    assert np.linalg.norm(got - wanted) < 1e-2 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda y: ODEnet(64), TypeError, "list of widths"),
        (lambda y: ODEnet([0]), ValueError, "at least 1"),
        (lambda y: ODEnet([4], "hyper"), ValueError, "'concatsquash'"),
        (lambda y: ODELayer(4, "hyper"), ValueError, "'concatsquash'"),
        (lambda y: ODEnet([4])(y, 0.0, jnp.ones((5, 4))), ValueError, "from the left"),
        (lambda y: ODEnet([4])(y, 0.0, jnp.ones((2, 5, 3, 4))), ValueError, "does not fit"),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(misuse, error, message):
    with pytest.raises(error, match=message):
        shapes_at_init(misuse, np.ones((2, 5, 3)))
