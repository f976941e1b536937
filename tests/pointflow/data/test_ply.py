"""PLY as its many writers lay it out."""

import struct

import numpy as np
import pytest

from hk_ode_pointflow.data.files import read_file
from hk_ode_pointflow.errors import UserError

FORMS = ["ascii", "binary_little_endian", "binary_big_endian"]
HOUSE = [(0, 0, 0), (2, 0, 0), (2, 1, 0), (1, 2, 0), (0, 1, 0), (0, 0, 4)]
CORNERS = "property list uchar int vertex_indices\n"


def write(folder, form, header="", rows=(), vertices=HOUSE):
    """Vertices, then further elements, whose rows are a `struct` layout and its values."""
    header = "".join(f"property float {axis}\n" for axis in "xyz") + header
    content = (
        f"ply\nformat {form} 1.0\nelement vertex {len(vertices)}\n{header}end_header\n".encode()
    )
    for layout, *values in [*(("3f", *vertex) for vertex in vertices), *rows]:
        if form == "ascii":
            content += " ".join(map(str, values)).encode() + b"\n"
        else:
            content += struct.pack((">" if "big" in form else "<") + layout, *values)
    (folder / "a.ply").write_bytes(content)
    return folder / "a.ply"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("faces", ["", CORNERS])
def test_a_cloud_as_pcl_writes_it(tmp_path, caplog, form, faces):
    header = f"element face 0\n{faces}element camera 1\nproperty float focal\nproperty int width\n"
    path = write(tmp_path, form, header, [("fi", 0.5, 7)], [[np.nan] * 3, *HOUSE])
    (shape,) = read_file(path)
    assert not shape.is_mesh and "dropped 1 points" in caplog.text
    np.testing.assert_array_equal(shape.points, HOUSE)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("first", range(3))
def test_faces_of_three_sizes_among_other_properties(tmp_path, form, first):
    faces = np.roll(np.array([(0, 1, 2, 4), (0, 1, 5), (0, 1, 2, 3, 4)], object), first)
    header = f"element face 3\nproperty short flag\n{CORNERS}property list uchar float texcoord\n"
    rows = [(f"hB{len(f)}iB2f", 9, len(f), *f, 2, 0.5, 0.5) for f in faces]
    (shape,) = read_file(path := write(tmp_path, form, header, rows))
    assert (len(shape.faces), shape.area) == (6, 2 + 4 + 3)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="cut short"):
        read_file(path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "strips",
    [
        [(0, 1, 4, 2, 3, -1, 0, 1, 5, -1)],
        [(0, 1, 4, 2, 3), (0, 1, 5)],
        [(0, 1, 4, 2, 3, 3, 0, 0, 1, 5)],
    ],
    ids=["restarted", "two rows", "stitched"],
)
def test_triangle_strips(tmp_path, form, strips):
    header = f"element tristrips {len(strips)}\nproperty list int int vertex_indices\n"
    (shape,) = read_file(
        write(tmp_path, form, header, [(f"i{len(s)}i", len(s), *s) for s in strips])
    )
    assert (len(shape.faces), shape.area) == (4, 3 + 4)


@pytest.mark.parametrize(
    ("form", "header", "rows", "message"),
    [
        ("ascii", "property float w\n", [], "each vertex has 3 values, not 4"),
        ("ascii", f"element face 1\n{CORNERS}", [("", 3, 0, 1, 2, 3)], "too few or too many"),
        (FORMS[1], "property float w\n", [], "holds 4 of 6 vertex rows"),
        (FORMS[1], "", [("3f", 1, 2, 3)], "longer than its header"),
        (FORMS[1], "element face 1\n", [], "rows but no properties"),
    ],
)
def test_a_body_that_does_not_fit_its_header(tmp_path, form, header, rows, message):
    with pytest.raises(UserError, match=message):
        read_file(write(tmp_path, form, header, rows))
