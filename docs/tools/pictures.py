"""Runs the tutorials and saves their pictures and results in docs/pictures/, in 15 minutes."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
PICTURES = ROOT / "docs/pictures"
TUTORIALS: tuple[str, ...] = (
    "pendulum",
    "density",
    "posterior",
    "bouncing_ball",
    "dosing",
    "scans",
)
TUTORIALS += ("pointflow/minimal",)


def run_example(name: str) -> None:
    command = [sys.executable, str(ROOT / "examples" / f"{name}.py")]
    folder = (PICTURES / name).parent
    lines = subprocess.check_output(command, cwd=folder, text=True).splitlines(keepends=True)
    results = (line for line in lines if not line.startswith(("step ", "wrote ")))
    (PICTURES / f"{name}.txt").write_text("".join(results), encoding="utf-8")


def run_scans() -> None:
    """Runs the page's own commands, and saves the pictures that it shows."""
    page = (ROOT / "docs/tutorials/scans.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with TemporaryDirectory() as folder:
        Path(folder, "docs").symlink_to(ROOT / "docs")
        subprocess.run(
            ["bash", "-exc", script], cwd=folder, env=os.environ | {"PATH": path}, check=True
        )
        for name in re.findall(r"\(\.\./pictures/scans-(\w+\.png)\)", page):
            picture = Image.open(next(Path(folder).rglob(name))).convert("RGB")
            picture.quantize().save(PICTURES / f"scans-{name}")  # This cuts the size to a third.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TUTORIALS, default=TUTORIALS)
    for name in parser.parse_args().only:
        if name == "scans":
            run_scans()
        else:
            run_example(name)


if __name__ == "__main__":
    main()
