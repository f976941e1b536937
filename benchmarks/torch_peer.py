"""The CNF for torchdiffeq, as its users write it: one batch, and autograd for the trace."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import torchdiffeq
from cnf_workload import Inputs, T, Workload
from measure import Runner

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
NAME = "torchdiffeq" + ", on the CPU" * (DEVICE == "cpu" and jax.default_backend() != "cpu")


def tensor(x: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(x)).to(DEVICE)


def runner(run: Callable[[], Any]) -> Runner:
    def megabytes() -> float:
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
            return (torch.cuda.max_memory_allocated() - before) / 1e6
        with torch.profiler.profile(profile_memory=True) as profile:
            run()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return float(np.cumsum([event.self_cpu_memory_usage for event in events]).max() / 1e6)

    def finished() -> Any:
        result = run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    def to_numpy(result: Any) -> Any:
        return jax.tree.map(lambda x: x.detach().cpu().numpy(), result)

    return Runner(finished, megabytes, to_numpy=to_numpy)


class Field(torch.nn.Module):
    def __init__(self, params: Any, inputs: Inputs, workload: Workload):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.ParameterDict({name: tensor(p) for name, p in layer.items()})
            for layer in params.values()
        )
        self.context = tensor(
            inputs.context if workload.points is None else inputs.context[:, None]
        )
        self.probes, self.sampling = tensor(inputs.probes), workload.sampling

    def field(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        u = torch.cat([t.expand(*self.context.shape[:-1], 1), self.context], -1)
        layer: Any
        for i, layer in enumerate(self.layers):
            y = torch.nn.functional.linear(torch.tanh(y) if i else y, layer["w"].T, layer["b"])
            y = y * torch.sigmoid(u @ layer["gate_w"] + layer["gate_b"]) + u @ layer["shift_w"]
        return y

    def forward(self, t: torch.Tensor, state: Any) -> Any:
        if self.sampling:
            return self.field(t, state)
        with torch.enable_grad():
            y = state[0].requires_grad_(True)
            dy = self.field(t, y)
            (product,) = torch.autograd.grad(dy, y, self.probes, create_graph=True)
        return dy, -(product * self.probes).sum(-1)


def cnf(
    workload: Workload, params: Any, inputs: Inputs, method: str, adjoint: bool, tol: float
) -> Runner:
    field, x = Field(params, inputs, workload), tensor(inputs.x)
    options: dict[str, Any] = {"method": method, "rtol": tol, "atol": tol}
    if adjoint:
        options["adjoint_options"] = {"norm": "seminorm"}

    times = tensor(np.array([T, 0] if workload.sampling else [0, T], np.float32))

    def run() -> Any:
        if workload.sampling:
            with torch.no_grad():
                return torchdiffeq.odeint(field, x, times, **options)[-1]
        field.zero_grad()
        odeint = torchdiffeq.odeint_adjoint if adjoint else torchdiffeq.odeint
        z, change = odeint(field, (x.clone(), torch.zeros_like(x[..., 0])), times, **options)
        log_p = (-0.5 * (z[-1] ** 2 + math.log(2 * math.pi))).sum(-1) - change[-1]
        loss = -log_p.mean() / 3
        loss.backward()
        layers: Any = field.layers
        return loss, [{name: p.grad for name, p in layer.items()} for layer in layers]

    return runner(run)


def tiny(params: Any, y0: Any, times: Any, target: Any, method: str, tol: float) -> Runner:
    weights = [tensor(p).requires_grad_(True) for p in jax.tree.leaves(params)]
    w1, b1, w2, b2 = weights
    y0, times, target = map(tensor, (y0, times, target))

    def run() -> Any:
        ys = torchdiffeq.odeint(
            lambda t, y: torch.tanh(y @ w1 + b1) @ w2 + b2,
            y0,
            times,
            method=method,
            rtol=tol,
            atol=tol,
        )
        loss = ((ys - target)[1:] ** 2).mean()
        return loss, torch.autograd.grad(loss, weights)

    return runner(run)
