"""Evaluates a run on a split of its data, or one set of shapes against another."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hk_ode

from . import metrics, selection
from .atomic import check_writable
from .data import POINTS, screening, write_clouds
from .data.categories import category_of
from .data.folders import Dataset, Source
from .data.paths import covers
from .data.shape import Shape
from .errors import UserError, check_positive, check_whole
from .inference import Accuracy, Clouds, Drawing, Encoded, Inference, generator
from .progress import Track, untracked
from .selection import Data, Split
from .storage import runs

_NLL_POINTS = 25_600  # Over all shapes. The exact divergence is slow, and more points add little.
_TOLERANCE = 1e-3  # A tighter tolerance changes the metrics far less than another seed does.
_FEW_SHAPES = 25  # With fewer in each set, chance alone often moves 1-NNA by over 0.15.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """What to score, and how."""

    split: Split = "val"
    """Split to score; all means every shape of the data that the run was not trained on."""
    categories: tuple[str, ...] | None = None
    """Categories to score. Default: the run's training categories."""
    shapes: int | None = None
    """Score only this many shapes of the split, chosen at random."""
    points: int = POINTS
    """Number of points per scored cloud. It is lowered if the smallest shape has fewer."""
    emd: bool = False
    """Add the earth mover's distance (EMD) metrics, which are slow."""
    each: bool = False
    """Also list each shape's scores, with its name."""
    nearest: bool = False
    """Add the distance from each generated shape to its nearest training shape."""
    normalise: bool = False
    """Scale each shape's bounding box to [-1, 1] before sets are compared."""
    steps: int | None = None
    """Decode with this many Euler steps, such as 16, instead of an adaptive solve."""
    fit: int = 0
    """Refine each latent code with this many gradient steps on the model's loss."""
    seed: int = 0
    """Random seed of the first repeat."""
    repeats: int = 1
    """Evaluate with this many seeds, and report each metric's mean and standard error."""

    def __post_init__(self) -> None:
        check_whole(repeats=self.repeats, shapes=1 if self.shapes is None else self.shapes)
        check_positive(repeats=self.repeats, shapes=self.shapes)
        Drawing(self.points, steps=self.steps)  # which checks both


class _Repeat(NamedTuple):
    """The results for one seed."""

    scores: dict[str, list[float]]  # with an entry for each shape
    samples: Clouds
    references: Clouds


