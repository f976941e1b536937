"""A family of problems: a field, and the ranges from which its inputs are drawn."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from random_problems import Problem

Draw = Callable[[np.random.Generator], Any]


class Family(NamedTuple):
    name: str
    # It is called as `field(xp, y, t, **params)`, and takes its piecewise functions from `xp`.
    # Solvers get JAX's own, so `xp.less(a, b)` is `a < b`. The reference holds their branches.
    field: Callable[..., jax.Array]
    draw: Draw  # It returns the first state, the parameters and the output times.
    has_units: bool  # If so, errors are relative to each entry's own size.
    is_stiff: bool = False  # If so, the reference is implicit.

    def problems(self, count: int, seed: int) -> Iterator[Problem]:
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        for _ in range(count):
            y0, params, t = self.draw(rng)
            weights = rng.normal(size=(len(t) - 1, *y0.shape))
            yield jax.tree.map(np.float32, Problem(y0, params, t, weights))


def sample(rng: np.random.Generator, source: Any) -> Any:
    """Draws from a range `(low, high, *shape)`, from a list of sources, or from a function.

    A positive range is uniform in the logarithm, and any other is uniform. A number is itself.
    """
    if isinstance(source, list):
        return np.array([sample(rng, entry) for entry in source], float)
    if not isinstance(source, tuple):
        return source(rng) if callable(source) else source
    low, high, *shape = source
    if low > 0:
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))
    return rng.uniform(low, high, shape)


def layers(*shapes: tuple[int, ...]) -> Draw:
    """A network's weights and biases, which are normal over the root of their first dimension."""
    return lambda rng: [rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]


def family(
    y0: Any,
    span: Any,
    outputs: int = 5,
    has_units: bool = False,
    is_stiff: bool = False,
    **params: Any,
) -> Callable[[Any], Family]:
    """Makes a family of a field. Its outputs are evenly spaced, and the rest is sampled."""

    def draw(rng: np.random.Generator) -> Any:
        drawn = {name: sample(rng, source) for name, source in params.items()}
        return sample(rng, y0), drawn, np.linspace(0, sample(rng, span), outputs + 1)

    return lambda field: Family(field.__name__.replace("_", " "), field, draw, has_units, is_stiff)


def by_name(namespace: dict[str, Any]) -> dict[str, Family]:
    return {value.name: value for value in namespace.values() if isinstance(value, Family)}
