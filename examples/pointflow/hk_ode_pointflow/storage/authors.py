"""Converts a state dict of the PointFlow authors' code to this model's options and parameters."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import haiku as hk
import numpy as np

from .. import model
from ..config import Activation, Config, Layer, ModelConfig
from ..data.normalisation import Normalisation
from ..errors import UserError
from . import runs
from .torch_file import read_state_dict

Tensors = dict[str, np.ndarray]

_COUNTERS = ("step", "_num_evals", "num_batches_tracked")
# The update count beyond which the bias correction of Haiku's moving averages is negligible.
_WARM_COUNT = 10_000
_LAYERS = "odefunc.diffeq.layers"
_PART_NAMES = {
    "w": "_layer.weight",
    "b": "_layer.bias",
    "gate_w": "_hyper_gate.weight",
    "gate_b": "_hyper_gate.bias",
    "shift_w": "_hyper_bias.weight",
}
_TENSOR_NAMES = {"w": "weight", "b": "bias", "scale": "weight", "offset": "bias"}
_TENSOR_NAMES |= {"mean": "running_mean", "var": "running_var"}


def _plain_names(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Drops counters and DataParallel's `module`, and gives every gate one name."""
    return {
        re.sub(r"\bmodule\.", "", name).replace("._hyper.", "._hyper_gate."): value
        for name, value in tensors.items()
        if name.rpartition(".")[2] not in _COUNTERS
    }


def _split_joined_layers(tensors: Tensors, code_size: int) -> Iterator[tuple[str, np.ndarray]]:
    """Splits the authors' concat layers, which have one matrix for `[x, t, context]`."""
    for name, value in tensors.items():
        if name.endswith("._layer.weight"):
            extra = 1 + code_size * name.startswith("point_cnf")
            yield name, value[:, :-extra]
            yield name.replace("._layer.", "._hyper_bias."), value[:, -extra:]
        else:
            yield name, value


def _widths(tensors: Tensors, pattern: str, first: int) -> tuple[int, ...]:
    """The output sizes of the layers whose number fills the `{}` in `pattern`."""
    widths: list[int] = []
    while (name := pattern.format(first + len(widths)) + ".weight") in tensors:
        widths.append(len(np.atleast_1d(tensors[name])))
    return tuple(widths)


def _config(tensors: Tensors, layer: Layer | None, **given: Any) -> ModelConfig:
    deterministic = "encoder.fc1.weight" in tensors
    flow_norm = "point_cnf.chain.0.running_mean" in tensors
    encoder = _widths(tensors, "encoder.conv{}", 1)
    head = _widths(tensors, "encoder.fc{}" if deterministic else "encoder.fc{}_m", 1)
    point, latent = (
        _widths(tensors, f"{flow}_cnf.chain.{int(flow_norm)}.{_LAYERS}.{{}}._layer", 0)
        for flow in ("point", "latent")
    )
    if not (encoder and head and point):
        raise UserError(
            f"this is not a checkpoint of PointFlow: its tensors are {list(tensors)[:4]}, where "
            "encoder.conv1.weight, point_cnf.chain.* and so on are expected."
        )

    def count(pattern: str) -> int:
        return sum(bool(re.search(pattern, name)) for name in tensors)

    joined = tensors[f"point_cnf.chain.{int(flow_norm)}.{_LAYERS}.0._layer.weight"].shape[-1] > 3
    gate, shift = count("_hyper_gate"), joined or count("_hyper_bias")
    gated: tuple[Layer, ...] = ("concatsquash", "concatscale") if shift else ("squash", "scale")
    possible: tuple[Layer, ...] = gated if gate else ("concat",) if shift else ("ignore",)
    if layer not in (None, *possible):
        raise UserError(f"this checkpoint's layers are {' or '.join(possible)}. Correct `layer=`.")
    return ModelConfig(
        code_size=head[-1],
        encoder_widths=encoder,
        head_widths=head[:-1],
        deterministic=deterministic,
        point_widths=point[:-1],
        point_blocks=count(r"^point_cnf.*layers\.0\._layer\.weight"),
        latent_flow=bool(latent),
        latent_widths=latent[:-1],
        latent_blocks=count(r"^latent_cnf.*layers\.0\._layer\.weight") or 1,
        layer=layer or possible[0],
        flow_norm=flow_norm,
        train_end_time=count("sqrt_end_time") > 0,
        **given,
    )


