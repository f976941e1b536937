"""GLB scenes."""

import base64
import json
import struct
import sys

import numpy as np
import pytest
import trimesh

from hk_ode_pointflow.data.files import read_file
from hk_ode_pointflow.errors import UserError

TRIANGLE = np.float32([[0, 0, 0], [1, 0, 0], [0, 2, 0]])
POSITIONS = {"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"}
CAMERA = {"type": "perspective", "perspective": {"yfov": 1, "znear": 1, "aspectRatio": 1}}


def mesh(*modes):
    return {"primitives": [{"attributes": {"POSITION": 0}, "mode": mode} for mode in modes]}


def write(folder, **changes):
    gltf = {
        "asset": {"version": "2.0"},
        "buffers": [{"byteLength": 36}],
        "bufferViews": [{"buffer": 0, "byteLength": 36}],
        "accessors": [POSITIONS],
        "meshes": [mesh(4)],
        "nodes": [{"mesh": 0}],
        "scenes": [{"nodes": [0]}],
    }
    text = json.dumps(gltf | changes).encode().ljust(1024)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text
    chunks += struct.pack("<I4s", 36, b"BIN") + TRIANGLE.tobytes()
    (folder / "a.glb").write_bytes(struct.pack("<4s2I", b"glTF", 2, 12 + len(chunks)) + chunks)
    return folder / "a.glb"


@pytest.mark.parametrize(("mode", "area"), [(4, 1 + 9), (0, 0)], ids=["triangles", "points"])
def test_nested_nodes_place_each_use_of_a_mesh(tmp_path, mode, area):
    offset = [5648340.499, 0, 0]
    nodes = [
        {"translation": offset, "mesh": 0, "children": [1]},
        {"rotation": [0, 0, 0.5**0.5, 0.5**0.5], "children": [2]},
        {"scale": [3, 3, 3], "translation": [0, 0, 7], "mesh": 0},
        {"mesh": 0},  # In no scene.
    ]
    (shape,) = read_file(write(tmp_path, nodes=nodes, meshes=[mesh(mode)]))
    expected = [*TRIANGLE.tolist(), [0, 0, 7], [0, 3, 7], [-6, 0, 7]]
    assert sorted((shape.points - offset).round(7).tolist()) == sorted(expected)
    assert shape.area == pytest.approx(area)


def test_lines_and_points_beside_a_mesh_are_left_out_aloud(tmp_path, caplog):
    (shape,) = read_file(write(tmp_path, meshes=[mesh(0, 4, 1)]))
    assert (len(shape.points), shape.area) == (3, 1) and "left out 2 parts" in caplog.text


def with_accessors(*arrays):
    """The parts of a file whose accessors 1, 2 and so on hold these arrays."""
    parts = {"buffers": [{"byteLength": 36}], "bufferViews": [{"buffer": 0, "byteLength": 36}]}
    parts["accessors"] = [POSITIONS]
    for i, array in enumerate(arrays, 1):
        uri = f"data:application/octet-stream;base64,{base64.b64encode(array.tobytes()).decode()}"
        parts["buffers"].append({"byteLength": array.nbytes, "uri": uri})
        parts["bufferViews"].append({"buffer": i, "byteLength": array.nbytes})
        layout = {
            "type": {3: "VEC3", 4: "VEC4", 16: "MAT4"}[array[0].size],
            "componentType": 5121 if array.dtype == np.uint8 else 5126,
        }
        parts["accessors"].append(layout | {"bufferView": i, "count": len(array)})
    return parts


@pytest.mark.parametrize(("dtype", "whole"), [(np.float32, 1), (np.uint8, 255)])
def test_a_skin_is_placed_by_its_joints_and_not_by_its_node(tmp_path, dtype, whole):
    joints = np.uint8([[0, 1, 0, 0]] * 3)
    weights = (whole * np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0.2, 0.8, 0, 0]])).astype(dtype)
    unbind = np.float32([np.eye(4)] * 2)
    unbind[:, 3, 2] = -5  # Both joints were at z = 5. The second has since moved and grown.
    attributes = {"POSITION": 0, "JOINTS_0": 1, "WEIGHTS_0": 2}
    path = write(
        tmp_path,
        **with_accessors(joints, weights, unbind),
        meshes=[{"primitives": [{"attributes": attributes}]}],
        skins=[{"joints": [1, 2], "inverseBindMatrices": 3}],
        nodes=[
            {"mesh": 0, "skin": 0, "translation": [100, 0, 0]},
            {"name": "hip", "translation": [0, 0, 5], "children": [2]},
            {"name": "knee", "translation": [0, 0, 10], "scale": [2, 2, 1]},
        ],
        scenes=[{"nodes": [0, 1]}],
    )
    expected = [[0, 0, 0], [2, 0, 10], [0, 3.6, 8]]
    np.testing.assert_allclose(read_file(path)[0].points, expected, atol=1e-6)


@pytest.mark.parametrize(("node", "area"), [({}, 1.5**2), ({"weights": [2]}, 3**2)])
def test_morph_targets_have_their_default_weights(tmp_path, node, area):
    primitive = {"attributes": {"POSITION": 0}, "targets": [{"POSITION": 0}]}
    meshes = [{"primitives": [primitive], "weights": [0.5]}]
    assert read_file(write(tmp_path, meshes=meshes, nodes=[{"mesh": 0} | node]))[0].area == area


@pytest.mark.parametrize(
    "changes",
    [
        {"meshes": [{"primitives": [{"attributes": {"NORMAL": 0}}, *mesh(4)["primitives"]]}]},
        {"nodes": [{"mesh": 0, "camera": 0}], "cameras": [CAMERA]},
        {"nodes": [{"children": [1], "camera": 0}, {"mesh": 0}], "cameras": [CAMERA]},
    ],
    ids=["a primitive without positions", "on a camera", "below a camera"],
)
def test_what_has_no_surface_does_not_hide_a_mesh(tmp_path, changes):
    np.testing.assert_array_equal(read_file(write(tmp_path, **changes))[0].points, TRIANGLE)


def test_draco_is_unpacked_or_asked_for(tmp_path, monkeypatch):
    path = tmp_path / "a.glb"
    trimesh.creation.box([1, 2, 3]).export(path, extension_draco=True)
    assert read_file(path)[0].area == pytest.approx(22, rel=1e-3)
    monkeypatch.setitem(sys.modules, "DracoPy", None)
    with pytest.raises(UserError, match="needs DracoPy"):
        read_file(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "meshopt"),
        ({"extensionsUsed": ["EXT_mesh_gpu_instancing"]}, "instancing"),
        ({"accessors": [POSITIONS | {"normalized": True}]}, "quantised"),
        ({"accessors": [POSITIONS | {"sparse": {}}]}, "sparse"),
        ({"accessors": [POSITIONS | {"count": 4 * 10**9}]}, "claims 4,000,000,000"),
        ({"meshes": [mesh(4, 6)]}, "fans"),
        (
            {"meshes": [mesh(0)], "nodes": [{"mesh": 0, "skin": 0}], "skins": [{"joints": [0]}]},
            "skinned or morphed points",
        ),
        ({"buffers": [{"uri": "a.bin"}]}, "other files"),
        ({"scenes": [{"nodes": []}]}, "holds no points"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=rf"a\.glb: .*{message}"):
        read_file(write(tmp_path, **changes))
