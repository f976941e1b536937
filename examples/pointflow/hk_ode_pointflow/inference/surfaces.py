"""Extracts a closed mesh from the model's density, as estimated from many decoded points."""

from typing import TYPE_CHECKING

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

if TYPE_CHECKING:
    from trimesh import Trimesh

POINTS, STEPS = 65_536, 16  # points to decode, and Euler steps

# A cell's side is the median distance to this neighbour, which evens out the noise.
_NEIGHBOURS = 6
_MAX_CELLS = 400  # along the shape's diagonal
_BLUR = 1.0  # in cells
_MARGIN = 5  # in cells: wider than the blur, so that the density is 0 on the grid's faces
_OUTSIDE = 0.12  # the fraction of the points that lie outside the surface
_WALL = 0.2  # the density at which cavities are found, relative to the surface's
_MIN_COMPONENT = 0.002  # a component with a smaller fraction of the points is dropped


def surface_of(cloud: np.ndarray) -> "Trimesh":
    """The level set of the density that encloses most of the cloud, with its cavities filled."""
    import trimesh
    from skimage.measure import marching_cubes

    low, high = np.quantile(cloud, [0.0005, 0.9995], axis=0)
    low, high = low - (high - low) / 20, high + (high - low) / 20
    reach = np.median(scipy.spatial.KDTree(cloud).query(cloud[::64], [_NEIGHBOURS + 1])[0])
    cell = max(reach, np.linalg.norm(high - low) / _MAX_CELLS)
    origin = low - _MARGIN * cell
    inside = cloud[((cloud >= low) & (cloud <= high)).all(axis=1)]
    at = tuple(np.rint((inside - origin) / cell).astype(int).T)
    counts = np.zeros(np.ceil((high - low) / cell).astype(int) + 2 * _MARGIN + 1, np.float32)
    np.add.at(counts, at, 1)

    density = scipy.ndimage.gaussian_filter(counts, _BLUR)
    level = np.quantile(density[at], _OUTSIDE)
    # Sampling noise leaves gaps in a thin wall, so cavities are found at a lower level, where the
    # wall is closed.
    fill = scipy.ndimage.binary_fill_holes
    cores = scipy.ndimage.binary_erosion(fill(density >= _WALL * level), iterations=2)
    pieces, _ = scipy.ndimage.label(fill((density >= level) | cores))
    fractions = np.bincount(pieces[at], minlength=pieces.max() + 1) / len(inside)
    solid = (pieces > 0) & (fractions >= min(_MIN_COMPONENT, fractions[1:].max()))[pieces]
    # No node may lie on the surface, or vertices would coincide there.
    height = np.where(solid, np.maximum(density / level, 1.01), np.minimum(density / level, 0.99))
    vertices, faces, _, _ = marching_cubes(
        height, 1, gradient_direction="ascent", method="lorensen"
    )
    return trimesh.Trimesh(origin + cell * vertices.astype(np.float64), faces, process=False)