def _their_name(config: ModelConfig, module: str, name: str) -> str:
    if found := re.match(r"encoder/(point|mean|logvar)(_norm)?_(\d+)(?:/~/(\w+)_ema)?", module):
        part, norm, index, statistic = found.groups()
        kind = ("bn" if norm else "conv") if part == "point" else ("fc_bn" if norm else "fc")
        suffix = "" if config.deterministic else {"point": "", "mean": "_m", "logvar": "_v"}[part]
        return f"encoder.{kind}{int(index) + 1}{suffix}.{_TENSOR_NAMES[statistic or name]}"
    flow, kind, block, layer = re.findall(r"(\w+)_flow/(\w+)_(\d+)(?:/layer_(\d+))?", module)[0]
    link = 2 * int(block) + (kind != "norm") if config.flow_norm else block
    tensor = f"{_LAYERS}.{layer}.{_PART_NAMES[name]}" if layer else _TENSOR_NAMES.get(name, name)
    return f"{flow}_cnf.chain.{link}.{tensor}"


def convert(
    state_dict: Mapping[str, np.ndarray],
    layer: Layer | None = None,
    activation: Activation = "tanh",
    end_time: float = 0.5,
) -> tuple[ModelConfig, hk.Params, hk.State]:
    """Converts a state dict, whose tensors must match the model's arrays one to one."""
    tensors = _plain_names(state_dict)
    config = _config(tensors, layer, activation=activation, end_time=end_time)
    if config.layer == "concat" and not any("_hyper_bias" in name for name in tensors):
        tensors = dict(_split_joined_layers(tensors, config.code_size))
    unused = set(tensors)

    def fill(module: str, name: str, like: Any) -> Any:
        if name == "counter":
            return np.asarray(_WARM_COUNT, like.dtype)
        theirs = _their_name(config, module, name)
        if theirs not in tensors:
            raise UserError(f"the checkpoint lacks {theirs}. Give a complete PointFlow state dict.")
        value = tensors[theirs].T
        if value.squeeze().shape != tuple(size for size in like.shape if size != 1):
            raise UserError(
                f"{theirs} has shape {value.T.shape}, which does not fit the other tensors."
            )
        if not np.isfinite(value).all():
            raise UserError(f"{theirs} holds NaN or infinity. Import an earlier checkpoint.")
        unused.discard(theirs)
        return value.reshape(like.shape).astype(np.promote_types(value.dtype, np.float32))

    templates = model.initial_weights(config)
    params, state = (hk.data_structures.map(fill, template) for template in templates)
    if unused:
        raise UserError(
            f"the model has no place for {len(unused)} of the checkpoint's tensors, such as "
            f"{min(unused)}. Only the parts listed in docs/pointflow.md can be imported."
        )
    return config, params, state


def import_run(
    checkpoint: Path,
    out: Path,
    layer: Layer | None,
    activation: Activation,
    end_time: float,
    mean: tuple[float, ...],
    std: tuple[float, ...],
) -> None:
    """Creates a run in `out` from an authors' checkpoint and the settings that it omits."""
    if len(std) not in (1, 3) or min(std) <= 0 or not all(map(math.isfinite, mean + std)):
        raise UserError("`mean=` takes three finite numbers, and `std=` one or three above 0.")
    runs.check_vacant(out)
    config, params, state = convert(read_state_dict(checkpoint), layer, activation, end_time)
    units = Normalisation(mean, std * (3 // len(std)), per_axis=len(std) == 3)
    runs.create(out, runs.Trained(Config(model=config), params, state, units))
