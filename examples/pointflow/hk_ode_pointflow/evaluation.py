"""The figures for a run on a split of its data, and for one set of shapes against another."""

import logging
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from . import metrics
from .config import ARRAYS
from .data import screening
from .data.categories import category_of
from .data.folders import Dataset
from .data.shape import Shape
from .errors import UserError, check_positive
from .inference import Accuracy, Clouds, Drawing, Encoded, Inference, generator, normal
from .progress import Track, untracked
from .storage import held_out, runs
from .storage.roster import Roster

Split = Literal["train", "val", "test", "all"]
Data = Path | list[Shape]

_NLL_POINTS = 25_600  # Over all shapes: the exact divergence is slow, and more add little.
_TOLERANCE = 1e-3  # A tighter one moves the figures far less than another seed does.
_FEW_SHAPES = 25  # With fewer in each set, chance alone often moves 1-NNA by over 0.15.

_log = logging.getLogger(__name__)


def evaluate(
    run: Path,
    *,
    data: Data | None,
    split: Split,
    categories: tuple[str, ...] | None,
    shapes: int | None,
    points: int,
    emd: bool,
    each: bool,
    best: bool,
    steps: int | None,
    fit: int,
    seed: int,
    accuracy: Accuracy,
    track: Track = untracked,
) -> dict[str, Any]:
    """Scores a run's reconstructions, likelihood and new shapes. See docs/metrics.md."""
    check_positive(shapes=shapes)
    Drawing(points, steps=steps)  # which checks both
    if accuracy.tolerance is None and not accuracy.float64:
        accuracy = Accuracy(_TOLERANCE)
    trained, rng = runs.load(run, best=best), generator(seed)
    net, chosen = Inference(trained, accuracy, track), shapes_to_score(run, data, split, categories)
    if shapes is not None and shapes < len(chosen):
        chosen = [chosen[i] for i in rng.choice(len(chosen), shapes, replace=False)]
    _log.info(f'Scoring {len(chosen)} shape{"s" * (len(chosen) > 1)} of `split="{split}"`.')
    net.clouds_of(chosen, generator(0))
    chosen = list(map(screening.cleaned, chosen))
    seen, unseen = zip(*(shape.halves(points, rng) for shape in chosen), strict=True)
    references = [shape.as_cloud(rng, points) for shape in chosen]
    if emd:
        for clouds in unseen, references:
            metrics.check_emd([len(cloud) for cloud in clouds])

    def like(clouds: Clouds, shapes: Encoded) -> Clouds:
        return net.decode(shapes, [normal(rng, cloud.shape, None) for cloud in clouds], steps=steps)

    encoded = net.encode(seen, fit, generator(seed))
    decoded = like(unseen, encoded)
    scores = {"recon_cd": list(map(metrics.chamfer, decoded, unseen))}
    if emd:
        scores["recon_emd"] = list(track(map(metrics.emd, decoded, unseen), "EMD", len(unseen)))
    scored = [cloud[: -(-_NLL_POINTS // len(unseen))] for cloud in unseen]
    scores["nll"] = [-float(row.mean()) / 3 for row in net.log_prob(scored, encoded)]

    figures: dict[str, Any] = {"split": split, "shapes": len(chosen)}
    figures |= {key: float(np.mean(values)) for key, values in scores.items()}
    if len(chosen) > 1:
        known = net.categories if trained.closing else ()
        kinds = [category_of(shape, known) for shape in chosen]
        samples = like(references, Encoded(net.new_codes(kinds, rng)))
        figures |= _generation_metrics(samples, references, emd, track)
    else:
        _log.warning("One shape is no set to compare new ones with: no MMD, COV, 1-NNA or JSD.")
    if each:
        figures["each"] = [
            {"name": shape.name} | {key: values[i] for key, values in scores.items()}
            for i, shape in enumerate(chosen)
        ]
    return figures


def compare(
    samples: Data,
    references: Data,
    *,
    points: int | None,
    emd: bool,
    seed: int,
    track: Track = untracked,
) -> dict[str, Any]:
    """Scores one set of shapes against another."""
    check_positive(points=points)
    rng = generator(seed)
    ours, theirs = (
        [shape.as_cloud(rng, points) for shape in Dataset(data).shapes]
        for data in (samples, references)
    )
    counts = {"samples": len(ours), "references": len(theirs)}
    return counts | _generation_metrics(ours, theirs, emd, track)


def shapes_to_score(
    run: Path, data: Data | None, split: Split, categories: tuple[str, ...] | None
) -> list[Shape]:
    """A split of the data. Only "train" holds shapes that the run was trained on."""
    if split not in get_args(Split):
        raise UserError(f"there is no split {split!r}. Choose from {', '.join(get_args(Split))}.")
    settings = runs.read_settings(run)
    config = settings.config
    if data is None:
        runs.require_known_data(run, settings)
    source = str(data.resolve()) if isinstance(data, Path) else data or config.data
    if categories is None:
        taken_whole = isinstance(data, list) or (data is not None and split == "all")
        categories = () if taken_whole else config.dataset.categories
    dataset = Dataset(source, categories, config.dataset.split_seed)
    roster = held_out.recall(settings, source)
    if roster is None and split != "train":
        if dataset.by_seed and (
            source == config.data or (config.data == ARRAYS and split != "all")
        ):
            raise UserError(
                f"{run} does not list its shapes, and those of {dataset.name} are not as it was "
                f"trained with, so {split} would now hold training shapes. Use the same ones, or "
                'give a folder of held-out shapes with `split="all"`.'
            )
        held_out.warn_of_unknown(run)
    if chosen := held_out.select(dataset, split, roster or Roster()):
        return chosen
    raise UserError(
        f"{dataset.name}: none of its shapes is held out by {run} as {split}. Give other shapes as "
        '`data=` with `split="all"`, or score the training shapes with `split="train"`.'
        if split != "train"
        else f'{dataset.name}: {run} was trained on none of its shapes. Use `split="all"`.'
    )


def _generation_metrics(
    samples: Clouds, references: Clouds, emd: bool, track: Track
) -> dict[str, float]:
    if np.mean([np.mean(np.abs(cloud).max(axis=1) > 0.5) for cloud in references]) > 0.1:
        _log.warning("Many points lie outside JSD's grid, [-0.5, 0.5]^3, so it says little.")
    figures = metrics.emd_metrics(samples, references, track) if emd else {}
    figures = metrics.chamfer_metrics(samples, references, track) | figures
    figures["jsd"] = metrics.jsd(samples, references)
    if (fewest := min(len(samples), len(references))) == 1:
        _log.warning("COV and 1-NNA are left out, since a set of one shape all but fixes them.")
        return {key: value for key, value in figures.items() if not key.startswith(("cov", "nna"))}
    if len(samples) != len(references):
        _log.warning("The two sets differ in size, so the ideal 1-NNA is not 0.5.")
    if fewest < _FEW_SHAPES:
        _log.warning(
            f"With only {fewest} shapes in a set, MMD, COV and 1-NNA are rough: chance alone moves "
            f"1-NNA by {(2 * fewest) ** -0.5:.2f} either way."
        )
    return figures
