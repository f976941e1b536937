"""The files that a data path names: a file, a folder, a pattern, or arrays within files."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from ..errors import UserError
from . import containers
from .arrays import is_attribute
from .categories import SPLIT_NAMES
from .files import FORMATS, READERS, array_names

NOTES = (".txt", ".asc")  # extensions of point tables, but also of other text

_STRAY = re.compile(r"\.|~\$|__MACOSX$|(readme|licen[cs]es?)(\.txt)?$", re.I)
# Extensions of 3-D formats, whether or not there is a reader for them.
_THREE_D = re.compile(
    r"\.(3dm|3ds|3mf|abc|amf|bin|binvox|blend|brep|c4d|dae|drc|dwg|dxf|e57|fbx|fls|glb|gltf|ifc"
    r"|ige?s|la[sz]|lwo|m[ab]|max|mesh|msh|pcap|ptg|ptx|rc[ps]|skp|sldprt|splat|spz|ste?p|usd[acz]?"
    r"|vdb|vox|vrml|vt[kpu]|wrl|x3d|x_t|xyz\w+|zfs)$",
    re.I,
)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
# Prefixes of file names that describe the kind of content, not a particular shape.
_GENERIC = re.compile(
    "point|cloud|(pcd?|verts?)(?![a-z])|vertex|vertices|xyz|model|mesh|surface|normal|sdf", re.I
)

_log = logging.getLogger(__name__)


def root_of(path: Path) -> Path:
    """The longest prefix of a path that exists. The rest selects files or arrays within it."""
    return next((start for start in (path, *path.parents) if start.exists()), path)


def find(path: Path, formats: Container[str] = READERS) -> list[Path]:
    """The files in order, each followed by the name of an array if the path gives one."""
    try:
        root = root_of(path)
        pattern = path.relative_to(root).parts
        if root.is_dir() and (not pattern or "*" in pattern[0]):
            # What follows the name of a container is the name of an array.
            ends = (i for i, part in enumerate(pattern, 1) if _is_container(Path(part)))
            end = next(ends, len(pattern))
            near = _walk(root, pattern[:end], set())
            files = [file for file in near if _match(pattern[:end], file.relative_to(root))]
            _warn_of_unread(files)
            files, key = [f for f in files if f.suffix.lower() in formats], pattern[end:]
        elif root.exists() and not root.is_dir() and (not pattern or _is_container(root)):
            files, key = [root], pattern
        else:
            raise UserError(f"{path}: there is no such file or folder. Check the path.")
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be opened ({error.strerror}).") from error
    if pattern and not files:
        raise UserError(f"{path}: matches no file of a known format. Check the pattern.")
    return _arrays(files, key) if key else files


def covers(path: Path, file: Path) -> bool:
    """Whether a file, which need not exist yet, is the path, lies below it or fits its pattern."""
    path, file = path.resolve(), file.resolve()
    if not file.is_relative_to(root := root_of(path)):
        return False
    return bool(_match(path.relative_to(root).parts, file.relative_to(root)))


def check_one_kind(path: Path, files: Sequence[Path]) -> None:
    """Rejects folders that each hold one shape in several files, unless the path selects files."""
    if _names_files(path):
        return
    counts = Counter(file.name for file in files)
    kinds: defaultdict[Path, dict[str, str]] = defaultdict(dict)
    for file in files:
        words = {file.parent.name.lower(), *re.findall("[a-z]+", file.stem.lower())}
        may_be_notes = file.suffix.lower() in NOTES and not _GENERIC.match(file.name)
        if counts[file.name] > 1 and words.isdisjoint(SPLIT_NAMES) and not may_be_notes:
            kinds[file.parent].setdefault(re.sub(r"\d+", "0", file.name), file.name)
    for folder, by_kind in kinds.items():
        names = list(by_kind.values())
        if len(names) > 1 and (generic := next(filter(_GENERIC.match, names), None)):
            raise UserError(
                f"{path}: cannot tell which of {names[:10]}, in {folder} and other folders, holds "
                f"the shape. Name the files, as in '{path / '**' / generic}', or take every file "
                f"as a shape with '{path / '**' / '*.*'}'."
            )


def check_one_format(path: Path, files: Sequence[Path]) -> None:
    """Rejects data whose files mostly come in several formats, unless the path selects files."""
    if _names_files(path):
        return
    files = [f for f in files if f.suffix.lower() in READERS and f.suffix.lower() not in NOTES]
    counts = Counter(file.with_suffix("") for file in files)
    twins = [file for file in files if counts[file.with_suffix("")] > 1]
    if 2 * len(twins) > len(files):
        first, second, *_ = (f for f in twins if f.with_suffix("") == twins[0].with_suffix(""))
        raise UserError(
            f"{path}: cannot tell which of {first} and {second.name} holds the shape, and most "
            f"files have such a twin. Name one format, as in '{path / '**' / '*'}{first.suffix}', "
            f"or take every file as a shape with '{path / '**' / '*.*'}'."
        )


def _names_files(path: Path) -> bool:
    """Whether the path's pattern includes an extension, so that the user has selected files."""
    return any("." in part for part in path.relative_to(root_of(path)).parts)


