from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest

from hk_ode_pointflow import model
from hk_ode_pointflow.config import TrainingConfig
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.storage import checkpoints
from hk_ode_pointflow.training.state import Progress, from_arrays, initial_state, resume, to_arrays

pytestmark = pytest.mark.unoptimized

WEIGHTS = model.Weights({"net": {"b": np.float32([1, 2]), "w": np.ones((16, 16), np.float32)}}, {})


def numbered(optimizer):
    """A state in which no two arrays are equal."""
    state = initial_state(TrainingConfig(optimizer=optimizer), WEIGHTS)
    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, [np.full_like(x, i) for i, x in enumerate(leaves)])


@pytest.mark.parametrize(
    ("optimizer", "names"),
    [
        ("adam", "count mu:net:b mu:net:w nu:net:b nu:net:w"),
        ("sgd", "trace:net:b trace:net:w"),
        (
            "muon",
            "adam:count adam:mu:net:b adam:nu:net:b muon:adam:count muon:muon:count "
            "muon:muon:mu:net:w muon:muon:ns_coeffs",
        ),
    ],
)
def test_every_array_has_its_name_and_comes_back(optimizer, names):
    state, progress = numbered(optimizer), Progress(7, 1, 2.5)
    arrays = to_arrays(state, progress)
    assert set(arrays) == {
        *(f"optimizer:{name}" for name in names.split()),
        *(f"{part}:net:{name}" for part in ("params", "raw:params") for name in "bw"),
        *("updates", "progress:step", "progress:skipped", "progress:seconds"),
    }
    restored = from_arrays(arrays, jax.tree.map(np.zeros_like, state))
    np.testing.assert_equal(restored, (state, progress))


class Reordered(NamedTuple):
    """Adam's state as another version of optax might have it."""

    nu: dict
    mu: dict
    count: int


def adam_state(state):
    _clipping, adam, _decay = state.optimizer
    return adam


def test_an_optimiser_that_is_reordered_and_nested_anew_gets_the_right_arrays():
    state = numbered("adam")
    adam = adam_state(state)
    other = optax.MaskedState(((), (Reordered(adam.mu, adam.nu, 0),)))
    restored, _ = from_arrays(to_arrays(state, Progress()), state._replace(optimizer=other))
    _, (found,) = restored.optimizer.inner_state
    np.testing.assert_equal(found._asdict(), adam._asdict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda adam: {"renamed": adam}, "no place for optimizer:count"),
        (lambda adam: (adam, optax.TraceState(adam.mu)), "lacks optimizer:trace:net:b"),
        (lambda adam: adam._replace(count=np.zeros(2)), r"count has shape \(\), not \(2,\)"),
        (lambda adam: (adam, adam), "two arrays would be stored as optimizer:count"),
    ],
    ids=["renamed", "added", "reshaped", "ambiguous"],
)
def test_an_optimiser_with_other_arrays_is_refused(change, message, tmp_path, monkeypatch):
    state = numbered("adam")
    checkpoints.save(tmp_path, 1, to_arrays(state, Progress()))
    other = state._replace(optimizer=change(adam_state(state)))
    monkeypatch.setattr("hk_ode_pointflow.training.state.initial_state", lambda *_: other)
    with pytest.raises(UserError, match=f"version of optax.*{message}"):
        resume(tmp_path, TrainingConfig(), WEIGHTS)
