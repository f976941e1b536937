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

# The `data` of a run that was trained on arrays in memory. Stored paths are absolute, so this
# marker cannot be mistaken for a path.
ARRAYS = "<arrays>"

CLOSING = 0.12  # the usual `training.closing` of a run that has a closing stage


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

    code_size: int = _option(128, "Dimension of a shape's latent code.")
    encoder_widths: tuple[int, ...] = _option(
        (128, 128, 256, 512), "Widths of the encoder's per-point layers."
    )
    head_widths: tuple[int, ...] = _option(
        (256, 128), "Hidden widths of the encoder's mean and variance heads."
    )
    encoder_norm: bool = _option(True, "Use batch norm in the encoder.")
    encoder_octaves: int = _option(
        0, "Octaves of Fourier features of the encoder's input points.", zero=True
    )
    deterministic: bool = _option(False, "Use a deterministic encoder, as in a plain auto-encoder.")
    code_std: float = _option(
        1.0, "Multiplier for the standard deviation that the encoder predicts for a latent code."
    )
    point_widths: tuple[int, ...] = _option(
        (512, 512, 512), "Hidden widths of the point flow's vector field."
    )
    point_blocks: int = _option(1, "Number of CNFs in the point flow.")
    latent_flow: bool = _option(
        True, "Learn the prior over codes with a flow; otherwise it is standard normal."
    )
    latent_widths: tuple[int, ...] = _option(
        (256, 256), "Hidden widths of the latent flow's vector field."
    )
    latent_blocks: int = _option(1, "Number of CNFs in the latent flow.")
    prior_width: int = _option(128, "Hidden width of the prior that the closing stage fits.")
    prior_depth: int = _option(
        3, "Number of residual blocks in the prior that the closing stage fits."
    )
    conditional: bool = _option(
        False, "Condition the closing stage's prior on each shape's category folder."
    )
    layer: Layer = _option(
        "concatsquash", "Layer type of the vector fields, which sets how time and code enter."
    )
    activation: Activation = _option("tanh", "Activation function of the vector fields.")
    open_gates: bool = _option(
        False, "Add 1 to the gates' initial biases, as concatscale layers need."
    )
    octaves: int = _option(
        0, "Octaves of Fourier features of the point flow's input points.", zero=True
    )
    embedding: int = _option(
        0, "Width of the embedding of time and code that feeds the gates; 0 for none.", zero=True
    )
    flow_norm: bool = _option(True, "Use moving batch norm before and after each CNF.")
    norm_decay: float = _option(
        0.9, "Decay rate of the moving batch norms' running statistics.", below=1
    )
    end_time: float = _option(0.5, "End time T of each CNF, or its initial value if T is learned.")
    train_end_time: bool = _option(True, "Learn the end time T of each CNF.")
    solver: Solver = _option("dopri5", "ODE solver; jax is jax.experimental.ode.odeint.")
    tolerance: float = _option(1e-5, "Relative and absolute tolerance of adaptive solvers.")
    max_steps: int = _option(4096, "Number of step attempts after which an adaptive solve fails.")
    fixed_steps: int = _option(16, "Number of steps of the rk4, midpoint and euler solvers.")
    precision: Precision = _option("highest", "Precision of the matrix products in training.")


@dataclass(frozen=True)
class DatasetConfig(_Checked):
    """Which shapes are used, and how they are prepared."""

    categories: tuple[str, ...] = _option((), "Category folders to use; empty for all.")
    split_seed: int = _option(
        0, "Random seed for splitting data that has no named train, val or test splits.", zero=True
    )
    per_shape: bool = _option(False, "Centre and scale each shape individually.")
    per_axis: bool = _option(False, "Scale each axis by its own standard deviation.")
    rotate: Literal["none", "x", "y", "z"] = _option(
        "none", "Axis about which to rotate shapes at random."
    )


