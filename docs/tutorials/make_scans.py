"""Writes a folder of scans to follow the tutorial with, from the built-in shapes."""

from pathlib import Path

import numpy as np
import trimesh

from hk_ode_pointflow.data.synthetic import KINDS, synthetic_clouds  # private, and may change


def save(path: Path, cloud: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.PointCloud(cloud).export(path)


for i, cloud in enumerate(synthetic_clouds("train")):
    save(Path("scans", KINDS[i % 4], f"{i // 4:03}.ply"), cloud)
for i, cloud in enumerate(synthetic_clouds("test")[:8]):
    name = f"{KINDS[i % 4]}-{i // 4}.ply"
    save(Path("unseen", name), cloud)
    save(Path("halves", name), cloud[cloud[:, i % 3] > np.median(cloud[:, i % 3])])
