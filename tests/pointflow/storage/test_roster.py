import numpy as np

from hk_ode_pointflow.data import Shape
from hk_ode_pointflow.storage.roster import digest

from .. import tiny


def of(points):
    return digest(Shape.from_points("any name", points))


def test_stored_digests_keep_their_meaning():
    assert of(np.arange(12).reshape(4, 3) / 7) == "a8dc228c8a327edb"


def test_the_order_and_precision_of_points_do_not_count():
    cloud = np.vstack([tiny.clouds(1)[0], [0, 0, 0]])
    assert of(cloud) == of(cloud[::-1]) == of(np.float32(cloud)) == of(-(0 - cloud))


def test_other_points_count_even_far_from_the_origin():
    first, second = tiny.clouds(2)
    swapped = first.copy()
    swapped[[0, 1], 0] = first[[1, 0], 0]
    clouds = [first, first[1:], first[:, ::-1], -first, first * [1, -1, -1], swapped]
    clouds += [5e6 + first / 100, 5e6 + second / 100]
    assert len(set(map(of, clouds))) == len(clouds)
