"""Text tables give the points that were written, or an error that names the file."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hk_ode_pointflow.data import read_shapes
from hk_ode_pointflow.errors import UserError

POINTS = [[1.5, -2.25, 3.0], [5648340.499, 0.5, -6.125]]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=250)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "cloud.TXT"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        (shape,) = read_shapes(path)
        return shape.points.tolist()

    return read


@pytest.mark.parametrize(
    "content",
    [
        "1.5 -2.25 3\n5648340.499 .5 -6.125",
        "  1.5\t\t-2.25   3.\n\n5648340.499\t0.5 -6.125 # a note\n\x1a",
        "1.5 , -2.25 , 3\n5648340.499 , 0.5 , -6.125\n",
        "North wall scan\n2\n1.5 -2.25 3\n5648340.499 0.5 -6.125\n",
        "1\n1.5 -2.25 3 9\n1\n5648340.499 0.5 -6.125 9\n",
        "1.5 -2.25 3 a big old oak\n5648340.499 0.5 -6.125 a small young ash\n",
        "//X,Y,Z,R\n2\n1.5,-2.25,3,0\n5648340.499,0.5,-6.125,0\n",
        "# columns: z y x\n3 -2.25 1.5\n-6.125 0.5 5648340.499\n",
        "X (m) Y (m) Z (m)\n1.5 -2.25 3\n5648340.499 0.5 -6.125\n",
        "Point,Northing,Easting,Elevation\nP1,-2.25,1.5,3\nP2,0.5,5648340.499,-6.125\n",
        "Normals:0,Points:0,Points:1,Points:2\n0,1.5,-2.25,3\n1,5648340.499,0.5,-6.125\n",
        ",x,y,z\n,m,m,m\n0,1.5,-2.25,3\n,x,y,z\n1,5648340.499,0.5,-6.125\n,,,\n",
        'name,x,y,z,note\n"a, b",1.5,-2.25,3,ok\nNo #2,5648340.499,0.5,-6.125\n',
        "sep=;\nx;y;z\n1,5;-2,25;3\n5.648.340,499;0,5;-6,125\n",
        "1,5\t\u22122,25\t3\n5 648 340,499\t0,5\t-6,125\n",
        '"1,5","-2,25","3"\n"5648340,499","0,5","-6,125"\n',
        '1.5,-2.25,3\n"5,648,340.499",0.5,-6.125\n',
        '"1.5 -2.25 3"\n"5648340.499 0.5 -6.125"\n',
        "0.15D+01 -2.25E0 +3\n5648340.499 5e-1 -6.125\n",
        "H\xf6he \xfcber Null\n1.5 -2.25 3\n5648340.499 0.5 -6.125\n".encode("cp1252"),
        "1,5;-2,25;3\n5\xa0648\xa0340,499;0,5;-6,125\n".encode("cp1252"),
        "1.5 -2.25 3\n5648340.499 0.5 -6.125\n".encode("utf-16-le"),
        "NaN NaN NaN\n1.5 -2.25 3\nnan nan nan\n5648340.499 0.5 -6.125\n",
    ],
)
def test_forms_that_people_save(read, content):
    assert read(content) == POINTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2 3\n4 5\n", "line 2: expected 3 values and found 2"),
        ("1.5 2.5\n4 5 6\n", "line 1: expected 3 values and found 2"),
        ("1 2 3 9\n4 5 9\n", "line 2: expected 4 values and found 3"),
        ("1 2 oops\n4 5 6\n", "line 1: 'oops' is not a finite number"),
        ("x,y,z\n1,2,3\n\n4,nan,6\n", "line 4: 'nan' is not a finite number"),
        ("x,y,z\nn/a,n/a,3\n4,5,6\n", "line 2: 'n/a' is not"),
        ("x,y,z\n1,2,3\n#DIV/0!,5,6\n", "line 3: '#DIV/0!' is not"),
        ("1 2 3\n1_0 2 3\n", "line 2: '1_0' is not"),
        ("3\n1 2 3\n4 5 6\n", "line 1: announces 3 points, but the file holds 2"),
        ("4000000000\n1 2 3\n", "line 1: claims 4,000,000,000 points"),
        ("1,234;5,678;9\n", "line 1: every comma could mark decimals or thousands"),
        ("0.5;1;2\n1,234;1;2\n", "line 2: mixes decimal points"),
        ("1,5,2,25,3,0\n", "line 1: the commas could be decimal marks"),
        ("x,y,z\n1,5,2,25,3,0\n", "line 2: expected 3 values and found 6"),
        ("1 .5 .5 .5\n2 .1 .1 .1\n3 .2 .2 .2\n", "line 1: the first column counts up"),
        ("0,1,2\n.5,.5,.5\n", "line 1: 0, 1, 2 could be"),
        ("id,a,b,c\n7,1,2,3\n", "line 2: cannot tell x, y and z"),
        ("id,x,y\n7,1,2\n", "line 2: cannot tell x, y and z"),
        ("id,x,y,z\na,1,2,3\nb,1,2,3\nTotal,2,4,6\n", "line 4: looks like a summary row"),
        ("x,y,z\n", "holds no points"),
        ("only words\n", "has no row of numbers"),
        ("1 2 3\n\0\0\0", "line 2: is not text"),
    ],
)
def test_damage_and_ambiguity_are_named(read, content, message):
    with pytest.raises(UserError, match=rf"cloud\.TXT.*{message}"):
        read(content)


@st.composite
def tables(draw):
    """Points, the lines above them, their rows of cells, the separator and the x, y, z columns."""
    coordinate = st.integers(-(10**11), 10**11).map(lambda n: n / 10**4)
    points = draw(st.lists(st.lists(coordinate, min_size=3, max_size=3), min_size=1, max_size=5))
    separator = draw(st.sampled_from([" ", "   ", "\t", ",", ", ", ";", "; ", "|"]))
    quote = draw(st.sampled_from(["", '"']))
    mark = draw(st.sampled_from(".," if quote or "," not in separator else "."))
    style = draw(st.sampled_from([".4f", "+.6f", ".12e"]))
    names = [*"xyz", *draw(st.lists(st.sampled_from(["red", "nx", "label"]), unique=True))]
    above = draw(st.lists(st.sampled_from(["Site survey", "# made in 2020", ""]), max_size=2))
    if draw(st.booleans()):
        names = draw(st.permutations(names))
        case = draw(st.sampled_from([str.lower, str.upper]))
        above.append(separator.join(quote + case(name) + quote for name in names))
    if draw(st.booleans()):
        above.append(str(len(points)))
    rows = []
    for point in points:
        cells = {a: format(v, style).replace(".", mark) for a, v in zip("xyz", point, strict=True)}
        cells |= {"red": "255", "nx": f"0{mark}5", "label": "wall"}
        rows.append([quote + cells[name] + quote for name in names])
    return points, above, rows, separator, [names.index(axis) for axis in "xyz"]


@quick
@given(
    tables(),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_layout_gives_the_points_written(read, table, line_end, encoding):
    points, above, rows, separator, _ = table
    content = line_end.join([*above, *map(separator.join, rows)]).encode(encoding)
    steps = np.diff(np.array(points)[:, 0])
    try:
        assert read(content) == points
    except UserError as error:
        assert "counts up" in str(error) and len(steps) and (steps == 1).all()


@quick
@given(tables(), st.sampled_from(["", "nan", "-inf", "n/a", "#N/A", "1.2.3", "12 m"]), st.data())
def test_a_damaged_coordinate_is_never_read_or_dropped(read, table, damage, data):
    _, above, rows, separator, columns = table
    rows.append(list(rows[0]))
    above = [line for line in above if not line.isdigit()]
    data.draw(st.sampled_from(rows))[data.draw(st.sampled_from(columns))] = damage
    with pytest.raises(UserError, match=r"cloud\.TXT, line \d+: "):
        read("\n".join([*above, *map(separator.join, rows)]))


FRAGMENTS = [*'0123456789.,;|\t \n\r"#-e xyz()\xa0\0', "1 2 3\n", "x,y,z\n", "nan", " # ", "\u0663"]


@quick
@given(st.binary(max_size=60) | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_any_content_gives_finite_points_or_a_message_of_the_readers_own(read, content):
    try:
        points = np.array(read(content))
    except UserError as error:
        assert "cloud.TXT" in str(error)
        assert error.__cause__ is None, "an unforeseen exception was wrapped"
    else:
        assert points.shape[1] == 3 and np.isfinite(points).all()


@pytest.mark.parametrize("piece", ["1", "1,", "1 ", "(", '"', "111.", "#", "x"])
def test_a_very_long_line_ends_in_a_short_message(read, piece):
    with pytest.raises(UserError) as error:
        read("1 2 3\n" + piece * 50_000 + "!\n4 5\n")
    assert len(str(error.value)) < 500
