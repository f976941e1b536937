"""Fields built from linear layers that are modulated by the time and a context."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .checks import as_floats, check_choice, check_count, promoting

# The gate function of each kind of layer, and whether that kind has a shift.
_KINDS: dict[str, tuple[Callable[[jax.Array], jax.Array] | None, bool]] = {
    "concatsquash": (jax.nn.sigmoid, True),
    "concatscale": (lambda gate: gate, True),
    "squash": (jax.nn.sigmoid, False),
    "scale": (lambda gate: gate, False),
    "concat": (None, True),
    "ignore": (None, False),
}


class ODELayer(hk.Module):
    """A linear layer that is gated and shifted by the time and a context.

    The full form is `(x w + b) * gate(u gate_w + gate_b) + u shift_w`, with `u = [t, context]`. The
    parameters are `w` and `b` and, depending on the kind, `gate_w`, `gate_b` and `shift_w`.

    Args:
        width: the size of the output's last axis.
        kind: `"concatsquash"` has a sigmoid gate and a shift, and `"concatscale"` has a linear gate
            and a shift. `"squash"` and `"scale"` have the same gates and no shift. `"concat"` has
            only the shift, and `"ignore"` is a plain linear layer.
        precision: the precision of the matrix products, as in `jax.lax.Precision`. Inside a solve,
            the default is full precision.
        compute_dtype: a dtype such as `jnp.bfloat16` for the operands of `x w`. bfloat16 is also
            used for the products in the derivatives. The accumulation and the parameters keep the
            dtype of `x`.
        name: the module's name.
    """

    def __init__(
        self,
        width: int,
        kind: str = "concatsquash",
        *,
        precision: Any = None,
        compute_dtype: Any = None,
        name: str | None = None,
    ):
        super().__init__(name=name or "ode_layer")
        check_choice("The kind of layer", kind, tuple(_KINDS))
        self._width = check_count("width", width, 1)
        self._kind, self._precision, self._compute_dtype = kind, precision, compute_dtype

    @promoting()
    def __call__(self, x: jax.Array, t: Any, context: Any = None) -> jax.Array:
        """Applies the layer.

        Each leaf of `context` has shape `(..., C)`, and its leading axes are aligned with the axes
        of `x` from the left.
        """
        gating, shifts = _KINDS[self._kind]
        fan_in = x.shape[-1]
        w = self._parameter("w", (fan_in,), fan_in, x.dtype)
        b = self._parameter("b", (), fan_in, x.dtype)
        features = context_features(context if gating or shifts else None, x)
        size = features.shape[-1]
        # A gate that all rows share gets the shape of the bias, so XLA compiles fewer kernels.
        if features.size == size:
            features = features.reshape(size)
        t = jnp.asarray(t, x.dtype)

        gate = None
        if gating:
            gate_w = self._parameter("gate_w", (size,), size, x.dtype)
            gate_b = self._parameter("gate_b", (), size, x.dtype)
            gate = gating(self._project(gate_w, t, features, gate_b))
            b = b * gate
        if shifts:
            shift_w = self._parameter("shift_w", (size,), size, x.dtype)
            b = b + self._project(shift_w, t, features)
        if gate is None:
            return self._matmul(x, w) + b
        # Where many rows share a gate, it is cheaper to scale the weights than the rows.
        many = x.ndim > 1 and (jax.export.is_symbolic_dim(x.shape[-2]) or x.shape[-2] >= fan_in)
        if many and gate.shape[-2:-1] in ((), (1,)):
            return self._matmul(x, w * gate) + b
        return self._matmul(x, w) * gate + b

    def _parameter(self, name: str, rows: tuple[int, ...], fan_in: int, dtype: Any) -> jax.Array:
        bound = 1 / math.sqrt(max(fan_in, 1))
        init = hk.initializers.RandomUniform(-bound, bound)
        return hk.get_parameter(name, (*rows, self._width), dtype, init)

    def _project(self, w: jax.Array, t: jax.Array, features: jax.Array, bias: Any = 0) -> jax.Array:
        """Computes `[t, context] w + bias`.

        The time term is added last, so that a solve can compute the other terms only once.
        """
        return jnp.matmul(features, w, precision=self._precision) + bias + t * w[0]

    def _matmul(self, x: jax.Array, w: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, w)
        if self._compute_dtype is not None:
            x, w = x.astype(self._compute_dtype), w.astype(self._compute_dtype)
        if x.dtype == w.dtype == jnp.bfloat16:  # In float16 a cotangent would underflow.
            return _bfloat16_product(x, w, dtype)
        return jnp.matmul(x, w, precision=self._precision, preferred_element_type=dtype)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _bfloat16_product(x: jax.Array, w: jax.Array, dtype: Any) -> jax.Array:
    """Computes `x w` in `dtype`. The tangent and the backward products use bfloat16."""
    return jnp.matmul(x, w, preferred_element_type=dtype)


@partial(_bfloat16_product.defjvp, symbolic_zeros=True)
def _bfloat16_product_jvp(dtype: Any, primals: tuple, tangents: tuple) -> tuple:
    (x, w), (dx, dw) = primals, tangents
    terms = [
        (a @ b).astype(dtype)
        for a, b in ((dx, w), (x, dw))
        if not isinstance(a, SymbolicZero) and not isinstance(b, SymbolicZero)
    ]
    return _bfloat16_product(x, w, dtype), sum(terms[1:], terms[0])


def context_features(context: Any, x: jax.Array) -> jax.Array:
    """Returns `[0, context]`, with the leaves concatenated and shaped to broadcast against `x`.

    The 0 stands in for the time, so that the weights need no slice before their product.
    """
    features = [jnp.zeros(0, x.dtype)]
    for leaf in jax.tree.leaves(context):
        leaf = jnp.atleast_1d(jnp.asarray(leaf, x.dtype))
        *leading, size = leaf.shape
        if size != 1 and leaf.shape == x.shape[:-1][: leaf.ndim]:
            raise ValueError(
                f"A context of shape {leaf.shape} is ambiguous for rows of shape {x.shape[:-1]}. "
                "If it holds one scalar per row, reshape it to (B, 1), which here is "
                f"{(*leaf.shape, 1)}; class labels work better if encoded with jax.nn.one_hot. If "
                f"it holds {size} features that the rows share, reshape it to (1, C), which here "
                f"is {(*leading, 1, size)}."
            )
        if leaf.ndim > x.ndim or any(
            n not in (1, m) for n, m in zip(leading, x.shape, strict=False)
        ):
            raise ValueError(
                f"A context of shape {leaf.shape} does not fit y, whose batch axes have shape "
                f"{x.shape[:-1]}. The context's leading axes must match those axes from the left, "
                "as a context of shape (B, C) does for y of shape (B, N, d)."
            )
        features.append(leaf.reshape(*leading, *[1] * (x.ndim - leaf.ndim), size))
    rows = jnp.broadcast_shapes(*(leaf.shape[:-1] for leaf in features))
    joined = jnp.concatenate([jnp.broadcast_to(f, (*rows, f.shape[-1])) for f in features], -1)
    return jnp.pad(joined, [(0, 0)] * len(rows) + [(1, 0)])


class ODEnet(hk.Module):
    """A field that is a multilayer perceptron of `ODELayer`s, with the output size of the state.

    The layers are named `layer_0`, `layer_1` and so on.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> net = hk.transform(lambda y, c: hk_ode.ODEnet([8])(y, 0.5, c))
    >>> list(net.init(jax.random.key(0), jnp.ones((4, 100, 3)), jnp.ones((4, 16))))
    ['ode_net/layer_0', 'ode_net/layer_1']

    Args:
        hidden: the widths of the hidden layers.
        layer: the kind of `ODELayer`.
        activation: the function applied between layers. A smooth activation needs fewer solver
            steps.
        precision: as for `ODELayer`.
        compute_dtype: as for `ODELayer`. It applies to all layers but the first and the last.
        name: the module's name.
    """

    def __init__(
        self,
        hidden: Sequence[int],
        layer: str = "concatsquash",
        activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
        *,
        precision: Any = None,
        compute_dtype: Any = None,
        name: str | None = None,
    ):
        super().__init__(name=name or "ode_net")
        check_choice("layer", layer, tuple(_KINDS))
        if not hasattr(hidden, "__iter__"):
            raise TypeError(f"hidden is a list of widths, such as [64, 64], not {hidden!r}.")
        self._hidden = [check_count("A hidden width", width, 1) for width in hidden]
        self._layer = layer
        self._activation = activation
        self._precision, self._compute_dtype = precision, compute_dtype

    def __call__(self, y: jax.Array, t: Any, context: Any = None) -> jax.Array:
        """Evaluates the field.

        Each leaf of `context` has shape `(..., C)`, and its leading axes are aligned with the axes
        of `y` from the left.
        """
        x = as_floats(y)
        for i, width in enumerate([*self._hidden, x.shape[-1]]):
            layer = ODELayer(
                width,
                self._layer,
                precision=self._precision,
                compute_dtype=self._compute_dtype if 0 < i < len(self._hidden) else None,
                name=f"layer_{i}",
            )
            x = layer(self._activation(x) if i else x, t, context)
        return x