def evaluate(
    run: Path,
    trained: runs.Trained,
    data: Data | None,
    options: Options,
    accuracy: Accuracy,
    out: Path | None = None,
    track: Track = untracked,
) -> dict[str, Any]:
    """Scores a run's reconstructions, likelihood and generated shapes. See docs/metrics.md."""
    if accuracy.tolerance is None and not accuracy.float64:
        accuracy = Accuracy(_TOLERANCE)
    if out is not None:
        _check_out(out, data, trained.config.data)
    net, rng = Inference(trained, accuracy, track), generator(options.seed)
    categories = selection.categories_of(trained.config, data, options.split, options.categories)
    chosen = selection.shapes_to_score(run, data, options.split, categories)
    if options.shapes is not None and options.shapes < len(chosen):
        chosen = [chosen[i] for i in rng.choice(len(chosen), options.shapes, replace=False)]
    _log.info(f'Scoring {len(chosen)} shape{"s" * (len(chosen) > 1)} of `split="{options.split}"`.')
    train = selection.training_shapes(run, data, categories) if options.nearest else []
    if options.points == POINTS:
        selection.check_counts(chosen)
        if train:
            selection.check_counts(chosen, train, remedy="Leave out `nearest=`")
    net.clouds_of(chosen, generator(0))
    points = selection.common_count(chosen, options.points)
    recon_points = selection.common_count(chosen, options.points, "Reconstructions", halved=True)
    nearest_points = selection.common_count(train, points, "Nearest shapes") if train else 0
    if options.emd:
        metrics.check_emd([points])
    # Outliers are removed only now, so that one shape's outliers do not lower the count for all.
    chosen, train = ([screening.cleaned(shape) for shape in shapes] for shapes in (chosen, train))

    seeds = range(options.seed, options.seed + options.repeats)
    rngs = [rng, *map(generator, seeds[1:])]
    repeats = [
        _repeat(net, chosen, points, recon_points, options, seed, rng, track)
        for seed, rng in zip(seeds, rngs, strict=True)
    ]
    if out is not None:
        write_clouds(out, [cloud for repeat in repeats for cloud in repeat.samples])
    if options.normalise:
        repeats = [_Repeat(r.scores, _boxed(r.samples), _boxed(r.references)) for r in repeats]

    rows = [{key: float(np.mean(values)) for key, values in r.scores.items()} for r in repeats]
    if len(chosen) > 1:
        _warn_of_unreliable_metrics(repeats[0].samples, repeats[0].references)
        for row, repeat in zip(rows, repeats, strict=True):
            row |= _generation_metrics(repeat.samples, repeat.references, options.emd, track)
    else:
        _log.warning("MMD, COV, 1-NNA and JSD are left out, since they need more than one shape.")
    lists: dict[str, Any] = {}
    if options.each:
        means = {key: np.mean([r.scores[key] for r in repeats], 0) for key in repeats[0].scores}
        lists["each"] = [
            {"name": shape.name} | {key: float(values[i]) for key, values in means.items()}
            for i, shape in enumerate(chosen)
        ]
    if train:
        lists["nearest"] = []
        for row, repeat, rng in zip(rows, repeats, rngs, strict=True):
            medians, neighbours = _nearest_training(
                repeat, train, nearest_points, options.normalise, rng, track
            )
            row |= medians
            lists["nearest"] += neighbours

    setup = {
        "version": hk_ode.__version__,
        "run": str(run.resolve()),
        "checkpoint": trained.step,
        "checksum": trained.checksum,
        "closing": bool(trained.closing),
        "data": selection.describe(trained.config.data if data is None else data),
        "categories": list(categories),
        "points": points,
        "recon_points": recon_points,
        **({"nearest_points": nearest_points} if train else {}),
        **{key: vars(options)[key] for key in ("normalise", "steps", "fit", "seed", "repeats")},
        "tolerance": net.config.tolerance,
        "float64": net.float64,
    }
    return {"split": options.split, "shapes": len(chosen), **_pooled(rows), "setup": setup, **lists}


def compare(
    samples: Data,
    references: Data,
    *,
    split: Split | None,
    points: int | None,
    normalise: bool,
    emd: bool,
    seed: int,
    track: Track = untracked,
) -> dict[str, Any]:
    """Scores one set of shapes against another, with equally many points of every shape."""
    check_positive(points=points)
    rng, datasets = generator(seed), [Dataset(samples), Dataset(references)]
    sets, split = selection.one_split(datasets, split)
    if points is None:
        selection.check_counts(*sets)
    points = selection.common_count([*sets[0], *sets[1]], points)
    ours, theirs = ([shape.as_cloud(rng, points) for shape in shapes] for shapes in sets)
    if normalise:
        ours, theirs = _boxed(ours), _boxed(theirs)
    _warn_of_unreliable_metrics(ours, theirs)
    setup = {
        "version": hk_ode.__version__,
        "sample_data": selection.describe(samples),
        "reference_data": selection.describe(references),
        "split": split,
        "points": points,
        "normalise": normalise,
        "seed": seed,
    }
    figures = _generation_metrics(ours, theirs, emd, track)
    return {"samples": len(ours), "references": len(theirs), **figures, "setup": setup}


def _check_out(out: Path, *sources: Source) -> None:
    if out.suffix.lower() != ".npy" or out.is_dir():
        raise UserError(f"`out=` is {out}, but must be a file that ends in .npy.")
    for source in sources:
        if isinstance(source, str | Path) and covers(Path(source), out):
            raise UserError(f"{out} would become part of the data. Choose another `out=`.")
    check_writable(out)


