"""Time and memory to load a data set, and ten copies of it.

    python benchmarks/data_scaling.py [DATA]

Without DATA, the built-in shapes are used. The files are read from the operating system's cache.
"""

import argparse
import shutil
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from hk_ode_pointflow.data import load_split, read_shapes, write_clouds


def measure(folder: Path) -> str:
    """One row of the table. Memory is traced apart, since tracing slows the reading."""
    tracemalloc.start()
    read_shapes(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.perf_counter()
    shapes = read_shapes(folder)
    loaded = time.perf_counter()
    rng = np.random.default_rng(0)
    for shape in shapes:
        shape.sample(2048, rng)
    draw = (time.perf_counter() - loaded) / len(shapes)
    return f"{len(shapes)} | {loaded - start:.2f} | {peak / 1e6:.1f} | {draw * 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a folder of shapes")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        copies = Path(scratch, "copies")
        if data is None:
            data = Path(scratch, "built-in")
            write_clouds(data / "train.npy", [shape.points for shape in load_split(None, "train")])
        for index in range(10):
            shutil.copytree(data, copies / str(index))
        print("| data | shapes | load (s) | peak memory (MB) | 2048 points of a shape (µs) |")
        print("|---|---|---|---|---|")
        print(f"| 1x | {measure(copies / '0')} |")
        print(f"| 10x | {measure(copies)} |")


if __name__ == "__main__":
    main()
