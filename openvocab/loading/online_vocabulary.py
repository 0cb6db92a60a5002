"""The online vocabulary (YOLO-World, section 3.2): a sample's own classes, and negatives from its datasets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openvocab.data.dataset import Tile
from openvocab.data.table import AnnotationTable

BLANK = 0  # the id of the empty prompt


class SampleVocabulary(NamedTuple):
    """The P prompts of one sample.

    prompt_ids: (P,) distinct indices of `OnlineVocabulary.prompts`.
    columns: (G,) each region's position in `prompt_ids`. -1 if it has no class, or there was no room for its class.
    ignore_mask: (tiles, P) whether a prompt may be on a tile without a box, and so is no negative there.
    """

    prompt_ids: np.ndarray
    columns: np.ndarray
    ignore_mask: np.ndarray


class OnlineVocabulary:
    """Draws each sample's prompts. Inside it, the classes of all datasets are numbered in one sequence.

    tables: the annotations of each dataset.
    size: the most prompts in a sample. None gives every sample all classes.
    synonyms: whether a class is drawn as any of its prompts, or always as the first.
    min_negative_count: a phrase is drawn as a negative only if it has this many boxes, when any phrase has.
    """

    def __init__(
        self, tables: Sequence[AnnotationTable], size: int | None, synonyms: bool, min_negative_count: int
    ) -> None:
        self.tables, self.size, self.synonyms = tables, size, synonyms
        lists = pa.concat_arrays([table.classes["prompts"].combine_chunks() for table in tables])
        encoded = pa.concat_arrays([pa.array([""]), lists.flatten()]).dictionary_encode()
        self._texts = encoded.dictionary
        # Class c has the prompts `_ids[_starts[c] : _starts[c + 1]]`.
        self._ids = encoded.indices.to_numpy()[1:].astype(np.int64)
        self._counts = pc.list_value_length(lists).to_numpy()
        self._starts = np.concatenate([[0], self._counts.cumsum()])
        self._first_class = np.cumsum([0, *(table.classes.num_rows for table in tables)])

        self._is_foreign = np.ones((len(tables), len(self._texts)), bool)
        self._negatives = []
        for dataset, table in enumerate(tables):
            first, last = self._first_class[dataset : dataset + 2]
            self._is_foreign[dataset, self._ids[self._starts[first] : self._starts[last]]] = False
            self._negatives.append(first + _negative_labels(table, min_negative_count))

    @property
    def prompts(self) -> list[str]:
        """All distinct prompts, by id. The first is the blank."""
        return self._texts.to_pylist()

    def sample(
        self, datasets: np.ndarray, labels: np.ndarray, tiles: Sequence[Tile], random: np.random.Generator
    ) -> SampleVocabulary:
        """Draw a sample's prompts.

        datasets, labels: (G,) each region's dataset, and its class there or -1.
        tiles: the images that the sample shows.
        """
        classes = np.where(labels < 0, -1, self._first_class[datasets] + labels)
        candidates = self._candidates(_distinct(classes[classes >= 0]), tiles, random)
        synonym = (random.random(len(candidates)) * self._counts[candidates]).astype(int) if self.synonyms else 0
        drawn = self._ids[self._starts[candidates] + synonym]
        prompt_ids = _distinct(drawn)[: self.size]

        column_of_prompt = dict(zip(prompt_ids.tolist(), range(len(prompt_ids)), strict=True))
        prompt_of_class = dict(zip(candidates.tolist(), drawn.tolist(), strict=True))
        columns = [column_of_prompt.get(prompt_of_class.get(each), -1) for each in classes.tolist()]
        ignore_mask = self._is_foreign[:, prompt_ids][[dataset for dataset, _ in tiles]]
        for tile, row in zip(tiles, ignore_mask, strict=True):
            if self.tables[tile[0]].kind == "federated":
                row[:] = True
            for prompt, is_known in self._knowledge(tile, prompt_of_class).items():
                if prompt in column_of_prompt:
                    row[column_of_prompt[prompt]] = not is_known
        return SampleVocabulary(prompt_ids, np.array(columns, np.int64), ignore_mask)

    def _candidates(self, positives: np.ndarray, tiles: Sequence[Tile], random: np.random.Generator) -> np.ndarray:
        """Distinct classes, in the order in which they deserve a column."""
        if self.size is None:
            return _distinct(np.concatenate([*self._negatives, positives]))
        absent = np.array([each for tile in tiles for each in self._listed(tile, "absent")], int)
        pools = [self._negatives[dataset] for dataset in sorted({dataset for dataset, _ in tiles})]
        others = [pool if len(pool) <= self.size else random.choice(pool, self.size, False) for pool in pools]
        groups = positives, absent, np.concatenate([np.empty(0, int), *others])
        return _distinct(np.concatenate([random.permutation(group) for group in groups]))

    def _knowledge(self, tile: Tile, prompt_of_class: dict[int, int]) -> dict[int, bool]:
        """For the prompts that an image's annotations speak of, whether all their objects on it have boxes."""
        dataset, row = tile
        table, first = self.tables[dataset], int(self._first_class[dataset])
        present = {first + label for label in table.labels[table.region_slice(row)].tolist() if label >= 0}
        known = {prompt: True for each in self._listed(tile, "absent") for prompt in self._prompt_ids(each)}
        # Another class may have brought in a synonym of one that is here.
        known |= {prompt: False for each in present for prompt in self._prompt_ids(each)}
        exhaustive = present.difference(self._listed(tile, "partial"))
        return known | {prompt_of_class[each]: True for each in exhaustive if each in prompt_of_class}

    def _prompt_ids(self, class_index: int) -> list[int]:
        return self._ids[self._starts[class_index] : self._starts[class_index + 1]].tolist()

    def _listed(self, tile: Tile, column: str) -> list[int]:
        """The classes that a federated dataset lists as "absent" from an image, or as "partial" on it."""
        dataset, row = tile
        if self.tables[dataset].kind != "federated":
            return []
        first = int(self._first_class[dataset])
        return [first + label for label in self.tables[dataset].images[column][row].as_py() or []]


def _negative_labels(table: AnnotationTable, min_count: int) -> np.ndarray:
    """The labels that may be drawn as negatives."""
    labels = np.arange(table.classes.num_rows)
    if table.kind != "grounding":
        return labels
    frequent = np.bincount(table.labels[table.labels >= 0], minlength=len(labels)) >= min_count
    return labels[frequent] if frequent.any() else labels


def _distinct(values: np.ndarray) -> np.ndarray:
    """In the order of their first appearance."""
    return np.fromiter(dict.fromkeys(values.tolist()), np.int64)
