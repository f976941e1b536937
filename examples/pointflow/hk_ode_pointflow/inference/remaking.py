"""Reconstructing and completing shapes, with a check that each result fits its input."""

import logging
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import metrics
from ..cores import in_threads
from ..data import POINTS, Shape, screening
from ..errors import UserError
from .drawing import Drawing, generator
from .model import Inference

MAX_MISFIT = 4.0  # docs/quality.md describes which inputs this rejects.
_MIN_STEPS = 12  # Fewer fixed steps shrink a shape, which must not count against its input.
_CENTRED = 1e-3  # relative to a part's size; a cut never centres a part this well by chance
_NAMED = 10

_log = logging.getLogger(__name__)


def remake(
    net: Inference,
    shapes: Sequence[Shape],
    how: Drawing,
    seed: int,
    max_misfit: float,
    *,
    fit: int = 0,
    partial: bool = False,
) -> tuple[list[np.ndarray], list[Any]]:
    """Returns the shapes as clouds, and their reconstructions or, if `partial`, their completions.

    Logs each input's distance to its result, and rejects inputs whose misfit is too large.
    """
    if not (isinstance(max_misfit, numbers.Real) and max_misfit > 0):
        raise UserError(f"`max_misfit=` is {max_misfit!r}, but must be above 0.")
    rng = generator(seed)
    clouds = net.clouds_of(shapes, rng, partial=partial)
    encoded = net.complete(clouds) if partial else net.encode(clouds, fit, generator(seed))
    results = net.draw(encoded, how, rng)
    # The check is on the model's shape, so it must not depend on the user's decoding options.
    blocks = net.config.point_blocks
    plain = Drawing(steps=how.steps and max(how.steps, _MIN_STEPS * blocks))
    probes = results if how == plain else net.draw(encoded, plain, rng)

    def measure(i: int) -> tuple[float, float]:
        result = np.asarray(results[i].vertices) if how.mesh else results[i]
        distance = (metrics.one_way if partial else metrics.chamfer)(clouds[i], result)
        return distance, _misfit(clouds[i], probes[i], partial and _is_centred(clouds[i]))

    refused = []
    for i, (distance, misfit) in enumerate(in_threads(measure, range(len(shapes)))):
        _log.info(f"{shapes[i].name}: distance {distance:.4g} to its result, misfit {misfit:.3g}")
        if misfit > max_misfit:
            refused.append(f"{shapes[i].name}: does not fit the model (misfit {misfit:.3g}).")
    if refused:
        more = f" The same is true of {len(refused) - _NAMED} more." * (len(refused) > _NAMED)
        place = " A part must keep its position in the whole shape, so do not centre it." * partial
        raise UserError(
            "\n".join(refused[:_NAMED]) + f"{more}\nOrient and position each input like the "
            f"training shapes.{place} If an input is already placed correctly, the model has not "
            "learnt shapes like it. Use `max_misfit=inf` to accept the poor result."
        )
    return clouds, results


def _misfit(cloud: np.ndarray, result: np.ndarray, whole: bool) -> float:
    """The distance from a cloud to a result, divided by the distance for a perfect fit.

    The reverse distance counts only if `whole`, so that a model that merely blurs shapes passes.
    """
    cloud = screening.without_strays(cloud)
    found, perfect = metrics.one_way(cloud, result), metrics.spacing(result)
    if whole:
        cloud = generator(0).permutation(cloud)[:POINTS]
        found, perfect = found + metrics.one_way(result, cloud), perfect + metrics.spacing(cloud)
    return found / max(perfect, np.finfo(float).tiny)


def _is_centred(part: np.ndarray) -> bool:
    """Whether a part's mean or box centre is at the origin, so that it is whole or was moved."""
    low, high = part.min(axis=0), part.max(axis=0)
    offset = min(np.linalg.norm(part.mean(axis=0)), np.linalg.norm(low + high) / 2)
    return bool(offset < _CENTRED * np.linalg.norm(high - low))
