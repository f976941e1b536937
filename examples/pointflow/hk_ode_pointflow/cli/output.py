"""A command's --out, which is checked before the computation and written after it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .. import plots
from ..atomic import check_writable
from ..data import Shape, writing
from ..data.inspection import file_of
from ..data.paths import covers
from ..data.writing import NAME
from ..errors import UserError
from . import naming
from .console import wrote

CLOUD_FILES = (".npy", ".ply", ".png")
MESH_FILES = (*writing.MESH_ENDINGS, ".png")
ARRAY_FILES = (".npy", ".npz")

_PICTURED_SHAPES = 64


@dataclass(frozen=True)
class Output:
    """An output file. Create it with `checked`; declare its contents with `of` or `of_inputs`."""

    path: Path
    up: plots.Up = "y"
    names: Sequence[str] = ()
    listed: bool = False  # whether to write a list of names beside a file that cannot hold them

    @classmethod
    def checked(
        cls, path: Path, endings: tuple[str, ...], *inputs: Path, up: plots.Up = "y"
    ) -> Self:
        """Checks that `path` is a valid, writable output, and creates its folder."""
        output = cls(path, up)
        each = f"{path / NAME}{'.ply' if '.ply' in endings else endings[0]}"
        if path.is_dir():
            hint = "" if endings == (".png",) else f", or '{each}' for a file of each shape"
            raise UserError(f"--out {path} is a folder. Give the name of a file{hint}.")
        if output.ending not in endings:
            raise UserError(f"--out {path} must end in {' or '.join(endings)}.")
        if NAME in str(path.parent) or (NAME in path.name and output.ending == ".png"):
            raise UserError(
                f"--out {path}: {NAME} is allowed only in a file's name, not in a folder's, and "
                f"not with .png, since one picture shows all shapes. Remove {NAME}, or use it in "
                "the name of a file that is not a .png."
            )
        if output.ending in writing.MESH_ENDINGS and path.parent.is_dir():
            output._check_no_numbered_files()
        for input in inputs:
            if path.exists() and covers(input, path):
                raise output._overwrites_input()
        check_writable(path)
        return output

    @property
    def ending(self) -> str:
        return self.path.suffix.lower()

    @property
    def is_stack(self) -> bool:
        return self.ending == ".npy" and NAME not in self.path.name

    def of(self, count: int, names: Sequence[str] = ()) -> Self:
        """Returns the output for `count` shapes."""
        if self.ending == ".png" and count > _PICTURED_SHAPES:
            raise UserError(
                f"a picture holds up to {_PICTURED_SHAPES} shapes, not {count}. "
                "Use fewer, or write .npy or .ply."
            )
        if NAME in self.path.name:
            for file in writing.files_for(self.path, count, names):
                if file.exists():  # It could be an input.
                    raise self._is_taken(file, "named")
        return replace(self, names=names, listed=bool(names))

    def of_inputs(self, shapes: Sequence[Shape], input: Path) -> Self:
        """Returns the output for one result per shape that was read from `input`."""
        if self.path.exists() and any(map(self.path.samefile, {file_of(s) for s in shapes})):
            raise self._overwrites_input()  # through a link
        names = naming.names_of(shapes, input)
        return replace(self.of(len(shapes), names), listed=not input.is_file())

    def save_shapes(self, rows: Mapping[str, plots.Shapes], shared_frame: bool = False) -> None:
        """Saves clouds or meshes. A picture shows all rows; other files get the last."""
        if self.ending == ".png":
            plots.save_clouds(
                self.path, rows, up=self.up, names=self.names, shared_frame=shared_frame
            )
            wrote(self.path)
            return
        shapes = list(list(rows.values())[-1])
        write = writing.write_clouds if isinstance(shapes[0], np.ndarray) else writing.write_meshes
        self._write(lambda: write(self.path, shapes, self.names), named=False)

    def save_arrays(self, arrays: writing.Arrays, *, by_name: bool, note: bytes = b"") -> None:
        """Saves one array per shape. With `by_name`, the names are the keys of a .npz."""
        named = NAME in self.path.name or (by_name and self.ending == ".npz")
        names = self.names if named else ()
        self._write(lambda: writing.write_arrays(self.path, arrays, names, note), named)

    def _write(self, write: Callable[[], list[Path]], named: bool) -> None:
        listed = self.listed and not named and NAME not in self.path.name
        with naming.listing(self.path, self.names if listed else ()):
            files = write()
        wrote(*files)
        if listed:
            wrote(naming.list_beside(self.path))

    def _check_no_numbered_files(self) -> None:
        numbered = re.compile(re.escape(self.path.stem) + r"_\d{3,}" + re.escape(self.path.suffix))
        for file in self.path.parent.iterdir():
            if numbered.fullmatch(file.name):  # It could be an input, or mix with the new shapes.
                raise self._is_taken(file, "numbered")

    def _is_taken(self, file: Path, kind: str) -> UserError:
        return UserError(
            f"--out {self.path} writes a {kind} file for each shape, and {file} is there "
            f"already. Choose another name, or remove the {kind} files."
        )

    def _overwrites_input(self) -> UserError:
        return UserError(
            f"--out {self.path} would overwrite part of the input. Choose another path."
        )
