"""The category of a shape: the folder that contains it, or a built-in shape's kind."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from .shape import Shape

SHAPENET_IDS = {"airplane": "02691156", "car": "02958343", "chair": "03001627"}
SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
SPLIT_NAMES |= {split: split for split in ("train", "val", "test")}


def names_of(shapes: Sequence[Shape], data: str | None) -> tuple[str, ...]:
    """The names at the outermost folder level where the shapes differ, ignoring split folders."""
    folders = [_folders(shape) for shape in shapes]
    for depth in range(max(map(len, folders))):
        names = [own[depth] if depth < len(own) else None for own in folders]
        if len(set(names)) > 1:
            return _checked(shapes, names)
    raise UserError(
        "a conditional model needs a folder for each of several categories, as in DATA/chair and "
        f"DATA/table, but {data} has no such folders. Give a folder with that layout as `data=`, "
        "or leave out `model.conditional=`."
    )


def _checked(shapes: Sequence[Shape], names: Sequence[str | None]) -> tuple[str, ...]:
    """Returns the distinct `names`, after checking that `category_of` agrees for each shape."""
    if None in names:
        loose = shapes[names.index(None)]
        raise UserError(f"{loose.name}: is in no category's folder. Move it into one.")
    known = tuple(sorted(map(str, set(names))))
    for shape, name in zip(shapes, names, strict=True):
        if (inner := category_of(shape, known)) != name:
            raise UserError(
                f"{shape.name}: is in the folders of both {name} and {inner}. Rename the inner one."
            )
    return known


def category_of(shape: Shape, known: Sequence[str]) -> str | None:
    """Returns the shape's innermost folder that is a known category."""
    return next((name for name in reversed(_folders(shape)) if name in known), None)


def find_category(name: str, known: Sequence[str]) -> int:
    """Returns the index of `name` among a model's categories."""
    if not known:
        raise UserError(
            "this model has no categories. Leave out `category=`, or train a model with "
            "`model.conditional=`."
        )
    for own in (name, SHAPENET_IDS.get(name)):
        if own in known:
            return known.index(own)
    raise UserError(f"this model has no category {name!r}. Choose from {', '.join(known)}.")


def _folders(shape: Shape) -> list[str]:
    return [name for name in Path(shape.name).parent.parts if name.lower() not in SPLIT_NAMES]
