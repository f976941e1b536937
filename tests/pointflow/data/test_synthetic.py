import numpy as np

from hk_ode_pointflow.data.synthetic import POINTS, SPLIT_SIZES, synthetic_clouds


def test_splits_are_repeatable_and_share_no_shape():
    val, test = synthetic_clouds("val"), synthetic_clouds("test")
    assert val.shape == (SPLIT_SIZES["val"], POINTS, 3)
    np.testing.assert_array_equal(val, synthetic_clouds("val"))
    extents = np.ptp(np.concatenate([val, test]), axis=1)
    assert len(np.unique(extents.round(4), axis=0)) == len(extents)


def test_shapes_fill_a_centred_box_of_diagonal_one():
    clouds = synthetic_clouds("val")
    np.testing.assert_allclose(np.linalg.norm(np.ptp(clouds, axis=1), axis=-1), 1, atol=0.03)
    np.testing.assert_allclose(clouds.min(axis=1) + clouds.max(axis=1), 0, atol=0.04)
