"""The built-in synthetic shapes: chairs, tables, airplanes and mugs of random proportions.

A shape is a list of parts, and a part is an array of triangles, (count, 3, 3). y is up.
"""

import numpy as np

SPLIT_SIZES = {"train": 512, "val": 64, "test": 64}
POINTS = 4096
KINDS = ("chair", "airplane", "table", "mug")  # the shapes cycle through these

_ANGLES = np.linspace(0, 2 * np.pi, 20, endpoint=False)
_CIRCLE = np.stack([np.cos(_ANGLES), np.zeros_like(_ANGLES), np.sin(_ANGLES)], axis=-1)
_SQUARE = np.array([[1, 0, 1], [1, 0, -1], [-1, 0, -1], [-1, 0, 1]])
_UP = np.array([0, 1, 0])


def _loft(rings: list[np.ndarray]) -> np.ndarray:
    """The triangles that join each closed ring of points to the next."""
    here = np.stack(rings)
    beside = np.roll(here, 1, axis=1)
    lower = np.stack([here[:-1], beside[:-1], here[1:]], axis=2)
    upper = np.stack([beside[:-1], beside[1:], here[1:]], axis=2)
    return np.concatenate([lower, upper]).reshape(-1, 3, 3)


def _lathe(*profile: tuple[float, float]) -> np.ndarray:
    """The surface of revolution of a profile of (radius, height) about the vertical axis."""
    return _loft([radius * _CIRCLE + height * _UP for radius, height in profile])


def _block(bottom: tuple, top: tuple, half_x: float, half_z: float, taper: float = 1) -> np.ndarray:
    """A closed block between the centres of its level bottom and top faces."""
    ring = _SQUARE * [half_x, 0, half_z]
    return _loft([0 * ring + bottom, ring + bottom, taper * ring + top, 0 * ring + top])


def _legs(x: float, z: float, height: float, half: float, splay: float) -> list[np.ndarray]:
    return [_block(tuple(splay * at), at + height * _UP, half, half) for at in _SQUARE * [x, 0, z]]


def _chair(rng: np.random.Generator) -> list[np.ndarray]:
    u = rng.uniform
    x, z, seat, back, lean = u(0.2, 0.32), u(0.2, 0.28), u(0.35, 0.5), u(0.35, 0.65), u(0, 0.15)
    parts = [
        _block((0, seat, 0), (0, seat + u(0.03, 0.08), 0), x, z),
        _block((0, seat, -z), (0, seat + back, -z - lean), x, 0.02, taper=u(0.75, 1.1)),
        *_legs(x - 0.03, z - 0.03, seat, u(0.018, 0.03), u(1, 1.25)),
    ]
    if rng.random() < 0.4:
        arm = seat + u(0.18, 0.26)
        for side in (-x, x):
            parts.append(_block((side, arm, 0), (side, arm + 0.03, 0), 0.03, z))
            parts.append(_block((side, seat, z - 0.02), (side, arm, z - 0.02), 0.02, 0.02))
    return parts


def _table(rng: np.random.Generator) -> list[np.ndarray]:
    u = rng.uniform
    x, z, height = u(0.4, 0.75), u(0.3, 0.45), u(0.45, 0.75)
    top = height + u(0.02, 0.06)
    if rng.random() < 0.35:
        stem, foot = u(0.04, 0.08), u(0.4, 0.6) * x
        pedestal = [(foot, 0), (stem, u(0.03, 0.12)), (stem, height)]
        return [_lathe(*pedestal, (x, height), (x, top), (0, top))]
    legs = _legs(x - 0.07, z - 0.07, height, u(0.025, 0.045), u(1, 1.15))
    return [_block((0, height, 0), (0, top, 0), x, z), *legs]


def _airplane(rng: np.random.Generator) -> list[np.ndarray]:
    u = rng.uniform
    r, span, chord, sweep, root = u(0.04, 0.07), u(0.4, 0.6), u(0.08, 0.14), u(0, 0.3), u(0, 0.15)
    rise, tail = u(0, 0.06), u(0.14, 0.22)
    body = _lathe((0, -0.5), (r, -0.15), (r, 0.35), (0.7 * r, 0.44), (0, 0.5))
    parts = [body[..., [1, 0, 2]], _block((-0.38, 0, 0), (-0.49, tail, 0), 0.08, 0.006, 0.45)]
    for side in (-1, 1):  # Wings are built upright, then laid flat.
        wing = _block((root, 0, 0), (root - sweep, side * span, rise), chord, 0.008, 0.35)
        tailplane = _block((-0.4, 0, 0), (-0.47, side * tail, 0), 0.06, 0.005, 0.5)
        engine = _lathe((0.02, -0.06), (0.03, 0), (0.026, 0.06))[..., [1, 0, 2]]
        under_wing = np.array([root - 0.4 * sweep + 0.6 * chord, -0.025, 0.4 * side * span])
        parts += [wing[..., [0, 2, 1]], tailplane[..., [0, 2, 1]], engine + under_wing]
    return parts


def _mug(rng: np.random.Generator) -> list[np.ndarray]:
    u = rng.uniform
    rim, height, reach = u(0.3, 0.45), u(0.65, 1.1), u(0.25, 0.38)
    base, grip = rim * u(0.7, 1), u(0.04, 0.06)
    rings = []
    for angle in np.linspace(0, np.pi, 10):
        level = 0.5 - 0.32 * np.cos(angle)
        centre = [base + (rim - base) * level + reach * np.sin(angle), level * height, 0]
        outward = np.array([np.sin(angle), -np.cos(angle), 0])
        rings.append(centre + grip * (_CIRCLE[:, :1] * outward + _CIRCLE * [0, 0, 1]))
    return [_lathe((0, 0), (base, 0), (rim, height)), _loft(rings)]


def _cloud(parts: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Points uniform on the parts, with the bounding box centred and its diagonal 1."""
    triangles = np.concatenate(parts)
    a, b, c = triangles.swapaxes(0, 1)
    areas = np.linalg.norm(np.cross(b - a, c - a), axis=-1)
    chosen = triangles[rng.choice(len(triangles), POINTS, p=areas / areas.sum())]
    points = np.einsum("pc,pcd->pd", rng.dirichlet(np.ones(3), POINTS), chosen)
    low, high = triangles.min(axis=(0, 1)), triangles.max(axis=(0, 1))
    return (points - (low + high) / 2) / np.linalg.norm(high - low)


def synthetic_clouds(split: str) -> np.ndarray:
    """The synthetic shapes of "train", "val" or "test": (shapes, points, 3), always the same."""
    rng = np.random.default_rng(list(SPLIT_SIZES).index(split))
    kinds = (_chair, _airplane, _table, _mug)
    clouds = [_cloud(kinds[i % len(kinds)](rng), rng) for i in range(SPLIT_SIZES[split])]
    return np.stack(clouds, dtype=np.float32)
