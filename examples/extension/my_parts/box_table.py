"""A dataset format: a CSV file with the columns file, width, height, name, x, y, w and h."""

import csv
import io
from functools import partial

from openvocab.data.split import Split
from openvocab.data.table import AnnotationTable, Faults
from openvocab.files import read_text


def find_splits(path):
    return [Split(path.stem, partial(read, path), [path], [path.parent])] if path.suffix == ".csv" else []


def read(path):
    rows = list(csv.DictReader(io.StringIO(read_text(path))))
    sizes = {row["file"]: (int(row["width"]), int(row["height"])) for row in rows}
    files = {file: at for at, file in enumerate(sizes)}
    names = {name: at for at, name in enumerate(sorted({row["name"] for row in rows}))}
    widths, heights = zip(*sizes.values(), strict=True)
    regions = {
        "image": [files[row["file"]] for row in rows],
        "label": [names[row["name"]] for row in rows],
        "box": [[float(row[key]) for key in "xywh"] for row in rows],
    }
    images = {"file": list(files), "width": widths, "height": heights}
    return AnnotationTable.build(path, "detection", {"name": list(names)}, images, regions, Faults())
