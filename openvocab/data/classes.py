"""Which of a table's classes are base, and which are novel."""

import numpy as np

from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.files import class_list


def base_and_novel(table: AnnotationTable) -> tuple[np.ndarray, np.ndarray]:
    """Give the labels of the base classes, and those of the novel ones.

    They are as the file marks them. Otherwise LVIS's rare classes are novel, or OV-COCO's 48 and 17 apply.
    """
    marks = table.classes["novel"].to_pylist()
    if all(mark is None for mark in marks):
        marks = [frequency and frequency == "r" for frequency in table.classes["frequency"].to_pylist()]
    if all(mark is None for mark in marks):
        known = dict.fromkeys(class_list("ov_coco_base"), False) | dict.fromkeys(class_list("ov_coco_novel"), True)
        marks = [known.get(name) for name in table.names]
    if all(mark is None for mark in marks):
        raise UserError(
            f"{table.source} has no base and novel classes. "
            'It must be COCO or LVIS, or give each category a "split" of "base" or "novel".'
        )
    return np.flatnonzero([mark is False for mark in marks]), np.flatnonzero([mark is True for mark in marks])


def select_classes(table: AnnotationTable, classes: str | list[str]) -> AnnotationTable:
    """Keep only some classes, and their regions.

    classes: "base", "novel", "base+novel", or a list of names.
    """
    return table.take_classes(_labels_of(table, classes, "classes"))


def rows_with_classes(table: AnnotationTable, classes: str | list[str]) -> np.ndarray:
    """Give the rows of the images that have a region of any of `classes`, be it a crowd.

    classes: as for `select_classes`.
    """
    is_wanted = np.isin(table.labels, _labels_of(table, classes, "images_with"))
    if not is_wanted.any():
        raise UserError(f"`images_with` is {classes!r}, and no image of {table.source} has such a box. Set it to None.")
    return np.unique(table.regions["image"].to_numpy()[is_wanted])


def _labels_of(table: AnnotationTable, classes: str | list[str], option: str) -> np.ndarray:
    """The labels that the value of a dataset's `option` names, in ascending order."""
    if isinstance(classes, str):
        groups = dict(zip(("base", "novel"), base_and_novel(table), strict=True))
        if not set(classes.split("+")) <= groups.keys():
            raise UserError(f'`{option}` is {classes!r}. Use "base", "novel", "base+novel" or a list of names.')
        return np.sort(np.concatenate([groups[group] for group in classes.split("+")]))
    if unknown := set(classes) - set(table.names):
        raise UserError(f"{table.source} has no class named {sorted(unknown)[0]!r}.")
    return np.flatnonzero(np.isin(table.names, classes))
