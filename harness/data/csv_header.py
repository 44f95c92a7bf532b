"""Finds the header of a CSV or TSV file, below any titles, and the delimiter that it is written with."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from harness.data.cursor import Cursor
from harness.data.rows import Reading
from harness.errors import InputError

HEAD_LINES = 256  # So many lines are looked at.
_TITLE_LINES = 16
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_COLUMN_NAME = re.compile(r"(?!\d)[^\s!?,;]{1,40}( [^\s!?,;]{1,20}){0,3}")


@dataclasses.dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # Whether a space follows each delimiter.

    @property
    def named(self) -> int:
        """The number of columns up to the last that has a name."""
        return max((n for n, name in enumerate(self.names, 1) if name.strip()), default=0)

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, strict=True, delimiter=self.delimiter, skipinitialspace=self.spaced)


def find(cursor: Cursor, head: Sequence[str], reading: Reading) -> Header | None:
    """Returns the header among a file's first lines, or None if they are all blank."""
    header = _first_with_a_text_column(cursor, head, reading)
    while header and reading.version > 1 and (lower := _below_title(cursor, head, header, reading)):
        header = lower
    return header


def _first_with_a_text_column(cursor: Cursor, head: Sequence[str], reading: Reading) -> Header | None:
    first: tuple[int, list[str]] | None = None
    filled_lines = ((number, line) for number, line in enumerate(head, 1) if line.strip())
    for cursor.number, line in itertools.islice(filled_lines, _TITLE_LINES):
        splits = {one: next(csv.reader([line], delimiter=one, skipinitialspace=True)) for one in _DELIMITERS}
        for delimiter, cells in splits.items():
            if reading.among(cells):
                if line.count('"') % 2:
                    raise InputError("a column's name has a line break or a lone quote in it. Remove that.")
                return _header(cursor.number, line, delimiter)
        filled = _filled(max(splits.values(), key=len))
        first = first or (cursor.number, filled)
        if len(filled) > 1:  # The table has begun, and a later row could hold a column's name as its text.
            break
    if first:
        cursor.number, names = first
        raise reading.missing(names)
    return None


def _header(number: int, line: str, delimiter: str) -> Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in next(csv.reader([line], delimiter=delimiter))[1:])
    return Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, spaced)


def _below_title(cursor: Cursor, head: Sequence[str], title: Header, reading: Reading) -> Header | None:
    """Returns the real header if `title` is only a title, such as `Content`, that reads like a column's name."""
    is_one_cell = len(_filled(title.names)) == 1
    for delimiter in _DELIMITERS:
        records = _records(head, title.line, delimiter)
        if is_one_cell and records and len(_filled(records[0][1])) == 1 and reading.among(records[0][1]):
            return _header(records[0][0], head[records[0][0] - 1], delimiter)
        # The table begins with the first record of several cells. Subtitles may come before it.
        table = list(itertools.dropwhile(lambda record: len(_filled(record[1])) < 2, records))
        if len(table) < 2 or len(records) - len(table) > _TITLE_LINES:
            continue
        number, names = table[0]
        if 2 * sum(len(cells) == len(names) for _, cells in table[1:]) <= len(table) - 1:
            continue
        outranks = len(_filled(names)) > max(len(_filled(title.names)), title.named) or not _are_names(title.names)
        if names[1].startswith(" ") and any(" " in name for name in _filled(names)) and not _has_numbers(table[1:]):
            continue  # It is prose, in a table of one column.
        if outranks and _are_names(names) and reading.among(names):
            return _header(number, head[number - 1], delimiter)
        # In prose, a space follows a comma, and the number of commas varies from line to line.
        is_regular = all(len(cells) == len(names) and not cells[1].startswith(" ") for _, cells in table)
        if is_one_cell and title.named == 1 and is_regular and (_are_names(names) or len(names) > 2):
            cursor.number = number
            raise reading.missing(names)
    return None


def _records(head: Sequence[str], after_line: int, delimiter: str) -> list[tuple[int, list[str]]]:
    """Returns the records that are not blank, each with the number of its first line."""
    reader, found, number = csv.reader(head[after_line:], delimiter=delimiter), [], after_line + 1
    for cells in reader:
        if _filled(cells):
            found.append((number, cells))
        number = after_line + reader.line_num + 1
    return found


def _has_numbers(records: Sequence[tuple[int, list[str]]]) -> bool:
    """Whether some column holds only whole numbers."""
    columns = zip(*(cells for _, cells in records), strict=False)
    return any(all(cell.strip().isdecimal() for cell in column) for column in columns)


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _are_names(cells: Sequence[str]) -> bool:
    """Whether each cell could be a column's name: a few words, and no number or sentence."""
    return all(_COLUMN_NAME.fullmatch(cell) for cell in _filled(cells))