@dataclass(frozen=True)
class TrainingConfig(_Checked):
    """The batches, the loss and the optimiser."""

    batch_size: int = _option(16, "Number of shapes per step, over all devices.")
    points: int = _option(2048, "Number of points per shape that the point flow sees in a step.")
    encoder_points: int = _option(
        2048, "Number of points per shape that the encoder sees in a step."
    )
    recon_weight: float = _option(1.0, "Weight of the reconstruction loss.", zero=True)
    prior_weight: float = _option(1.0, "Weight of the prior loss on the latent codes.", zero=True)
    entropy_weight: float = _option(
        1.0, "Likelihood only: weight of the encoder's entropy.", zero=True
    )
    kinetic_weight: float = _option(
        0.0, "Likelihood only: weight of the kinetic energy penalty.", zero=True
    )
    jacobian_weight: float = _option(
        0.0, "Likelihood only: weight of the Jacobian norm penalty.", zero=True
    )
    biased_gradient: bool = _option(
        False, "Likelihood only: accept the biased gradient of relu vector fields."
    )
    times: int = _option(
        8, "Matching only: number of times sampled per shape, among which its points are divided."
    )
    time_power: float = _option(
        2.0,
        "Matching only: exponent applied to the sampled times. Above 1, they concentrate near "
        "the data.",
    )
    target_points: int = _option(
        0,
        "Matching only: number of points per shape over which each target is averaged; 0 for no "
        "averaging.",
        zero=True,
    )
    kl_weight: float = _option(
        0.01, "Matching only: weight of the codes' KL divergence from a standard normal.", zero=True
    )
    stretch: float = _option(
        0.0,
        "Matching only: standard deviation of the random log scale of each axis, applied to half "
        "of the shapes.",
        zero=True,
        below=1,
    )
    optimizer: Literal["adam", "muon", "sgd"] = _option(
        "adam", "Optimiser. Muon suits small networks."
    )
    learning_rate: float = _option(2e-3, "Peak learning rate.")
    schedule: Schedule = _option("linear", "Decay schedule of the learning rate.")
    decay_start: float = _option(
        0.5,
        "Fraction of the run after which the learning rate starts to decay.",
        zero=True,
        below=1,
    )
    warmup_steps: int = _option(0, "Number of steps of linear learning rate warm-up.", zero=True)
    weight_decay: float = _option(0.0, "Decoupled weight decay of the weight matrices.", zero=True)
    clip_norm: float = _option(
        0.0, "Clip the gradient to this global norm; 0 for no clipping.", zero=True
    )
    average: float = _option(
        0.0,
        "Decay rate of the weights' exponential moving average; 0 for none.",
        zero=True,
        below=1,
    )
    closing: float = _option(
        0.0,
        "Fraction of the run spent on the closing stage, which fits the prior and shape "
        "completion.",
        zero=True,
        below=1,
    )
    keep_every: int = _option(
        0, "Keep a milestone checkpoint every this many steps; 0 for none.", zero=True
    )


@dataclass(frozen=True)
class Config(_Checked):
    """The complete configuration of a run."""

    preset: Preset = "paper"
    objective: Objective = "likelihood"
    data: str | None = None  # a path, ARRAYS, or None for the built-in shapes
    init: str | None = None  # the run whose weights initialised this one
    seed: int = _option(
        0, "Random seed for the initial weights and all batches.", zero=True, below=2**32
    )
    length: float = _option(4000, "Length of the run, in `unit`.")
    unit: Literal["epochs", "steps", "minutes"] = "epochs"
    model: ModelConfig = ModelConfig()
    dataset: DatasetConfig = DatasetConfig()
    training: TrainingConfig = TrainingConfig()

    @property
    def has_biased_gradient(self) -> bool:
        """ReLU makes the divergence discontinuous, and the gradient omits the jumps' terms."""
        return self.objective == "likelihood" and self.model.activation == "relu"


def preset(name: Preset, objective: Objective | None = None) -> Config:
    """Returns the paper's settings, or the settings that train best in minutes on a CPU."""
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
    """Rejects options that are valid individually but incompatible."""
    model, training = config.model, config.training
    if not model.encoder_widths:
        raise UserError("`model.encoder_widths=` needs at least one width.")
    if training.batch_size < 2 and (model.encoder_norm or (model.flow_norm and model.latent_flow)):
        raise UserError(
            "this model uses batch norm, which cannot compute batch statistics from a single "
            "shape. Use `training.batch_size=2` or more."
        )
    if model.conditional and not (model.latent_flow and training.closing):
        raise UserError(
            "a conditional model learns its categories in the prior of the closing stage. Keep "
            "`model.latent_flow=` on, and `training.closing=` above 0."
        )
    if config.objective == "likelihood":
        return
    if model.point_blocks > 1 or (model.latent_flow and model.latent_blocks > 1):
        raise UserError(
            'flow matching trains only flows of one block. Use `objective="likelihood"`.'
        )
    if training.kinetic_weight or training.jacobian_weight:
        raise UserError('penalties need an ODE solve. Use `objective="likelihood"`.')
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
    """Converts NumPy numbers to Python's, for JSON, and lists to tuples, which are hashable."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
