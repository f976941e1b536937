"""Every option of a run, and the presets.

The defaults in these classes are the paper's, and they never change: a stored configuration that
lacks an option gets its default, so a new option must default to the behaviour without it.
Presets are free to change, because a run stores all of its values.
"""

# ruff: noqa: RUF009 (_option makes a dataclass field)

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

import numpy as np

from .errors import UserError

Options = TypeVar("Options")
Preset = Literal["small", "paper"]
Objective = Literal["likelihood", "matching"]
Solver = Literal["jax", "dopri5", "tsit5", "bosh3", "adams", "rk4", "midpoint", "euler"]
Layer = Literal["concatsquash", "concatscale", "squash", "scale", "concat", "ignore"]
Activation = Literal["tanh", "relu", "softplus", "elu", "silu"]
Schedule = Literal["linear", "cosine", "exponential", "step", "constant"]
Precision = Literal["default", "high", "highest", "bfloat16"]

# The `data` of a run that was trained on arrays in memory. Stored paths are absolute, so it cannot
# be mistaken for one.
ARRAYS = "<arrays>"

CLOSING = 0.12  # the usual `training.closing`, where a run has a closing stage


def _option(default: Any, help: str, *, zero: bool = False, below: float = math.inf) -> Any:
    """A field whose numbers must be positive (or `zero`) and less than `below`."""
    return dataclasses.field(default=default, metadata={"help": help, "zero": zero, "below": below})


def _has_type(value: Any, kind: Any) -> bool:
    if get_origin(kind) is tuple:
        return isinstance(value, tuple) and all(_has_type(v, get_args(kind)[0]) for v in value)
    if kind in (int, float):
        return type(value) in (int, kind)
    return get_origin(kind) is Literal or isinstance(value, kind)


