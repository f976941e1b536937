"""Text tables of points: XYZ, XYZN, ASC, PTS, TXT and CSV."""

import csv
import io
import json
import math
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from ..errors import UserError
from .shape import MAY_BE_INDEX, Shape, check_count, starts_with_index

# A spreadsheet's #DIV/0!, #N/A or ##### in the first column is a damaged point, not a comment.
_COMMENT = re.compile(r'[\t"]*(//|%|#(?![A-Z/0]+[!?]|N/A|#+[,;\t]))')
_SUMMARY = re.compile(r"\b((sub)?totals?|sum|mean|average)\b", re.I)
_AXES = [
    re.compile(rf"((pos|position|point|coord|vertex)s?)?({names})(coord|coordinate|pos|[cm]?m|ft)?")
    for names in (
        "x|(?<=points)0|east(ing)?",
        "y|(?<=points)1|north(ing)?",
        "z|(?<=points)2|elev(ation)?|height|alt(itude)?",
    )
]
_NUMBER = re.compile(r"[+-]?((\d+([.,]\d+)?|\d+\.|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.I)
# A point or comma groups thousands only where the other one follows as the decimal mark. A code
# page's no-break space is decoded as U+FFFD, which likewise needs a decimal mark after it.
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<gap>[ '\u2019\xa0\u202f]|,(?=.*\.)|\.(?=.*,)|\ufffd(?=.*[.,]))"
    r"\d{3}((?P=gap)\d{3})*([.,]\d+)?"
)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MAYBE_DECIMAL_COMMAS = re.compile(r"([+-]?\d+,\d+(,|$)){3}")
_RASTER = re.compile(r"\s*[xy]ll(corner|center)\s", re.I)  # In the header of an Esri grid.
_NAME_COLUMNS = "Put a header row above the points that names every column, x, y and z among them."


class NotATable(UserError):
    """Text with no row of numbers in it, such as notes or a list of names."""


def line_error(path: Path, number: int, message: str) -> UserError:
    return UserError(f"{path}, line {number}: {message}")


def open_text(path: Path) -> TextIO:
    """Opens a text file, detecting Unicode encodings. In any other encoding, numbers are ASCII."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors="replace")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, whatever the encoding and the line ends."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            line = line.strip("\ufeff\n\x1a ")  # 0x1A is how old Windows tools end a file.
            if "\0" in line:
                raise line_error(path, number, "is not text. Save the file again as UTF-8 text.")
            if line.strip(' \t,;|"\xa0'):
                yield number, line


def read_text(path: Path) -> list[Shape]:
    table = _Table(path)
    for number, line in numbered_lines(path):
        table.add(number, line)
    return [Shape.from_scan(str(path), table.finish())]


class _Table:
    """Infers the layout from the first row of numbers, and checks every later row against it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = array("d")
        self.header = self.title = ""  # The last lines above the points with and without x, y, z.
        self.declared = self.count_line = 0
        self.first_line = self.width = 0
        self.last_row = (0, "")
        self.separator = " "
        self.columns = [0, 1, 2]
        self.marks: dict[str, int] = {}  # Each decimal mark seen, and its first line.
        self.surely_decimal = False  # Some comma cannot be a thousands separator.
        self.whole_pairs = False  # Every row would also read as 1,5,2,5,3,5 for 1.5 2.5 3.5.

    def add(self, number: int, line: str) -> None:
        if _COMMENT.match(line):
            if not self.first_line and _names_axes(line.lstrip("#/% ")):
                self.header = line.lstrip("#/% ")
            return
        line = line.partition(" # ")[0]
        if line[0] == line[-1] == '"' and line.count('"') == 2:  # A row pasted into one cell.
            line = line[1:-1]
        count = line.strip('\t ,;|"')
        if count.isdecimal() and len(count) < 20 and len(self.values) == 3 * self.declared:
            self.declared, self.count_line = self.declared + int(count), number
            check_count(f"{self.path}, line {number}", self.declared)
        elif (self.first_line or self._start(number, line)) and line != self.header:
            self._row(number, line)

    def _start(self, number: int, line: str) -> bool:
        """Whether this is the first row of points. A damaged row must not be read as a title."""
        if _RASTER.match(line):
            raise NotATable(f"{self.path}: is a raster grid. Export its cells as x y z points.")
        separator = max(";|\t ,", key=lambda s: min(3, _count_numbers(_split(line, s), s)))
        cells = _split(line, separator)
        numbers = _count_numbers(cells, separator)
        mostly = 2 * numbers > sum(map(bool, cells))
        if not (mostly or (numbers > 1 and _plain(cells[0])) or (numbers and self.header)):
            if _names_axes(line):
                self.header = line
            self.title = line
            return False
        if separator == "\t" and not self.header and not re.search("[ ,]", "".join(cells)):
            separator, cells = " ", _split(line, " ")  # Tabs that may only line the columns up.
        self.first_line, self.separator, self.width = number, separator, len(cells)
        names = _names(self.header or self.title, separator)
        if self.header and len(names) < 3:
            names = max((_names(self.header, s) for s in ";|\t, "), key=len)
        columns = _columns(names)
        if columns == [0, 1, 2] and len(cells) == 3:
            self.width = len(names) if separator != " " else 3
        elif columns:
            self.columns, self.width = columns, len(names)
        elif self.header or (len(names) == len(cells) and (len(names) > 3 or {*"xyz"} & {*names})):
            cause = f"cannot tell x, y and z from the heading {(self.header or self.title)[:80]!r}."
            raise line_error(self.path, number, f"{cause} {_NAME_COLUMNS}")
        self.whole_pairs = not self.header
        return True

    def _row(self, number: int, line: str) -> None:
        cells = _split(line, self.separator)
        # With explicit separators, a short row lacks only its last cells. With spaces, any cell
        # could be the missing one.
        may_be_short = self.header and self.separator != " " and len(cells) < self.width
        if len(cells) <= max(self.columns) or (len(cells) != self.width and not may_be_short):
            raise line_error(
                self.path,
                number,
                f"expected {max(3, self.width)} values and found {len(cells)} in {line[:80]!r}. "
                "Fix the line or the header, or put # before the line if it is not a point.",
            )
        self.whole_pairs = self.whole_pairs and bool(_MAYBE_DECIMAL_COMMAS.match(line))
        self.last_row = number, line
        x, y, z = (cells[column] for column in self.columns)
        if x == y == z and x.lower() == "nan":  # A scanner's mark for a missing point.
            self.values.extend([math.nan] * 3)
        else:
            self.values.extend([self._coordinate(number, cell) for cell in (x, y, z)])

    def _coordinate(self, number: int, cell: str) -> float:
        try:
            text, value = cell, float(cell)
        except ValueError:
            text = _plain(cell)
            value = float(text.replace(",", ".") or "nan")
        if not math.isfinite(value) or "_" in text:
            remedy = "Fix or remove the line." if self.header or self.values else _NAME_COLUMNS
            raise line_error(self.path, number, f"{cell[:40]!r} is not a finite number. {remedy}")
        if "." in text:
            self.marks.setdefault(".", number)
        elif "," in text:
            self.marks.setdefault(",", number)
            self.surely_decimal = self.surely_decimal or not _MAYBE_THOUSANDS.fullmatch(cell)
        return value

    def finish(self) -> np.ndarray:
        """Returns the points, unless the table is truncated or ambiguous."""
        points = np.frombuffer(self.values).reshape(-1, 3)
        line, unnamed = self.first_line, not self.header and len(points) > 1
        if self.count_line and self.declared != len(points):
            line = self.count_line
            cause = (
                f"announces {self.declared:,} points, but the file holds {len(points):,}. "
                "Copy it again if it was cut short, or correct the count."
            )
        elif self.title and not self.header and not self.first_line:
            raise NotATable(f"{self.path}: has no row of numbers. Write x y z, one point per line.")
        elif _SUMMARY.search(self.last_row[1]):
            line, cause = self.last_row[0], "looks like a summary row, not a point. Remove it."
        elif len(self.marks) == 2:
            line = max(self.marks.values())
            cause = (
                f"mixes decimal points (line {self.marks['.']}) and decimal commas "
                f"(line {self.marks[',']}). Use one mark, and no thousands separators."
            )
        elif "," in self.marks and not self.surely_decimal:
            line = self.marks[","]
            cause = "every comma could mark decimals or thousands, as in 1,234. Use decimal points."
        elif self.whole_pairs:
            cause = f"the commas could be decimal marks as well as separators. {_NAME_COLUMNS}"
        elif unnamed and self.width > 3 and starts_with_index(points):
            cause = f"{MAY_BE_INDEX} {_NAME_COLUMNS}"
        elif unnamed and points[0].tolist() == [0, 1, 2] and self.marks.get(".", 0) > line:
            cause = f"0, 1, 2 could be a point or the columns' numbers. {_NAME_COLUMNS}"
        else:
            return points
        raise line_error(self.path, line, cause)


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip()
    if '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells if cell or separator != " "]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _plain(cell: str) -> str:
    """Normalises a number's digit grouping, minus sign and exponent. Returns "" for other text."""
    cell = cell.replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped["gap"], "")
    cell = re.sub(r"(?<=\d)[dD](?=[+-]\d+$)", "e", cell)  # Fortran's exponent.
    return cell if cell.isascii() and _NUMBER.fullmatch(cell) else ""


def _count_numbers(cells: list[str], separator: str) -> int:
    if separator == " " and "," in cells:  # As in "1 , 2 , 3".
        return 0
    return sum(bool(_plain(cell)) for cell in cells)


def _names(line: str, separator: str) -> list[str]:
    """Column names in lower case, without a prefix like "columns: ", units or punctuation."""
    cells = _split(re.sub(r"^[\w ]+: |\([^()]*\)|\[[^][]*\]", "", line), separator)
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]


def _columns(names: list[str]) -> list[int]:
    """The columns of x, y and z, if each is named once. "z" takes priority over "height"."""
    columns = []
    for letter, axis in zip("xyz", _AXES, strict=True):
        found = [i for i, name in enumerate(names) if name == letter]
        found = found or [i for i, name in enumerate(names) if axis.fullmatch(name)]
        if len(found) != 1:
            return []
        columns += found
    return columns


def _names_axes(line: str) -> bool:
    return any(_columns(_names(line, separator)) for separator in ";|\t, ")
