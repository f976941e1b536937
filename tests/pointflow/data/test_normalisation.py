import numpy as np

from hk_ode_pointflow.data import normalisation
from hk_ode_pointflow.training import batches

from .. import tiny


def test_normalisation_keeps_the_precision_of_survey_coordinates():
    clouds = tiny.clouds() * [1, 2, 3] + [5e6, -4e6, 100]
    units = normalisation.fit(tiny.shapes_of(clouds), per_shape=False, per_axis=False)
    seen = units.apply(clouds)
    np.testing.assert_allclose(seen.mean((0, 1)), 0, atol=1e-8)
    np.testing.assert_allclose(seen.std(), 1)
    np.testing.assert_allclose(units.undo(np.float32(seen)), clouds, rtol=0, atol=1e-5)


def test_per_shape_and_per_axis_normalisation_leave_a_flat_axis_flat():
    clouds = tiny.clouds() * [1, 20, 0] + np.arange(6)[:, None, None]
    units = normalisation.fit(tiny.shapes_of(clouds), per_shape=True, per_axis=True)
    config = tiny.config("small", None, training={"points": 64})
    seen = batches.batch(tiny.shapes_of(clouds), units, config, 0).clouds
    np.testing.assert_allclose(seen.mean(1), 0, atol=1e-6)
    np.testing.assert_allclose(seen.std(1), [[1, 1, 0]] * 4, atol=1e-6)
