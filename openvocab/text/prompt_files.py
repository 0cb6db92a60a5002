"""Prompt lists as users keep them."""

import logging
import re
from pathlib import Path

from openvocab.errors import UserError
from openvocab.files import read_json, read_lines, read_rows
from openvocab.text.typed import THOUSANDS_COMMA, split_classes, split_synonyms, typed_vocabulary
from openvocab.text.vocabulary import Vocabulary, clean

logger = logging.getLogger(__name__)

_COMMENT = re.compile(r'\s*("?#(?!\d)|```)')  # and Markdown's fences; "#2 pencil" is a prompt
_CODE = r"/[mg]/[0-9a-z_]+|n\d{8}"  # the ids of Open Images and WordNet
_ID = re.compile(rf"\d+([.,]\d+)?|{_CODE}")  # or a count
_LEADING_CODE = re.compile(rf"^({_CODE})[\s:,;]+")
_NUMBERED_LINE = re.compile(  # but not "1,000 yen note" or "1:24 model car"
    rf"\s*(?P<number>\d+)(?!{THOUSANDS_COMMA}|:\d+\b)(?P<mark>\s*[:,;\t]|[.)]\s|\s)\s*(?P<text>\S.*)"
)
_BULLET = re.compile(r"^\s*[-*•]\s+")
# Titles of columns, in lower case and without spaces or underscores.
_NAME_TITLE = re.compile("(class|classes|category|categories|labels?|objects?|display)(names?)?|names?")
_PROMPT_TITLE = re.compile(r"(textprompt|prompt|text|english)s?\d*")
_SYNONYM_TITLE = re.compile(r"(synonyms?|alias|aliases)\d*")
_ID_TITLE = re.compile("(class|category|label)?(id|index|idx)|no|nr|number")
_ALSO_OBJECTS = ("label", "labels", "object", "objects", "display", "text")  # prompts, on a text file's first line

Rows = list[tuple[int, list[str]]]  # with their line numbers
Classes = tuple[list[list[str]], list[str] | None]  # each class's prompts, and the names if the file has its own


