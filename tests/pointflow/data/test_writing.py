import numpy as np
import pytest
import trimesh

from hk_ode_pointflow.data.writing import MESH_ENDINGS, write_arrays, write_meshes
from hk_ode_pointflow.errors import UserError


@pytest.mark.parametrize("ending", MESH_ENDINGS)
def test_meshes_read_back_closed_and_are_named_as_clouds_are(tmp_path, ending, caplog):
    boxes = [trimesh.creation.box([1, 2, depth]) for depth in (3, 4)]
    numbered = write_meshes(tmp_path / f"a{ending}", boxes, ["b", "c/d"])
    named = write_meshes(tmp_path / f"new_{{name}}{ending}", boxes, ["b", "c/d"])
    expected = [tmp_path / f"{stem}{ending}" for stem in ("a_000", "a_001", "new_b", "c/new_d")]
    assert numbered + named == expected and set(tmp_path.rglob("*.*")) == set(expected)
    meshes = [trimesh.load_mesh(file) for file in expected]
    assert [mesh.volume for mesh in meshes] == pytest.approx([6, 8, 6, 8])
    assert all(mesh.is_watertight for mesh in meshes) and not caplog.text


@pytest.mark.parametrize("ending", MESH_ENDINGS)
def test_far_off_meshes_are_exact_or_the_loss_is_told(tmp_path, ending, caplog):
    box = trimesh.creation.box().apply_translation([4e6 + 0.1, 1 / 3, 0])
    (file,) = write_meshes(tmp_path / f"a{ending}", [box])
    if ending in (".ply", ".obj"):
        np.testing.assert_array_equal(trimesh.load_mesh(file).triangles, box.triangles)
    assert ("by up to 0.1. Save .ply or .obj" in caplog.text) == (ending in (".stl", ".glb"))


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    write_arrays(tmp_path / "a.npz", np.eye(2), ["file", "allow_pickle"])

    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(UserError, match="no space left"):
        write_arrays(tmp_path / "a.npz", np.eye(3))
    (file,) = tmp_path.iterdir()
    with np.load(file) as kept:
        assert {k: v.tolist() for k, v in kept.items()} == {"file": [1, 0], "allow_pickle": [0, 1]}
