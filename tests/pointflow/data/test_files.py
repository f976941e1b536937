"""Array and mesh files, whole and damaged."""

import json
import struct

import h5py
import numpy as np
import pypcd4
import pytest
import trimesh

from hk_ode_pointflow.data import files, inspect, read_shapes, write_clouds
from hk_ode_pointflow.errors import UserError

CLOUD = np.random.default_rng(0).random((20, 3)) + np.array([665171, 5648340, 233])
PLY = "ply\nformat {} 1.0\nelement vertex {}\n" + "".join(f"property float {a}\n" for a in "xyz")
FACE = "element face 1\nproperty list uchar int vertex_indices\n"
CORNERS = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 1 1 0\n"
PCD = (
    "VERSION .7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\n"
    "WIDTH {0}\nHEIGHT 1\nPOINTS {0}\nDATA ascii\n"
)
ROWS = "".join(f"{x!r}  {y!r} {z!r} \n" for x, y, z in CLOUD.tolist())


def save(path, content):
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(content)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    else:
        np.save(path, content)
    return path


def test_files_from_other_projects(outside_data):
    folder = outside_data / "formats"
    expected = json.loads((folder / "expected.json").read_text())
    for name, facts in expected.items():
        seen = inspect(folder / name)
        assert seen["points"] == facts.get("points", facts.get("vertices")), name
        assert seen.get("triangles") == facts.get("triangles"), name
        assert seen.get("area", 0) == pytest.approx(facts.get("area", 0), rel=1e-6), name
        # Those figures round ASCII PLY and PCD to float32.
        rtol = 1e-7 if name.endswith((".ply", ".pcd")) else 1e-15
        for corner in ("bbox_min", "bbox_max"):
            np.testing.assert_allclose(seen[corner], facts[corner], rtol=rtol, err_msg=name)
    assert inspect(folder)["shapes"] == len(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.npy", CLOUD),
        ("big_endian.npy", CLOUD.astype(">f8")),
        ("normals.npy", np.hstack([CLOUD, -CLOUD])),
        ("transposed.npy", CLOUD.T),
        ("records.npy", np.rec.fromarrays(CLOUD.T[::-1], names="Z,Y,X")),
        ("named.npz", {"normals": -CLOUD, "points": CLOUD}),
        ("alone.npz", {"anything": CLOUD}),
        ("columns.h5", dict(zip(["a/X", "a/Y", "a/Z"], CLOUD.T, strict=True))),
        ("modelnet.h5", {"data": CLOUD[None], "normal": -CLOUD[None], "label": [[0]]}),
        ("ascii.pcd", PCD.format(20) + ROWS),
        ("ascii.ply", PLY.format("ascii", 20) + "comment caf\xe9\n\nend_header\n" + ROWS),
        ("cloud.asc", "//X Y Z\n" + ROWS),
        ("normals.xyzn", ROWS.replace("\n", "0 0 1\n")),
        ("cloud.off", "OFF\n20 0 0\n" + ROWS),
        ("edges.off", "OFF\n20 2 0\n" + ROWS + "2 0 1\n1 5\n"),
        ("edges.ply", PLY.format("ascii", 20) + FACE + "end_header\n" + ROWS + "2 0 1\n"),
        ("cloud.obj", "".join(f"v {row}\n" for row in ROWS.splitlines())),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_survey_coordinates_are_read_exactly(tmp_path, name, content):
    (shape,) = read_shapes(save(tmp_path / name, content))
    assert not shape.is_mesh
    np.testing.assert_array_equal(shape.points, CLOUD)


@pytest.mark.parametrize("encoding", ["binary", "binary_compressed"])
def test_binary_pcd_whole_and_cut(tmp_path, encoding):
    path, points = tmp_path / "a.pcd", np.tile(np.float32([[1, 2, 3], [4, 5, 6]]), (50, 1))
    pypcd4.PointCloud.from_xyz_points(points).save(path, pypcd4.Encoding(encoding))
    np.testing.assert_array_equal(read_shapes(path)[0].points, points)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match=r"a\.pcd: is cut short"):
        read_shapes(path)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("ply", {}),
        ("ply", {"encoding": "ascii"}),
        ("stl", {}),
        ("stl", {"file_type": "stl_ascii"}),
        ("off", {}),
        ("glb", {}),
        ("obj", {}),
    ],
)
def test_a_box_whole_and_cut(tmp_path, suffix, options):
    path = tmp_path / f"box.{suffix}"
    trimesh.creation.box([1, 2, 3]).export(path, **options)
    seen, content = inspect(path), path.read_bytes().rstrip(b"\n")
    assert (seen["triangles"], seen["area"], seen["bbox_max"]) == (12, 22, [0.5, 1, 1.5])
    # An OBJ has no counts, so only a cut inside a line shows.
    for cut in [2] if suffix == "obj" else [2, *range(8, len(content), 13)]:
        path.write_bytes(content[:-cut])
        with pytest.raises(UserError, match=rf"box\.{suffix}"):
            read_shapes(path)


@pytest.mark.parametrize(("form", "order"), [("little", "<"), ("big", ">")])
def test_binary_ply_with_quads_and_triangles(tmp_path, form, order):
    header = PLY.format(f"binary_{form}_endian", 5)
    header += "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    body = struct.pack(f"{order}15f", 0, 0, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0, 4)
    body += struct.pack(f"{order}B4iB3i", 4, 0, 1, 2, 3, 3, 0, 1, 4)
    (tmp_path / "a.ply").write_bytes(header.encode() + body)
    assert inspect(tmp_path / "a.ply")["area"] == 3


