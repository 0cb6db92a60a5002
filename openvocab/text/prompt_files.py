"""Prompt lists as users keep them."""

from pathlib import Path

from openvocab.errors import UserError
from openvocab.files import read_json, read_lines, read_rows
from openvocab.text.vocabulary import Vocabulary


def read_prompts(path: Path) -> Vocabulary:
    """Read a vocabulary from a file.

    JSON is a list of prompts or of synonym lists, or a mapping from class names to either.
    Any other file has a class on each line, with `|` between synonyms; in CSV they are a row's cells.
    """
    names = None
    if path.suffix.lower() == ".json":
        groups = read_json(path, list[str | list[str]] | dict[str, str | list[str]])
        if isinstance(groups, dict):
            names, groups = list(groups), list(groups.values())
    else:
        rows = (line.split("|") for _, line in read_lines(path))
        if path.suffix.lower() in (".csv", ".tsv"):
            rows = (cells for _, cells in read_rows(path))
        groups = list(filter(None, ([cell for cell in row if cell.strip()] for row in rows)))
    try:
        return Vocabulary.of(groups, names)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
