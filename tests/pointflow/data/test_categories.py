import pytest

from hk_ode_pointflow.data import Shape
from hk_ode_pointflow.data.categories import category_of, find_category, names_of
from hk_ode_pointflow.errors import UserError


def shapes(*names):
    return [Shape.from_points(f"/home/mug/data/{name}", [[0, 0, 0]]) for name in names]


@pytest.mark.parametrize(
    "layout", ["{}/a.ply", "{}/train/a.ply", "Train/{}/a.npy[3]", "v2/{}/scan_1/models/a.obj"]
)
def test_a_category_is_the_outermost_folder_in_which_shapes_differ(layout):
    found = shapes(*map(layout.format, ["mug", "chair", "mug"]))
    names = names_of(found, "data")
    assert names == ("chair", "mug")
    assert [category_of(shape, names) for shape in found] == ["mug", "chair", "mug"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a.ply", "train/b.ply"], "a folder for each of several categories"),
        (["chair/a.ply", "mug/a.ply", "b.ply"], "b.ply: is in no category's folder"),
        (["chair/mug/a.ply", "mug/a.ply"], "in the folders of both chair and mug"),
    ],
)
def test_data_without_categories_is_refused(names, message):
    with pytest.raises(UserError, match=message):
        names_of(shapes(*names), "data")


def test_a_name_finds_shapenets_folder():
    assert find_category("chair", ("02691156", "03001627")) == 1
    with pytest.raises(UserError, match=r"no category 'sofa'\. Choose from chair, mug"):
        find_category("sofa", ("chair", "mug"))
