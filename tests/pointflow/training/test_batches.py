import numpy as np

from hk_ode_pointflow.config import updated
from hk_ode_pointflow.data import normalisation
from hk_ode_pointflow.training import batches

from .. import tiny


def test_every_epoch_shows_every_shape_once_and_hosts_agree():
    shapes = tiny.shapes_of(np.arange(6)[:, None, None] * np.ones((6, 20, 3)))
    arguments = shapes, normalisation.Normalisation(), tiny.config("small", None)
    drawn = [batches.batch(*arguments, index) for index in range(3)]
    epochs = np.concatenate([batch.clouds[:, 0, 0] for batch in drawn]).reshape(2, 6)
    np.testing.assert_array_equal(np.sort(epochs), [range(6)] * 2)
    assert (epochs[0] != epochs[1]).any()
    assert len(np.unique(np.concatenate([batch.keys for batch in drawn]), axis=0)) == 12
    for part, whole in zip(batches.batch(*arguments, 1, range(2, 4)), drawn[1], strict=True):
        np.testing.assert_array_equal(part, whole[2:])


def test_rotation_keeps_heights_and_distances():
    arguments = tiny.shapes_of(tiny.clouds()), normalisation.Normalisation(mean=(1, 2, 3))
    config = tiny.config("small", None)
    plain = batches.batch(*arguments, config, 0).clouds
    turned = batches.batch(*arguments, updated(config, {"dataset": {"rotate": "y"}}), 0).clouds
    np.testing.assert_allclose(turned[..., 1], plain[..., 1], atol=1e-6)
    np.testing.assert_allclose((turned**2).sum(-1), (plain**2).sum(-1), rtol=1e-5)
    assert np.abs(turned - plain).max() > 1
