"""A residual field that works well without tuning."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .checks import check_count, promoting
from .layers import context_features

# A density changes fastest close to the data, at t = 0, so time is encoded on a log scale.
_TIME_FLOOR = 0.01
_TIME_FREQUENCIES = (0.5, 1.0, 2.0, 4.0)
# The limit on sinusoidal features. In many dimensions they would drown out the position itself.
_MAX_SINUSOIDS = 32
# Coordinates up to _LINEAR_RANGE in magnitude are unchanged. Larger ones saturate within _MARGIN of
# that.
_LINEAR_RANGE, _MARGIN = 8.0, 2.0


class ResidualField(hk.Module):
    """A field of residual blocks with layer norm and a gated SiLU (Shazeer 2020).

    The state should be of unit scale. Each block receives the position, the time on a log scale and
    the context, and the first block also receives sinusoidal features of the position. The field is
    zero at initialisation, so its flow starts as the identity.

    A skip connection `a(t) * y` bypasses the blocks. If the size of `y` is more than half of
    `width`, linear maps of `y` and of the context bypass them too. Coordinates larger than 8 in
    magnitude saturate smoothly at 10, so the field is bounded in `y` and no solution blows up.

    Its linear modules are `position`, `time`, `context`, `direct` and `out`, and for block `i`,
    `position_i`, `time_i`, `context_i`, `expand_i` and `project_i`. A large `y` adds
    `position_gate`, `position_bypass`, `context_gate` and `context_bypass`.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> field = hk.transform(lambda y, c: hk_ode.ResidualField(16, 2)(y, 0.5, c))
    >>> y, c = jnp.ones((4, 3)), jnp.ones((4, 8))
    >>> field.apply(field.init(jax.random.key(0), y, c), None, y, c).shape
    (4, 3)

    Args:
        width: the width of the blocks.
        depth: the number of blocks.
        name: the module's name.
    """

    def __init__(self, width: int = 128, depth: int = 4, *, name: str | None = None):
        super().__init__(name=name)
        self._width, self._depth = check_count("width", width, 2), check_count("depth", depth, 1)

    @promoting()
    def __call__(self, y: jax.Array, t: Any, context: Any = None) -> jax.Array:
        """Evaluates the field. `t` is a scalar or `(..., 1)`; the context is as for `ODELayer`."""
        y = jnp.asarray(y, jnp.result_type(y, 1.0))
        size, width, t = y.shape[-1], self._width, jnp.atleast_1d(jnp.asarray(t, y.dtype))
        if t.shape[-1] != 1:
            raise ValueError(
                f"t has shape {t.shape}, but must be a scalar or have a last axis of size 1. To "
                "give each row its own time, pass t[..., None]."
            )
        self._check_context(context)
        y = _saturated(y)
        elapsed = jnp.where(stop_gradient(t) < 0, -t, t)  # A solver would treat `abs` as a kink.
        time = _with_sinusoids(t, jnp.log(elapsed + _TIME_FLOOR), _TIME_FREQUENCIES)
        # The inputs are kept separate, so that a solve projects the context once instead of at
        # every stage.
        inputs = {"position": y}
        if context is not None:
            inputs["context"] = context_features(context, y)

        def embed(inputs: dict[str, jax.Array], width: int, suffix: str) -> jax.Array:
            terms = [hk.Linear(width, False, name=name + suffix)(x) for name, x in inputs.items()]
            return sum(terms, hk.Linear(width, name="time" + suffix)(time))

        octaves = 2.0 ** np.arange(min(3, _MAX_SINUSOIDS // (2 * size)))
        h = embed(inputs | {"position": _with_sinusoids(y, y, octaves)}, width, "")
        for i in range(self._depth):
            u = hk.Linear(2 * width, False, name=f"expand_{i}")(_standardized(h))
            gate, value = jnp.split(u + embed(inputs, 2 * width, f"_{i}"), 2, -1)
            h += _zero_init_linear(jax.nn.silu(gate) * value, width, f"project_{i}")
        velocity = _zero_init_linear(h, size, "out") + _zero_init_linear(time, size, "direct") * y
        if 2 * size > width:  # The blocks are too narrow to carry all of the state.
            for name, x in inputs.items():
                gate = _zero_init_linear(time, size, f"{name}_gate")
                velocity += gate * hk.Linear(size, False, name=f"{name}_bypass")(x)
        return velocity

    def _check_context(self, context: Any) -> None:
        names = hk.get_params()
        if f"{self.module_name}/position" not in names:
            return
        is_conditional = f"{self.module_name}/context" in names
        if is_conditional != (context is not None):
            raise ValueError(
                f"The parameters of {self.module_name} were made "
                f"{'with' if is_conditional else 'without'} a context, so every call must "
                f"{'pass' if is_conditional else 'omit'} the context argument. To use one model "
                "both with and without a context, always pass one, and let a fixed value such as "
                "zeros stand for a missing context."
            )


def _saturated(y: jax.Array) -> jax.Array:
    """Returns `y` in the linear range, continued by a `tanh` with two continuous derivatives.

    The pieces are chosen under `stop_gradient`, so a solver sees neither a switch nor a kink.
    """
    fixed = stop_gradient(y)
    edge = stop_gradient(jnp.clip(fixed, -_LINEAR_RANGE, _LINEAR_RANGE))
    beyond = stop_gradient((jnp.abs(fixed) > _LINEAR_RANGE).astype(y.dtype))
    return (1 - beyond) * y + beyond * (edge + _MARGIN * jnp.tanh((y - edge) / _MARGIN))


def _standardized(h: jax.Array) -> jax.Array:
    """Like `jax.nn.standardize`, but its clipping of the variance is hidden from the solver.

    The solver would otherwise treat the clipping as a switch in the divergence.
    """
    mean = h.mean(-1, keepdims=True)
    variance = jnp.square(h).mean(-1, keepdims=True) - jnp.square(mean)
    variance -= stop_gradient(jnp.minimum(stop_gradient(variance), 0))
    return (h - mean) * jax.lax.rsqrt(variance + 1e-3)


def _zero_init_linear(x: jax.Array, width: int, name: str) -> jax.Array:
    return hk.Linear(width, w_init=jnp.zeros, name=name)(x)


def _with_sinusoids(x: jax.Array, phase: jax.Array, frequencies: Any) -> jax.Array:
    waves = [wave(float(f) * phase) for wave in (jnp.sin, jnp.cos) for f in frequencies]
    return jnp.concatenate([x, *waves], -1)