def _repeat(
    net: Inference,
    shapes: Sequence[Shape],
    points: int,
    recon_points: int,
    options: Options,
    seed: int,
    rng: np.random.Generator,
    track: Track,
) -> _Repeat:
    seen, unseen = zip(*(shape.halves(recon_points, rng) for shape in shapes), strict=True)
    references = [np.resize(shape.as_cloud(rng, points), (points, 3)) for shape in shapes]
    encoded = net.encode(seen, options.fit, generator(seed))
    noise = [rng.standard_normal(cloud.shape) for cloud in unseen]
    decoded = net.decode(encoded, noise, steps=options.steps)
    scores = {"recon_cd": list(map(metrics.chamfer, decoded, unseen))}
    if options.emd:
        scores["recon_emd"] = list(track(map(metrics.emd, decoded, unseen), "EMD", len(unseen)))
    scored = [cloud[: -(-_NLL_POINTS // len(unseen))] for cloud in unseen]
    scores["nll"] = [-float(row.mean()) / 3 for row in net.log_prob(scored, encoded)]
    known = net.categories if net.trained.closing else ()
    new = Encoded(net.new_codes([category_of(shape, known) for shape in shapes], rng))
    return _Repeat(scores, net.draw(new, Drawing(points, steps=options.steps), rng), references)


def _pooled(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the repeats and, if there are several, its standard error."""
    figures = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        figures[key] = float(np.mean(values))
        if len(rows) > 1:
            figures[f"{key}_se"] = float(np.std(values, ddof=1) / np.sqrt(len(rows)))
    return figures


def _nearest_training(
    repeat: _Repeat,
    train: Sequence[Shape],
    points: int,
    normalise: bool,
    rng: np.random.Generator,
    track: Track,
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The median distances of samples and of references, and each sample's neighbour."""
    count = len(repeat.samples)
    among = [shape.as_cloud(rng, points) for shape in train]
    clouds = [rng.choice(c, points, replace=False) for c in (*repeat.samples, *repeat.references)]
    if normalise:
        clouds, among = _boxed(clouds), _boxed(among)
    found = metrics.nearest_chamfer(clouds, among, track)
    ours, theirs = np.median(np.reshape([near.distance for near in found], (2, -1)), axis=1)
    listed = [{"name": train[near.cloud].name, "cd": near.distance} for near in found[:count]]
    return {"nearest_cd": float(ours), "reference_nearest_cd": float(theirs)}, listed


def _boxed(clouds: Clouds) -> list[np.ndarray]:
    return list(map(metrics.in_unit_box, clouds))


def _generation_metrics(
    samples: Clouds, references: Clouds, emd: bool, track: Track
) -> dict[str, float]:
    figures = metrics.emd_metrics(samples, references, track) if emd else {}
    figures = metrics.chamfer_metrics(samples, references, track) | figures
    figures["jsd"] = metrics.jsd(samples, references)
    if min(len(samples), len(references)) == 1:
        return {key: value for key, value in figures.items() if not key.startswith(("cov", "nna"))}
    return figures


def _warn_of_unreliable_metrics(samples: Clouds, references: Clouds) -> None:
    if np.mean([np.mean(np.abs(cloud).max(axis=1) > 0.5) for cloud in references]) > 0.1:
        _log.warning("Many points lie outside JSD's grid, [-0.5, 0.5]^3, so JSD is unreliable.")
    if (fewest := min(len(samples), len(references))) == 1:
        _log.warning("COV and 1-NNA are left out, since they mean little for a set of one shape.")
        return
    if len(samples) != len(references):
        _log.warning("The two sets differ in size, so the ideal 1-NNA is not 0.5.")
    if fewest < _FEW_SHAPES:
        _log.warning(
            f"With only {fewest} shapes in a set, MMD, COV and 1-NNA are rough: chance alone moves "
            f"1-NNA by {(2 * fewest) ** -0.5:.2f} either way."
        )