def read_prompts(path: Path) -> Vocabulary:
    """Read a vocabulary from a text file, a table or JSON. docs/prediction.md describes the forms."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml", ".xlsx", ".xls", ".ods"):
        raise UserError(f"{path}: prompts are not read from {suffix} files. Save the list as text, CSV or JSON.")
    if suffix == ".json":
        groups, names = _read_json(path)
    elif suffix in (".csv", ".tsv"):
        groups, names = _read_table(path)
    else:
        groups, names = _read_text(path)
    try:
        return Vocabulary.of(groups, names) if names else typed_vocabulary(groups)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _read_json(path: Path) -> Classes:
    content = read_json(path, list[str | list[str]] | dict[str, str | list[str]])
    entries = content.values() if isinstance(content, dict) else content
    groups = [[entry] if isinstance(entry, str) else entry for entry in entries]
    if isinstance(content, list) or all(
        key.isdecimal() or re.fullmatch(_CODE, key) for key in content
    ):  # ids are not names
        return groups, None
    if len(content) == 1 and len(groups[0]) > 1 and _is_title(next(iter(content))):  # {"classes": [...]}
        return [[prompt] for prompt in groups[0]], None
    return groups, list(content)


def _read_text(path: Path) -> Classes:
    lines = [_LEADING_CODE.sub("", line.strip()) for _, line in read_lines(path) if not _COMMENT.match(line)]
    if len(lines) == 1:
        return split_classes(lines), None
    first_cells = re.split("[,;\t]", lines[0]) if lines else []
    if len(first_cells) > 1 and all(map(_is_title, first_cells)):
        return _read_table(path)
    if lines and _is_title(lines[0]) and lines[0].lower() not in _ALSO_OBJECTS:
        logger.warning("%s: %r is taken for a header.", path, lines.pop(0))
    lines = [_BULLET.sub("", line).rstrip(",;") for line in _without_numbers(lines)]
    return list(filter(None, map(split_synonyms, lines))), None


def _without_numbers(lines: list[str]) -> list[str]:
    """Drop the ids of "0: dog", "1. dog" or "0 dog", if every line has one. "1 euro coin" keeps its number."""
    matches = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if not matches or len(matches) < len(lines):
        return lines
    numbers, texts = [int(each["number"]) for each in matches], [each["text"] for each in matches]
    have_marks = all(each["mark"] != " " for each in matches)
    count_up = numbers[:2] in ([0, 1], [1, 2]) and numbers == sorted(set(numbers))
    are_distinct = numbers[0] == 0 or len(set(texts)) == len(texts)
    return texts if have_marks or (count_up and are_distinct) else lines


def _title(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _is_title(cell: str) -> bool:
    return any(kind.fullmatch(_title(cell)) for kind in (_NAME_TITLE, _PROMPT_TITLE, _SYNONYM_TITLE, _ID_TITLE))


def _read_table(path: Path) -> Classes:
    rows = [(number, _with_thousands([clean(cell) for cell in cells])) for number, cells in read_rows(path, _COMMENT)]
    header = _header_position(rows)
    titles: list[str] = []
    if header is not None:
        number, cells = rows[header]
        if sum(map(bool, cells)) == 1:  # it could be a prompt
            logger.warning("%s: %r on line %d is taken for a header.", path, "".join(cells), number)
        titles, rows = [_title(cell) for cell in cells], rows[header + 1 :]
    columns = _text_columns(rows)

    def titled(kind: re.Pattern[str]) -> list[int]:
        return [at for at in columns if at < len(titles) and kind.fullmatch(titles[at])]

    names, prompts = titled(_NAME_TITLE), titled(_PROMPT_TITLE)
    if names or prompts:
        if len(names) > 1:
            raise UserError(f"{path} has several columns of class names. Keep one, or title one `prompt`.")
        beyond_header = [at for at in columns if at >= len(titles)]
        columns = (prompts or names) + titled(_SYNONYM_TITLE) + beyond_header
    else:
        columns = [at for at in columns if at not in titled(_ID_TITLE)] or columns
    if header is None and len(rows) == 1 and not _ID.fullmatch(rows[0][1][0]):
        return list(filter(None, map(split_synonyms, rows[0][1]))), None
    own_names = names if prompts else []
    groups = [_prompts_in(cells, columns) or _prompts_in(cells, own_names) for _, cells in rows]
    for (number, _), group in zip(rows, groups, strict=True):
        if not group:
            raise UserError(f"{path}, line {number}: there is no prompt. Fill it in, or delete the row.")
    if not own_names:
        return groups, None
    return groups, [(_prompts_in(cells, own_names) or group)[0] for (_, cells), group in zip(rows, groups, strict=True)]


def _with_thousands(cells: list[str]) -> list[str]:
    """Rejoin an unquoted "1,000 yen note". No prompt starts with 000, while "1,747 jet" may be an id and a prompt."""
    joined: list[str] = []
    for cell in cells:
        if joined and joined[-1][-1:].isdecimal() and re.match(r"000\b", cell):
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def _prompts_in(cells: list[str], columns: list[int]) -> list[str]:
    return [prompt for at in columns if at < len(cells) for prompt in split_synonyms(cells[at])]


def _text_columns(rows: Rows) -> list[int]:
    """List the columns that hold more than ids or counts, or all of them if none does."""
    text = {at for _, cells in rows for at, cell in enumerate(cells) if cell and not _ID.fullmatch(cell)}
    return sorted(text or {at for _, cells in rows for at in range(len(cells))})


def _header_position(rows: Rows) -> int | None:
    """Find the header among the first rows, by its words or by the ids or counts below it.

    Only titles, which have one cell, may be above it. Without a header, the last title counts as one.
    """
    if len(rows) == 1:  # "label,bottle" is two prompts
        return 0 if len(rows[0][1]) > 1 and all(map(_is_title, rows[0][1])) else None
    for at, (_, cells) in enumerate(rows[:-1][:4]):
        filled = list(filter(None, cells))
        has_title = any(map(_is_title, filled)) and not any(map(_ID.fullmatch, filled))
        if has_title and (at == 0 or len(filled) > 1):
            return at
        below = [each for _, each in rows[at + 1 :]]
        if len(filled) > 1:
            # One "plane,747" makes no column of counts, and an empty cell is a count that was left out.
            columns = [0, *(column for column, cell in enumerate(cells) if cell and len(below) > 1)]
            return at if any(_is_above_ids(cells, below, column) for column in columns) else None
        if len(below) > 1 and _is_above_ids(cells, below, 0) and all(any(each[1:]) for each in below):
            return at
    return None


def _is_above_ids(cells: list[str], below: list[list[str]], column: int) -> bool:
    """Whether every row below has an id or a count in this column, and the row itself has none."""
    return not _ID.fullmatch(cells[column]) and all(
        column < len(each) and _ID.fullmatch(each[column]) for each in below
    )