class _Checked:
    """Checks each option against its declaration."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise UserError(f"{field.name} is {value!r}; choose one of {get_args(field.type)}")
            if not _has_type(value, field.type):
                kind = field.type.__name__ if isinstance(field.type, type) else field.type
                raise UserError(f"{field.name} is {value!r}, but must be of type {kind}")
            for item in value if isinstance(value, tuple) else (value,):
                if type(item) not in (int, float):
                    continue
                zero, below = field.metadata["zero"], field.metadata["below"]
                if not (0 < item < below or (zero and item == 0)):
                    bounds = "at least 0" if zero else "above 0"
                    bounds += f" and below {below}" if below < math.inf else " and finite"
                    raise UserError(f"{field.name} is {value}, but must be {bounds}")


@dataclass(frozen=True)
class ModelConfig(_Checked):
    """The networks, and how their flows are solved."""

    code_size: int = _option(128, "Length of a shape's code.")
    encoder_widths: tuple[int, ...] = _option((128, 128, 256, 512), "Per-point encoder layers.")
    head_widths: tuple[int, ...] = _option((256, 128), "Hidden layers of the encoder's heads.")
    encoder_norm: bool = _option(True, "Batch norm in the encoder.")
    encoder_octaves: int = _option(0, "Sines of a position that the encoder sees.", zero=True)
    deterministic: bool = _option(False, "An encoder without variance, as in an auto-encoder.")
    code_std: float = _option(1.0, "Scale of the deviation that the encoder gives a code.")
    point_widths: tuple[int, ...] = _option((512, 512, 512), "Hidden layers of the point field.")
    point_blocks: int = _option(1, "CNFs in the point flow.")
    latent_flow: bool = _option(True, "Learn the prior over codes; otherwise it is normal.")
    latent_widths: tuple[int, ...] = _option((256, 256), "Hidden layers of the latent field.")
    latent_blocks: int = _option(1, "CNFs in the latent flow.")
    prior_width: int = _option(128, "Hidden width of the prior that the closing stage fits.")
    prior_depth: int = _option(3, "Residual blocks of that prior.")
    conditional: bool = _option(False, "That prior is told each shape's category folder.")
    layer: Layer = _option("concatsquash", "How time and code enter a field's layers.")
    activation: Activation = _option("tanh", "Between a field's layers.")
    open_gates: bool = _option(False, "Gates' biases start higher by one, as concatscale needs.")
    octaves: int = _option(0, "Sines of a point's position that its field sees.", zero=True)
    embedding: int = _option(0, "Width of a layer between time and code, and the gates.", zero=True)
    flow_norm: bool = _option(True, "Moving batch norm around each CNF.")
    norm_decay: float = _option(0.9, "Decay of those norms' running statistics.", below=1)
    end_time: float = _option(0.5, "A CNF's end time T, or its first value.")
    train_end_time: bool = _option(True, "Learn T.")
    solver: Solver = _option("dopri5", "The integrator; jax is jax.experimental.ode.odeint.")
    tolerance: float = _option(1e-5, "Relative and absolute tolerance of adaptive solvers.")
    max_steps: int = _option(4096, "Attempts after which an adaptive solve fails.")
    fixed_steps: int = _option(16, "Steps of rk4, midpoint and euler.")
    precision: Precision = _option("highest", "Precision of the matrix products in training.")


@dataclass(frozen=True)
class DatasetConfig(_Checked):
    """Which shapes are used, and how they are prepared."""

    categories: tuple[str, ...] = _option((), "Category folders to use; none means all.")
    split_seed: int = _option(0, "Divides data that has no split folders.", zero=True)
    per_shape: bool = _option(False, "Centre and scale each shape by itself.")
    per_axis: bool = _option(False, "Scale each axis by its own deviation.")
    rotate: Literal["none", "x", "y", "z"] = _option("none", "Turn shapes at random about this.")


@dataclass(frozen=True)
class TrainingConfig(_Checked):
    """The batches, the loss and the optimiser."""

    batch_size: int = _option(16, "Shapes in a step, over all devices.")
    points: int = _option(2048, "Points of each shape that the point flow sees in a step.")
    encoder_points: int = _option(2048, "Points of each shape that the encoder sees in a step.")
    recon_weight: float = _option(1.0, "Weight of the points' term.", zero=True)
    prior_weight: float = _option(1.0, "Weight of the codes' term.", zero=True)
    entropy_weight: float = _option(1.0, "Weight of the encoder's entropy.", zero=True)
    kinetic_weight: float = _option(0.0, "Likelihood: penalty on kinetic energy.", zero=True)
    jacobian_weight: float = _option(0.0, "Likelihood: penalty on the Jacobian's norm.", zero=True)
    biased_gradient: bool = _option(False, "Likelihood: accept the biased gradient of relu fields.")
    times: int = _option(8, "Matching: times for each shape, which share out its points.")
    time_power: float = _option(2.0, "Matching: above 1, times crowd towards the data.")
    target_points: int = _option(
        0, "Matching: points of each shape over which a target is averaged.", zero=True
    )
    kl_weight: float = _option(0.01, "Matching: pull of the codes towards a normal.", zero=True)
    stretch: float = _option(
        0.0, "Matching: spread of an axis's log scale, in half the shapes.", zero=True, below=1
    )
    optimizer: Literal["adam", "muon", "sgd"] = _option("adam", "Muon suits small networks.")
    learning_rate: float = _option(2e-3, "The learning rate at its peak.")
    schedule: Schedule = _option("linear", "How the learning rate falls.")
    decay_start: float = _option(0.5, "Share of the run before it falls.", zero=True, below=1)
    warmup_steps: int = _option(0, "Steps over which the learning rate rises.", zero=True)
    weight_decay: float = _option(0.0, "Decoupled decay of weight matrices.", zero=True)
    clip_norm: float = _option(0.0, "Largest gradient norm; 0 for no limit.", zero=True)
    average: float = _option(0.0, "Decay of the weights' moving average.", zero=True, below=1)
    closing: float = _option(
        0.0, "Share of the run for fitting the prior and completion last.", zero=True, below=1
    )
    keep_every: int = _option(0, "Keep the model of every nth step; 0 for none.", zero=True)


@dataclass(frozen=True)
class Config(_Checked):
    """All that defines a run."""

    preset: Preset = "paper"
    objective: Objective = "likelihood"
    data: str | None = None  # a path, ARRAYS, or None for the built-in shapes
    init: str | None = None  # the run whose weights this one began with
    seed: int = _option(0, "Of the first weights and of every batch.", zero=True, below=2**32)
    length: float = _option(4000, "Of the run, in `unit`.")
    unit: Literal["epochs", "steps", "minutes"] = "epochs"
    model: ModelConfig = ModelConfig()
    dataset: DatasetConfig = DatasetConfig()
    training: TrainingConfig = TrainingConfig()

    @property
    def has_biased_gradient(self) -> bool:
        """ReLU makes the divergence jump, and the gradient lacks the terms for those jumps."""
        return self.objective == "likelihood" and self.model.activation == "relu"


def preset(name: Preset, objective: Objective | None = None) -> Config:
    """The paper's settings, or those that learn most in minutes on a CPU."""
    if name == "paper":
        return Config(objective=objective or "likelihood")
    model = ModelConfig(
        code_size=64,
        encoder_widths=(64, 128),
        head_widths=(256,),
        encoder_norm=False,
        encoder_octaves=2,
        point_widths=(128, 128, 128),
        latent_widths=(64,),
        code_std=0.05,
        layer="concatscale",
        activation="silu",
        open_gates=True,
        octaves=3,
        embedding=128,
        norm_decay=0.99,
        end_time=1.0,
        train_end_time=False,
        tolerance=3e-3,
    )
    training = TrainingConfig(
        points=256,
        encoder_points=1024,
        target_points=1024,
        time_power=1.6,
        kl_weight=0.002,
        stretch=0.15,
        optimizer="muon",
        learning_rate=3e-3,
        decay_start=0.3,
        warmup_steps=30,
        weight_decay=0.01,
        average=0.995,
        closing=CLOSING,
    )
    config = Config("small", "matching", length=10, unit="minutes", model=model, training=training)
    if objective != "likelihood":
        return config
    # A solve evaluates a field dozens of times, so the model and the clouds are smaller.
    # With a weight of 32, the 64 points weigh as much against the prior as the paper's 2048.
    lighter = {
        "objective": objective,
        "model": {
            "code_size": 32,
            "point_widths": (64, 64, 64),
            "latent_widths": (64, 64),
            "octaves": 2,
            "embedding": 64,
        },
        "training": {"points": 64, "recon_weight": 32.0, "clip_norm": 100.0},
    }
    return updated(config, lighter)


