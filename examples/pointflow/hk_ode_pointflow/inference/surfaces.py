"""A closed surface from the model's density, which is estimated from many decoded points."""

from typing import TYPE_CHECKING

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

if TYPE_CHECKING:
    from trimesh import Trimesh

POINTS, STEPS = 65_536, 16  # how many to decode, and in how many steps

_NEIGHBOURS = 6  # A cell's side is the usual distance to this neighbour, so that noise is alike.
_MOST_CELLS = 400  # along the shape's diagonal
_BLUR = 1.0  # in cells
_MARGIN = 5  # cells: wider than the blur reaches, so that the density is 0 on the grid's faces
_OUTSIDE = 0.12  # the share of the points that the surface leaves out
_WALL = 0.2  # of the surface's density
_SPECK = 0.002  # a piece that holds a smaller share of the points is dropped


def surface_of(cloud: np.ndarray) -> "Trimesh":
    """The level set of the density that encloses most of the cloud, with its hollows filled."""
    import trimesh
    from skimage.measure import marching_cubes

    low, high = np.quantile(cloud, [0.0005, 0.9995], axis=0)
    low, high = low - (high - low) / 20, high + (high - low) / 20
    reach = np.median(scipy.spatial.KDTree(cloud).query(cloud[::64], [_NEIGHBOURS + 1])[0])
    cell = max(reach, np.linalg.norm(high - low) / _MOST_CELLS)
    origin = low - _MARGIN * cell
    inside = cloud[((cloud >= low) & (cloud <= high)).all(axis=1)]
    at = tuple(np.rint((inside - origin) / cell).astype(int).T)
    counts = np.zeros(np.ceil((high - low) / cell).astype(int) + 2 * _MARGIN + 1, np.float32)
    np.add.at(counts, at, 1)

    density = scipy.ndimage.gaussian_filter(counts, _BLUR)
    level = np.quantile(density[at], _OUTSIDE)
    # Chance leaves gaps in a thin wall, so hollows are found at a level at which it is whole.
    fill = scipy.ndimage.binary_fill_holes
    cores = scipy.ndimage.binary_erosion(fill(density >= _WALL * level), iterations=2)
    pieces, _ = scipy.ndimage.label(fill((density >= level) | cores))
    shares = np.bincount(pieces[at], minlength=pieces.max() + 1) / len(inside)
    solid = (pieces > 0) & (shares >= min(_SPECK, shares[1:].max()))[pieces]
    # No node may lie on the surface, or vertices would coincide there.
    height = np.where(solid, np.maximum(density / level, 1.01), np.minimum(density / level, 0.99))
    vertices, faces, _, _ = marching_cubes(
        height, 1, gradient_direction="ascent", method="lorensen"
    )
    return trimesh.Trimesh(origin + cell * vertices.astype(np.float64), faces, process=False)