@pytest.mark.parametrize(
    ("name", "content", "area"),
    [
        (
            "a.obj",
            "v 0 0 0\nv 1 0 0\nv 0 1 0\nf -3 -2 -1\n"
            "o b\nv 0 0 1\nv\t4 0 1\nv 0 2 1\nf -3 \\\n-2 -1",
            4.5,
        ),
        ("a.obj", "v 0 0 0\nv 2 0 0\nv 2 1 0\nv 1 2 0\nv 0 1 0\nf 1/1 2/1 3//1 4 5\n", 3),
        ("a.off", "OFF4 1 0\n0 0 0\n1 0 0\n1 2 0 # c\n0 2 0\n4 0 1 2 3 0.5 0.5 0.5\n", 2),
        ("a.off", "OFF\n3 3 0\n0 0 0\n1 0 0\n0 2 0\n2 0 1 255 0 0\n3 0 1 2\n1 2\n", 1),
        ("a.obj", CORNERS + "f 1 2 3\ncstype bezier\ndeg 1\ncurv 0 1 1 4\nend\n", 0.5),
        (
            "a.stl",
            2 * "solid vertex\nvertex 0 0 0\nvertex 1 0 0\nvertex 0 1 0\nendsolid vertex\n",
            1,
        ),
        ("a.npz", {"vertices": np.diag([0.0, 2, 3]), "faces": [[0, 1, 2]]}, 3),
    ],
)
def test_mesh_dialects(tmp_path, name, content, area):
    assert inspect(save(tmp_path / name, content))["area"] == area


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", "", "is empty"),
        ("a.npy", "words, not an array", "not a .npy file"),
        ("a.npy", np.zeros((0, 3)), "holds no points"),
        ("a.npy", np.zeros((9, 2)), r"shape \(9, 2\)"),
        ("a.npy", np.zeros((3, 6)), r"shape \(3, 6\)"),
        ("a.npy", np.array([None]), "pickled"),
        ("a.npy", np.stack([CLOUD, CLOUD * [1, np.nan, 1]]), r"\[1\]: 20 of 20 points are NaN"),
        ("a.npz", {"a": CLOUD, "b": CLOUD}, "which of its arrays"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 0 1 2\n", "uses a vertex"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n", "no area"),
        ("a.obj", "v 0 0 0\nv 1 0\n", "line 2"),
        ("a.obj", CORNERS + "cstype bspline\nsurf 0 1 0 1 1 2 3 4\n", "line 6: .*NURBS"),
        ("a.obj", CORNERS + "f 1 2 3\nsurf 0 1 0 1 1 2 3 4\n", "line 6: .*NURBS"),
        ("a.obj", CORNERS + "curv 0 1 1 2 3 4\n", "line 5: .*NURBS"),
        ("a.pcd", PCD.format(21) + ROWS, "announces 21 points"),
        ("a.pcd", PCD.format(4 * 10**9), "claims 4,000,000,000"),
        ("a.ply", PLY.format("ascii", 4 * 10**9) + "end_header\n", "claims 4,000,000,000"),
        ("a.off", "OFF\n4000000000 0 0\n", "claims 4,000,000,000"),
        ("a.stl", "\0" * 80 + "zzzz", "claims 2,054,847,098"),
        ("a.e57", "ASTM-E57", "not a known format"),
        ("a.las", "LASF", "cut short"),
        ("a.asc", "ncols 3\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 1\n7 8 9\n", "raster grid"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_shapes(save(tmp_path / name, content))


@pytest.mark.parametrize(
    ("count", "npy", "hdf5"), [(4 * 10**9, "claims", "claims"), (99, "cut short", "never written")]
)
def test_array_headers_without_data(tmp_path, count, npy, hdf5):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("data", (count, 3), "f4", chunks=True)
    with pytest.raises(UserError, match=rf"a\.npy.*{npy}.*\n.*b\.h5.*{hdf5}"):
        read_shapes(tmp_path)


def test_a_file_past_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 5)
    with pytest.raises(UserError, match="past the limit"):
        read_shapes(save(tmp_path / "a.xyz", "1 2 3\n"))


@pytest.mark.parametrize("name", ["out.npy", "out.NPY", "out.ply"])
@pytest.mark.parametrize("count", [1, 3])
def test_written_clouds_read_back_exactly(tmp_path, name, count):
    clouds = [CLOUD + i for i in range(count)]
    written = write_clouds(tmp_path / "new" / name, clouds)
    assert written == sorted((tmp_path / "new").iterdir())
    np.testing.assert_array_equal([s.points for s in read_shapes(tmp_path / "new")], clouds)


def test_writing_refusals(tmp_path):
    with pytest.raises(UserError, match=r"\.npy or \.ply"):
        write_clouds(tmp_path / "a.obj", [CLOUD])
    with pytest.raises(UserError, match="different sizes"):
        write_clouds(tmp_path / "a.npy", [CLOUD, CLOUD[1:]])
    with pytest.raises(UserError, match="cannot be written"):
        write_clouds(save(tmp_path / "file", "x") / "a.npy", [CLOUD])