def _is_container(path: Path) -> bool:
    return path.suffix.lower() in containers.ENDINGS


def _match(pattern: Sequence[str], path: Path) -> re.Match | None:
    """Matches the first parts of a path. * is any part of a name, and ** any number of folders."""
    names = (re.escape(part).replace(r"\*", "[^/]*") + "/" for part in pattern)
    regex = "".join("([^/]+/)*" if p == "**" else n for p, n in zip(pattern, names, strict=True))
    return re.match(regex, f"{path.as_posix()}/")


def _arrays(files: Sequence[Path], key: Sequence[str]) -> list[Path]:
    """The paths of the arrays, or groups of arrays, that a name or a pattern selects."""
    if "*" not in "".join(key):
        return [file.joinpath(*key) for file in files]
    taken, left = list[Path](), set[str]()
    for file in files:
        names = array_names(file)
        found = dict.fromkeys(m[0].rstrip("/") for name in names if (m := _match(key, Path(name))))
        if not found:
            raise UserError(f"{file}: has no array {'/'.join(key)}. Choose from {names[:10]}.")
        attributes = set(filter(is_attribute, found.keys() & names))
        if len(attributes) == len(found):  # Then the user asked for the attributes.
            attributes.clear()
        taken += [file / name for name in found if name not in attributes]
        left |= attributes
    if left:
        _log.warning(f"Left out arrays named as normals, labels or the like: {sorted(left)[:10]}")
    return taken


def _warn_of_unread(files: list[Path]) -> None:
    """Warns of 3-D files that have no reader, including compressed ones such as scan.ply.gz."""
    unread = {}
    for file in files:
        packed = file.suffix.lower() if file.suffix.lower() in _COMPRESSED else ""
        ending = (Path(file.stem) if packed else file).suffix.lower()
        if bool(packed) if ending in READERS else _THREE_D.match(ending):
            unread[file] = ending + packed
    if unread:
        kinds = ", ".join(f"{count} {end}" for end, count in Counter(unread.values()).items())
        _log.warning(
            f"Skipped {len(unread)} 3-D file{'s' * (len(unread) > 1)} that cannot be read ({kinds})"
            f", such as {next(iter(unread))}. Convert or unpack to one of: {FORMATS}"
        )


def _walk(folder: Path, pattern: Sequence[str], above: set[Path]) -> Iterator[Path]:
    """Lists files, skipping folders that the pattern excludes. Follows links, except in cycles."""
    if (real := folder.resolve()) in above:
        return
    pattern = () if "**" in pattern[:1] else pattern
    for entry in sorted(e for e in folder.iterdir() if not _STRAY.match(e.name)):
        if not entry.is_dir():
            yield entry
        elif _match(pattern[:1], Path(entry.name)):
            yield from _walk(entry, pattern[1:], above | {real})
