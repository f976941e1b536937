"""The figures for a run on a split of its data, and for one set of shapes against another."""

import logging
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from . import metrics
from .config import ARRAYS
from .data import Shape, is_split_by_seed, load_split, read_shapes
from .errors import UserError, check_positive
from .inference import Accuracy, Clouds, Inference, generator
from .progress import Track, untracked
from .storage import runs

Split = Literal["train", "val", "test", "all"]

_NLL_POINTS = 25_600  # Over all shapes: the exact divergence is slow, and more add little.

_log = logging.getLogger(__name__)


def evaluate(
    run: Path,
    *,
    data: Path | None,
    split: Split,
    categories: tuple[str, ...] | None,
    shapes: int | None,
    points: int,
    emd: bool,
    seed: int,
    accuracy: Accuracy,
    track: Track = untracked,
) -> dict[str, float]:
    """Scores a run's reconstructions, likelihood and new shapes. See docs/metrics.md."""
    check_positive(shapes=shapes, points=points)
    trained, rng = runs.load(run), generator(seed)
    net, chosen = Inference(trained, accuracy, track), shapes_to_score(run, data, split, categories)
    if shapes is not None and shapes < len(chosen):
        chosen = [chosen[i] for i in rng.choice(len(chosen), shapes, replace=False)]
    _log.info('Scoring %d shapes of `split="%s"`.', len(chosen), split)
    seen, unseen = zip(*(shape.halves(points, rng) for shape in chosen), strict=True)
    references = [shape.as_cloud(rng, points) for shape in chosen]
    if emd:
        for clouds in unseen, references:
            metrics.check_emd([len(cloud) for cloud in clouds])

    decoded = net.reconstruct(seen, [len(cloud) for cloud in unseen], rng)
    figures = {"recon_cd": float(np.mean(list(map(metrics.chamfer, decoded, unseen))))}
    if emd:
        distances = track(map(metrics.emd, decoded, unseen), "EMD", len(unseen))
        figures["recon_emd"] = float(np.mean(list(distances)))
    scored = [cloud[: -(-_NLL_POINTS // len(unseen))] for cloud in unseen]
    figures["nll"] = -float(np.mean([row.mean() for row in net.log_prob(scored, seen)])) / 3
    samples = net.sample([len(cloud) for cloud in references], rng)
    return figures | _generation_metrics(samples, references, emd, track)


def compare(
    samples: Path,
    references: Path,
    *,
    points: int | None,
    emd: bool,
    seed: int,
    track: Track = untracked,
) -> dict[str, float]:
    """Scores the shapes of one file or folder against those of another."""
    check_positive(points=points)
    rng = generator(seed)
    ours, theirs = (
        [shape.as_cloud(rng, points) for shape in read_shapes(path)]
        for path in (samples, references)
    )
    return _generation_metrics(ours, theirs, emd, track)


def shapes_to_score(
    run: Path, data: Path | None, split: Split, categories: tuple[str, ...] | None
) -> list[Shape]:
    """A split of the data. A held-out one never holds shapes that the run was trained on."""
    settings = runs.read_settings(run)
    if data is None:
        runs.require_known_data(run, settings)
    if split == "all":
        if data is None or categories:
            raise UserError('`split="all"` takes every shape: give `data=`, and no `categories=`.')
        return read_shapes(data)
    config = settings.config
    source, own = str(data.resolve()) if data else config.data, config.dataset.categories
    categories = own if categories is None else categories
    load = partial(load_split, source, categories=categories, seed=config.dataset.split_seed)
    if split == "train" or source is None:
        return load(split)

    # A split by seed is drawn again from the shapes that are there now. It holds out the same ones
    # as in training only if those shapes have not changed.
    if source == config.data and is_split_by_seed(source):
        changed = set(categories) != set(own) or len(load("train")) != settings.training_shapes
    elif config.data == ARRAYS and is_split_by_seed(source):  # any file might hold those arrays
        changed = not settings.was_trained_on(load("train"))
    else:
        changed = False
    if changed:
        raise UserError(
            f"{source} has no split folders, and its shapes or the categories are not those that "
            f"{run} was trained with, so {split} would now hold training shapes. Use the same "
            'ones, or give a folder of held-out shapes with `split="all"`.'
        )
    return load(split)


def _generation_metrics(
    samples: Clouds, references: Clouds, emd: bool, track: Track
) -> dict[str, float]:
    if len(samples) != len(references):
        _log.warning("The two sets differ in size, so the ideal 1-NNA is not 0.5.")
    if np.mean([np.mean(np.abs(cloud).max(axis=1) > 0.5) for cloud in references]) > 0.1:
        _log.warning("Many points lie outside JSD's grid, [-0.5, 0.5]^3, so it says little.")
    figures = metrics.emd_metrics(samples, references, track) if emd else {}
    figures = metrics.chamfer_metrics(samples, references, track) | figures
    return figures | {"jsd": metrics.jsd(samples, references)}
