"""Solves a piecewise smooth field and its sensitivity equations with SciPy, in float64.

The branch of every switch and kink is held as a mode, so SciPy only ever sees a smooth field. Where
a branch ends, the solve restarts in the next mode, and the sensitivities jump by the saltation
term. A state that both sides push onto a surface slides along it, as Filippov defines. It may
slide along one surface at a time, and must not reach that at the very moment it crosses another.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import DOP853, Radau

PROBES = 128  # A step is searched for the end of a branch at this many points.
MOST_CROSSINGS = 5000


class Held:
    """JAX's piecewise functions, on the branches in `mode`, or on the natural ones if it is None.

    Each call records its branch, and a margin that is positive for as long as that branch is right.
    """

    def __init__(self, mode: Any) -> None:
        self.mode, self.branches, self.margins = mode, jnp.zeros(0), jnp.zeros(0)

    def _hold(self, natural: Any, margin: Callable[[Any], Any]) -> Any:
        branch = jnp.asarray(natural, float)
        if self.mode is not None:
            branch = self.mode[self.branches.size :][: branch.size].reshape(branch.shape)
        self.branches = jnp.append(self.branches, branch)
        self.margins = jnp.append(self.margins, margin(branch))
        return branch

    def less(self, a: Any, b: Any) -> Any:
        return self._hold(a < b, lambda is_less: (2 * is_less - 1) * (b - a)) == 1

    def floor(self, x: Any) -> Any:
        return self._hold(jnp.floor(x), lambda n: jnp.minimum(x - n, n + 1 - x))

    def greater(self, a: Any, b: Any) -> Any:
        return self.less(b, a)

    def sign(self, x: Any) -> Any:
        return jnp.where(self.less(x, 0), -1.0, 1.0)

    def round(self, x: Any) -> Any:
        return self.floor(x + 0.5)

    def mod(self, x: Any, period: Any) -> Any:
        return x - period * self.floor(x / period)

    def searchsorted(self, edges: Any, x: Any) -> Any:
        return self.less(edges, x).sum()

    def abs(self, x: Any) -> Any:
        return self.sign(x) * x

    def maximum(self, a: Any, b: Any) -> Any:
        return jnp.where(self.less(a, b), b, a)

    def minimum(self, a: Any, b: Any) -> Any:
        return -self.maximum(-a, -b)

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        return self.minimum(self.maximum(x, low), high)

    def interp(self, x: Any, knots: Any, values: Any) -> Any:
        slopes = jnp.diff(values) / jnp.diff(knots)
        return values[0] - slopes @ jnp.diff(self.relu(x - knots))

    def relu(self, x: Any) -> Any:
        return self.maximum(x, 0)

    def leaky_relu(self, x: Any) -> Any:
        return jnp.where(self.less(x, 0), 0.01 * x, x)


# JAX's own functions of the same names, which are what the solvers under test see.
PLAIN = SimpleNamespace(
    **{
        name: getattr(jnp if hasattr(jnp, name) else jax.nn, name)
        for name in vars(Held)
        if not name.startswith("_")
    }
)


class Piecewise:
    """The solver for `field(xp, y, t, inputs)`, which takes its piecewise functions from `xp`.

    The state and the inputs are vectors, and the inputs begin with the first state. `modes` is a
    pair, whose two modes are equal unless the state slides between them. `z` holds the state in its
    first row, and the derivative with respect to each input in the others.
    """

    def __init__(self, field: Callable[..., jax.Array], entries: int, is_stiff: bool) -> None:
        self.field, self.entries, self.is_stiff = field, entries, is_stiff

    def _piece(self, y: Any, t: Any, inputs: Any, mode: Any) -> tuple[Any, Any, Any]:
        xp = Held(mode)
        return self.field(xp, y, t, inputs), xp.margins, xp.branches

    def _flow(self, y: Any, t: Any, inputs: Any, modes: Any) -> tuple[Any, Any]:
        """The slope, and guards that stay positive for as long as the modes are right.

        The last two guards are the speeds at which the two sides push towards their surface.
        """
        slopes, margins, _ = jax.vmap(functools.partial(self._piece, y, t, inputs))(modes)
        if not modes.size:
            return slopes[0], jnp.ones(2)
        differs = modes[0] != modes[1]

        def margin(y: Any, t: Any) -> Any:
            return self._piece(y, t, inputs, modes[0])[1][differs.argmax()]

        by_state, by_time = jax.grad(margin, (0, 1))(y, t)
        pushes = jnp.where(differs.any(), (slopes @ by_state + by_time) * jnp.array([-1, 1]), 1)
        slope = slopes[0] + pushes[0] / pushes.sum() * (slopes[1] - slopes[0])
        return slope, jnp.append(jnp.where(differs, 1, margins[0]), pushes)

    def _tangents(self, z: Any, t: Any, inputs: Any, modes: Any) -> Any:
        """The flow, and its total derivative with respect to each input."""
        flow, linear = jax.linearize(lambda y, x: self._flow(y, t, x, modes), z[0], inputs)
        return flow, jax.vmap(linear)(z[1:], jnp.eye(inputs.size))

    @functools.partial(jax.jit, static_argnums=0)
    def _slope(self, inputs: Any, modes: Any, t: Any, z: Any) -> Any:
        (slope, _), (tangents, _) = self._tangents(z.reshape(-1, self.entries), t, inputs, modes)
        return jnp.append(slope, tangents)

    @functools.partial(jax.jit, static_argnums=0)
    def _jacobian(self, inputs: Any, modes: Any, t: Any, z: Any) -> Any:
        return jax.jacfwd(self._slope, 3)(inputs, modes, t, z)

    @functools.partial(jax.jit, static_argnums=0)
    def _guards(self, ys: Any, ts: Any, inputs: Any, modes: Any) -> Any:
        return jax.vmap(lambda y, t: self._flow(y, t, inputs, modes)[1])(ys, ts)

    @functools.partial(jax.jit, static_argnums=0)
    def _natural(self, y: Any, t: Any, inputs: Any) -> Any:
        return self._piece(y, t, inputs, None)[2]

    @functools.partial(jax.jit, static_argnums=0)
    def _cross(self, z: Any, t: Any, inputs: Any, modes: Any, guard: Any) -> tuple[Any, Any]:
        """The sensitivities and the modes, just after `guard` has turned negative."""
        z = z.reshape(-1, self.entries)
        natural, slides = self._natural(z[0], t, inputs), modes[0] != modes[1]
        pair = jnp.where(slides.any(), jnp.where(slides, modes, natural), modes.at[1].set(natural))
        pushes = self._flow(z[0], t, inputs, pair)[1][-2:]
        after = jnp.where(pushes[1] <= 0, pair[1], jnp.where(pushes[0] <= 0, pair[0], pair))

        (slope, _), (_, by_input) = self._tangents(z, t, inputs, modes)
        _, (_, rates) = jax.jvp(
            lambda y, t: self._flow(y, t, inputs, modes), (z[0], t), (slope, jnp.ones_like(t))
        )
        delay = -by_input[:, guard] / rates[guard]
        jump = slope - self._flow(z[0], t, inputs, after)[0]
        return z.at[1:].add(jnp.outer(delay, jump)).ravel(), after

    def solve(self, inputs: Any, t: Any, rtol: float, atol: Any) -> tuple[Any, Any]:
        """`z` at the times `t[1:]`, and the largest size of each entry of the state on the way."""
        n, span = self.entries, t[-1] - t[0]
        z: Any = np.append(inputs[:n], np.eye(inputs.size, n))
        outputs: list[Any] = []
        now, inputs, peak = t[0], jnp.asarray(inputs), np.abs(z[:n])
        modes, step = jnp.stack([self._natural(z[:n], now, inputs)] * 2), span * 1e-6
        longest = span * rtol ** (1 / 6)  # Two tolerances never take the same steps.

        def guards(path: Any, times: Any) -> Any:
            return np.asarray(self._guards(path(times)[:n].T, times, inputs, modes))

        for _ in range(MOST_CROSSINGS):
            slope = functools.partial(self._slope, inputs, modes)
            first = min(step, t[-1] - now)
            implicit = functools.partial(
                Radau, jac=functools.partial(self._jacobian, inputs, modes)
            )
            method = implicit if self.is_stiff else DOP853
            solver = method(slope, now, z, t[-1], longest, rtol, atol, first_step=first)
            least, guard = None, None
            while guard is None and now < t[-1]:
                if failure := solver.step():
                    raise RuntimeError(f"The reference failed at t = {now}: {failure}")
                path, step = solver.dense_output(), solver.step_size
                if least is None:  # Sliding may end a rounding error beyond its surface.
                    least = np.minimum(guards(path, np.full(PROBES, now))[0], 0)
                now, guard = _first_end(functools.partial(guards, path), least, now, solver.t, span)
                outputs += [path(time) for time in t[1 + len(outputs) :] if time <= now]
                peak = np.maximum(peak, np.abs(path(now)[:n]))
            if now == t[-1]:
                return np.reshape(outputs, (len(t) - 1, -1, n)), peak
            z, modes = self._cross(path(now), now, inputs, modes, guard)
        raise RuntimeError(f"The reference's crossings pile up at t = {now}, in steps of {step}.")


def _first_end(guards: Any, least: Any, start: float, end: float, span: float) -> tuple[float, Any]:
    """The first time that a guard is below `least`, and which; or the step's end and None."""
    guard = None
    while guard is None or end - start > 1e-14 * span:
        times = np.linspace(start, end, PROBES + 1)
        ended = np.argwhere(guards(times[1:]) < least)
        if not len(ended):
            break
        probe, guard = ended[0]
        start, end = times[probe : probe + 2]
    return end, guard
