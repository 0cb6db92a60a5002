"""The ways in which detections are limited and scored."""

from dataclasses import dataclass

import numpy as np

from openvocab.data.classes import base_and_novel
from openvocab.data.results import Results
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Protocol:
    """A benchmark's rules for prompting a model, and for limiting and scoring its detections.

    kept: the detections that a model keeps for an image.
    scored: the most that count for one class in one image.
    per_image, per_class: limits on an image's detections, and on a class's over the whole dataset.
    federated: a class is scored only on the images where it is known to be present or absent.
    open_classes: only base and novel classes are prompted and scored.
    agnostic: classes are ignored, and recall is reported. A model that makes proposals is asked for those.
    score_thr: detections score above it.
    """

    name: str
    kept: int = 300
    scored: int = 100
    per_image: int | None = None
    per_class: int | None = None
    federated: bool = False
    open_classes: bool = False
    agnostic: bool = False
    score_thr: float = 0.001

    def labels(self, table: AnnotationTable) -> np.ndarray:
        """Give the classes that are scored, in ascending order."""
        return np.sort(np.concatenate(base_and_novel(table))) if self.open_classes else np.arange(len(table.names))

    def vocabulary(self, table: AnnotationTable) -> Vocabulary:
        """Make what a model is prompted with: the first prompt of each of `labels`."""
        if self.agnostic:
            return Vocabulary.of("object")
        classes = table.classes.take(self.labels(table))
        return Vocabulary.of([each[0] for each in classes["prompts"].to_pylist()], classes["name"].to_pylist())

    def limit(self, results: Results) -> Results:
        """Keep the best detections within `per_image` and `per_class`."""
        if self.per_image:
            results = results.best_of_each(results.rows, self.per_image)
        return results.best_of_each(results.labels, self.per_class) if self.per_class else results


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("coco"),
        Protocol("ov-coco", open_classes=True),
        Protocol("lvis", scored=300, per_image=300, federated=True),
        Protocol("lvis-fixed", kept=1000, scored=10_000, per_class=10_000, federated=True),
        Protocol("proposals", scored=300, agnostic=True, score_thr=0.0),
    )
}


def choose_protocol(name: str | None, table: AnnotationTable) -> Protocol:
    """Look a protocol up, and check that it fits the table. The default is `lvis` if that fits, and else `coco`."""
    name = name or ("lvis" if table.kind == "federated" else "coco")
    if name not in PROTOCOLS:
        raise UserError(f"{name!r} is not a protocol. Use one of {', '.join(PROTOCOLS)}.")
    if PROTOCOLS[name].federated and table.kind != "federated":
        raise UserError(f"The protocol {name} needs LVIS's lists of absent classes, and {table.source} has none.")
    if not len(table):
        raise UserError(f"{table.source} has no image to evaluate on.")
    return PROTOCOLS[name]