def check_trainable(config: Config) -> None:
    """Refuses options that are each valid but do not go together."""
    model, training = config.model, config.training
    if not model.encoder_widths:
        raise UserError("`model.encoder_widths=` needs at least one width.")
    if training.batch_size < 2 and (model.encoder_norm or (model.flow_norm and model.latent_flow)):
        raise UserError("one shape has no batch statistics. Use `training.batch_size=2` or more.")
    if model.conditional and not (model.latent_flow and training.closing):
        raise UserError(
            "a conditional model learns its categories in the prior of the closing stage. Keep "
            "`model.latent_flow=` on, and `training.closing=` above 0."
        )
    if config.objective == "likelihood":
        return
    if model.point_blocks > 1 or (model.latent_flow and model.latent_blocks > 1):
        raise UserError('matching trains flows of one block. Use `objective="likelihood"`.')
    if training.kinetic_weight or training.jacobian_weight:
        raise UserError('penalties are integrated along a solve. Use `objective="likelihood"`.')
    if training.points % training.times:
        raise UserError("for matching, `training.points=` must be a multiple of `training.times=`.")


def updated(options: Options, changes: Mapping[str, Any]) -> Options:
    """A copy of a dataclass with the values in a nested mapping, such as one read from JSON."""
    values = {}
    for name, value in changes.items():
        if not hasattr(options, name):
            raise UserError(f"this release has no option {name!r}. Upgrade hk_ode.")
        if isinstance(value, Mapping):
            value = updated(getattr(options, name), value)
        values[name] = _plain(value)
    return dataclasses.replace(options, **values)  # type: ignore[type-var]


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, which JSON can store, and lists as tuples, which can hash."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
