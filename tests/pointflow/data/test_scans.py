"""PCD, LAS and LAZ."""

import sys

import laspy
import numpy as np
import pypcd4
import pytest

from hk_ode_pointflow.data import scans
from hk_ode_pointflow.data.files import read_file
from hk_ode_pointflow.errors import UserError

POINTS = np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9.5], [0, 1, 0]])
STEPS = np.random.default_rng(0).integers(-(10**6), 10**6, (50, 3))
SCALES, OFFSETS = np.array([0.001, 0.01, 0.00025]), np.array([665171.125, 5648340.499, 233])


def write_las(path, version="1.2", point_format=3, withheld=False):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = SCALES, OFFSETS
    las = laspy.LasData(header)
    las.X, las.Y, las.Z = STEPS.T
    las.withheld = np.full(len(STEPS), withheld)
    las.write(path)
    return path


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 6)])
def test_las_keeps_its_scale_and_offset(tmp_path, monkeypatch, name, version, point_format):
    monkeypatch.setattr(scans, "_LAS_CHUNK", 7)
    (shape,) = read_file(write_las(tmp_path / name, version, point_format))
    np.testing.assert_array_equal(shape.points, STEPS * SCALES + OFFSETS)


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 6)])
def test_withheld_points_are_dropped_and_counted(tmp_path, caplog, version, point_format):
    withheld = np.arange(len(STEPS)) % 5 == 0
    (shape,) = read_file(write_las(tmp_path / "a.las", version, point_format, withheld))
    np.testing.assert_array_equal(shape.points, (STEPS * SCALES + OFFSETS)[~withheld])
    assert "dropped 10 points that are marked as withheld" in caplog.text


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("cut", [34, 100, 340])  # A point takes 34 bytes.
def test_las_cut_short(tmp_path, name, cut):
    path = write_las(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(UserError, match="cut short"):
        read_file(path)


@pytest.mark.parametrize("module", ["laspy", "lazrs"])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, module):
    path = write_las(tmp_path / "a.laz")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"needs {module}.*\[formats\]"):
        read_file(path)


@pytest.mark.parametrize("data", ["ascii", "binary"])
@pytest.mark.parametrize(
    "header",
    [
        "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 4\nHEIGHT 1\nPOINTS 4\n",
        "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 4\nPOINTS 4\n",
        "# caf\xe9\r\nFIELDS\tX Y Z\r\nSIZE 4 4 4\r\nTYPE F F F\r\n\r\nWIDTH 2\r\nHEIGHT 2\r\n",
        "COLUMNS x y z\nPOINTS 4\n",
    ],
    ids=["no count", "version 0.5", "no points", "oldest"],
)
def test_pcd_headers(tmp_path, header, data):
    rows = "".join(f"{x}\t{y}  {z}\n" for x, y, z in POINTS).encode()
    body = rows if data == "ascii" else POINTS.tobytes()
    (tmp_path / "a.pcd").write_bytes(f"{header}DATA {data}\n".encode("latin-1") + body)
    np.testing.assert_array_equal(read_file(tmp_path / "a.pcd")[0].points, POINTS)


def test_pcd_padding(tmp_path):
    header = b"FIELDS _ x y z _\nSIZE 1 4 4 4 1\nTYPE U F F F U\nCOUNT 4 1 1 1 4\nPOINTS 4\n"
    body = np.pad(POINTS, [(0, 0), (1, 1)]).tobytes()
    (tmp_path / "a.pcd").write_bytes(header + b"DATA binary\n" + body)
    np.testing.assert_array_equal(read_file(tmp_path / "a.pcd")[0].points, POINTS)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_an_organised_pcd_loses_its_missing_points_aloud(tmp_path, caplog, encoding):
    grid = np.tile(np.insert(POINTS, [0, 2], [[np.nan] * 3, [1, 1, np.inf]], axis=0), (9, 1))
    cloud = pypcd4.PointCloud.from_xyz_points(grid)
    cloud.metadata.width, cloud.metadata.height = 6, 9
    cloud.save(tmp_path / "a.pcd", pypcd4.Encoding(encoding))
    np.testing.assert_array_equal(read_file(tmp_path / "a.pcd")[0].points, np.tile(POINTS, (9, 1)))
    assert "a.pcd: dropped 18 points" in caplog.text
