import re

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from hk_ode_pointflow import model
from hk_ode_pointflow.storage import runs
from hk_ode_pointflow.training import closing, devices, step
from hk_ode_pointflow.training.state import initial_state

from .. import tiny

# The encoder has fewer features than points, as in the presets.
MODEL = {"encoder_widths": (16, 8), "head_widths": (8,)}
RECIPES = [("paper", "likelihood"), ("small", "matching")]


@pytest.mark.core
def test_a_step_averages_weights_and_a_bad_one_changes_nothing():
    config = tiny.config("paper", "matching", {"latent_flow": False}, training={"average": 0.9})
    advance = jax.jit(step.make_step(config, devices.make_mesh(4, 1)))
    old = initial_state(config.training, model.initial_weights(config.model))
    old, batch = old._replace(updates=np.int32(1000)), tiny.batch()

    new, result = advance(old, batch, 0.0)
    assert result.applied
    assert new.raw.params["point_flow/cnf_0"] == old.raw.params["point_flow/cnf_0"]
    for part, module, name in (
        ("params", "encoder/point_0", "w"),
        ("state", "point_flow/norm_0", "var"),
    ):
        before, after, average = (
            getattr(weights, part)[module][name] for weights in (old.raw, new.raw, new.average)
        )
        assert (before != after).any()
        np.testing.assert_allclose(average, 0.9 * before + 0.1 * after, atol=1e-6)

    batch.clouds[1, 2, 0] = np.nan
    new, result = advance(old, batch, 0.0)
    assert not result.applied
    jax.tree.map(np.testing.assert_array_equal, new, old)


@pytest.mark.unoptimized
@pytest.mark.four_devices
@pytest.mark.parametrize(("preset", "objective"), [*RECIPES, ("paper", "matching")])
def test_four_devices_give_one_devices_loss_gradient_and_statistics(preset, objective, x64):
    features = tiny.FEW_FEATURES if preset == "small" else {}
    config = tiny.config(preset, objective, MODEL | features | {"solver": "bosh3"})
    weights = jax.tree.map(
        lambda x: np.float64(x) if x.dtype == np.float32 else x,
        model.initial_weights(config.model),
    )
    gradient = jax.jit(step.gradient, static_argnums=(0, 1))
    one, four = (
        jax.device_get(gradient(config, devices.make_mesh(4, n), weights, tiny.batch(np.float64)))
        for n in (1, 4)
    )
    assert np.linalg.norm(ravel_pytree(one.grads)[0]) > 0.1
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8, equal_nan=False), one, four
    )


def operations(module):
    """Each StableHLO operation's name, and whether it runs within a loop."""
    functions = {op.sym_name.value: op for op in module.body if op.operation.name == "func.func"}

    def walk(op, inside):
        name = op.operation.name
        yield name, inside
        if name == "func.call":
            yield from walk(functions[op.callee.value], inside)
        for child in (child for region in op.regions for block in region for child in block):
            yield from walk(child, inside or name == "stablehlo.while")

    return set(walk(functions["main"], False))


@pytest.mark.four_devices
@pytest.mark.unoptimized
@pytest.mark.parametrize(("preset", "objective"), RECIPES)
def test_the_step_lowers_for_accelerators_without_callbacks_or_talk_in_loops(preset, objective):
    config = tiny.config(preset, objective, MODEL)
    state = initial_state(config.training, model.initial_weights(config.model))
    advance = jax.jit(step.make_step(config, devices.make_mesh(4, 4)))
    arguments = state, tiny.batch(), np.float32(0)

    exported = jax.export.export(advance, platforms=["cuda", "tpu"])(*arguments)
    assert not re.search(r"custom_call @\w*callback|stablehlo.(send|recv)", exported.mlir_module())

    lowered = advance.trace(*arguments).lower(lowering_platforms=("cuda",))
    if config.training.optimizer != "muon":  # whose own products need not be exact
        products = re.findall(r"dot_general.*", lowered.as_text())
        assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    found = operations(lowered.compiler_ir())
    assert ("stablehlo.dot_general", True) in found
    assert {inside for name, inside in found if re.search("all_|collective", name)} == {False}


def test_the_closing_stage_trains_at_the_precision_of_inference():
    trained = runs.load(tiny.RUN_FORMAT_3)
    codes = np.zeros((2, trained.config.model.code_size), np.float32)
    batches = {
        closing._PRIOR: (codes, np.eye(2, 4, dtype=np.float32), np.ones((2, 2), np.uint32)),
        closing._COMPLETER: (tiny.batch().clouds[:2], codes),
    }
    for part, batch in batches.items():
        fitter = closing._Fitter(part._replace(options=closing._ADAM), trained.config, 0, ())
        moments = jax.eval_shape(fitter._optimizer.init, trained.closing.params)
        program = fitter._step.lower(trained.closing, moments, batch, 0, 0.0).as_text()
        precisions = re.findall(r"dot_general.*precision = \[(.*?)\]", program)
        assert set(precisions) == {"HIGHEST, HIGHEST"}
