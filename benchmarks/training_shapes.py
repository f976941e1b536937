"""Scores training shapes as if they were new samples: the best that a model could hope to do."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from hk_ode_pointflow import cli
from hk_ode_pointflow.data import load_split


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `compare`.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    args, flags = parser.parse_known_args()
    rng = np.random.default_rng(0)
    references, train = load_split(args.data, args.split), load_split(args.data, "train")
    samples = [train[i] for i in rng.permutation(len(train))[: len(references)]]
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/samples.npy", f"{folder}/references.npy"]
        for file, shapes in zip(files, (samples, references), strict=True):
            np.save(file, [shape.sample(2048, rng) for shape in shapes])
        return cli.main(["compare", *files, *flags])


if __name__ == "__main__":
    raise SystemExit(main())
