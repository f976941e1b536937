"""The commands that print figures. Their docstrings are their help."""

import logging
import sys
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tqdm import tqdm
from tyro.conf import OmitArgPrefixes

from . import metrics, runs
from .arguments import POINTS, Flag, as_cloud, check_positive, generator
from .data import Shape, describe, is_split_by_seed, load_split, read_shapes
from .errors import UserError
from .inference import USUAL, Accuracy, Clouds, Inference

_NLL_POINTS = 25_600  # Over all shapes: the exact divergence is slow, and more add little.


def _report(figures: dict[str, Any], json: bool) -> None:
    if json:
        print(dumps(figures, allow_nan=False))
        return
    for name, value in figures.items():
        print(f"{name:10} {format(value, '.6g') if isinstance(value, float) else value}")


def _generation_metrics(samples: Clouds, references: Clouds, emd: bool) -> dict[str, float]:
    if len(samples) != len(references):
        logging.warning("The two sets differ in size, so the ideal 1-NNA is not 0.5.")
    if np.mean([np.mean(np.abs(cloud).max(axis=1) > 0.5) for cloud in references]) > 0.1:
        logging.warning("Many points lie outside JSD's grid, [-0.5, 0.5]^3, so it says little.")
    figures = metrics.emd_metrics(samples, references) if emd else {}
    figures = metrics.chamfer_metrics(samples, references) | figures
    return figures | {"jsd": metrics.jsd(samples, references)}


def _load(
    run: Path, data: Path | None, split: str, categories: tuple[str, ...] | None
) -> list[Shape]:
    """The shapes to score. A held-out split never holds shapes that the run was trained on."""
    config, _, trained_on = runs.read_settings(run)
    if data is None and trained_on is None:
        raise UserError(f"{run} was imported, so its data set is unknown. Give --data.")
    if split == "all":
        if data is None or categories:
            raise UserError("--split all takes every shape: give --data, and no --categories.")
        return read_shapes(data)
    source, own = str(data.resolve()) if data else config.data, config.dataset.categories
    categories = own if categories is None else categories
    load = partial(load_split, source, categories=categories, seed=config.dataset.split_seed)
    redrawn = split != "train" and source and source == config.data and is_split_by_seed(source)
    if redrawn and (set(categories) != set(own) or len(load("train")) != trained_on):
        raise UserError(
            f"{source} has no split folders, and its shapes or the categories are not those that "
            f"{run} was trained with, so {split} would now hold training shapes. Use the same "
            "ones, or give a folder of held-out shapes with --split all."
        )
    return load(split)


def evaluate(
    run: Path,
    /,
    data: Path | None = None,
    split: Literal["train", "val", "test", "all"] = "val",
    categories: tuple[str, ...] | None = None,
    shapes: int | None = None,
    points: int = POINTS,
    emd: Flag = False,
    json: Flag = False,
    seed: int = 0,
    accuracy: OmitArgPrefixes[Accuracy] = USUAL,
) -> None:
    """Scores a run's reconstructions, likelihood and new shapes on a split.

    Args:
        data: The data set. Default: the one that the run was trained on.
        split: With all, every shape under --data, as for a folder of held-out shapes.
        categories: Default: those that the run was trained on.
        shapes: Use only this many of the split's shapes, drawn at random.
        points: Points of a shape to encode, and other points to score against.
        emd: Add the EMD figures, which are slow.
        json: Print JSON.
    """
    check_positive(shapes=shapes, points=points)
    trained, rng = runs.load(run), generator(seed)
    net, chosen = Inference(trained, accuracy), _load(run, data, split, categories)
    if shapes is not None and shapes < len(chosen):
        chosen = [chosen[i] for i in rng.choice(len(chosen), shapes, replace=False)]
    print(f"Scoring {len(chosen)} shapes of --split {split}.", file=sys.stderr)
    seen, unseen = zip(*(shape.halves(points, rng) for shape in chosen), strict=True)
    references = [as_cloud(shape, rng, points) for shape in chosen]
    if emd:
        for clouds in unseen, references:
            metrics.check_emd([len(cloud) for cloud in clouds])

    decoded = net.reconstruct(seen, [len(cloud) for cloud in unseen], rng)
    figures = {"recon_cd": float(np.mean(list(map(metrics.chamfer, decoded, unseen))))}
    if emd:
        gaps = tqdm(map(metrics.emd, decoded, unseen), "EMD", len(unseen), leave=False, delay=1)
        figures["recon_emd"] = float(np.mean(list(gaps)))
    scored = [cloud[: -(-_NLL_POINTS // len(unseen))] for cloud in unseen]
    figures["nll"] = -float(np.mean([row.mean() for row in net.log_prob(scored, seen)])) / 3
    samples = net.sample([len(cloud) for cloud in references], rng)
    _report(figures | _generation_metrics(samples, references, emd), json)


def compare(
    samples: Path,
    references: Path,
    /,
    points: int | None = None,
    emd: Flag = False,
    json: Flag = False,
    seed: int = 0,
) -> None:
    """Scores one set of shapes against another: MMD, COV, 1-NNA and JSD.

    Args:
        points: Draw at most this many from each shape. Default: all of a cloud, 2048 of a mesh.
        emd: Add the EMD figures, which are slow and need equally many points in every cloud.
        json: Print JSON.
    """
    check_positive(points=points)
    rng = generator(seed)
    ours, theirs = (
        [as_cloud(shape, rng, points) for shape in read_shapes(path)]
        for path in (samples, references)
    )
    _report(_generation_metrics(ours, theirs, emd), json)


def inspect(path: Path, /, json: Flag = False) -> None:
    """Shows what the reader sees in a file or folder.

    Args:
        json: Print JSON.
    """
    _report(describe(path), json)
