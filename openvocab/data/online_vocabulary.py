"""The online vocabulary (YOLO-World, section 3.2): a sample's own classes, and negatives from its datasets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openvocab.data.table import AnnotationTable

BLANK = 0  # the id of the empty prompt

Class = tuple[int, int]  # a dataset's index, and a label in it
Tile = tuple[int, int]  # a dataset's index, and an image's row in it


class SampleVocabulary(NamedTuple):
    """prompt_ids: (P,) distinct.
    columns: each chosen class's position in `prompt_ids`.
    unknown: (tiles, P) whether a prompt may be on a tile without a box, and so is no negative there.
    """

    prompt_ids: np.ndarray
    columns: dict[Class, int]
    unknown: np.ndarray


class OnlineVocabulary:
    """size: the most prompts in a sample. None gives every sample all classes.
    synonyms: whether a class is drawn as any of its prompts, or always as the first.
    min_negative_count: a phrase is drawn as a negative only if it has this many boxes, when any phrase has.
    """

    def __init__(
        self, tables: Sequence[AnnotationTable], size: int | None, synonyms: bool, min_negative_count: int
    ) -> None:
        self.tables, self.size, self.synonyms = tables, size, synonyms
        lists = [table.classes["prompts"].combine_chunks() for table in tables]
        encoded = pa.concat_arrays([pa.array([""]), *(each.flatten() for each in lists)]).dictionary_encode()
        self._texts, self._ids = encoded.dictionary, encoded.indices.to_numpy()
        self._starts, self._is_own, self._pools = [], [], []
        start = 1
        for table, prompts in zip(tables, lists, strict=True):
            starts = start + np.concatenate([[0], np.cumsum(pc.list_value_length(prompts).to_numpy())])
            is_own = np.zeros(len(self._texts), bool)
            is_own[self._ids[start : starts[-1]]] = True
            pool = np.arange(len(prompts))
            if table.kind == "grounding":
                frequent = np.bincount(table.labels, minlength=len(pool)) >= min_negative_count
                pool = pool[frequent] if frequent.any() else pool
            self._starts.append(starts)
            self._is_own.append(is_own)
            self._pools.append(pool)
            start = starts[-1]

    @property
    def prompts(self) -> list[str]:
        """What prompt ids index."""
        return self._texts.to_pylist()

    def sample(
        self, positives: Sequence[Class], tiles: Sequence[Tile], random: np.random.Generator
    ) -> SampleVocabulary:
        """If the positives alone are too many, some get no column."""
        columns: dict[Class, int] = {}
        column_of_prompt: dict[int, int] = {}
        for candidate in self._candidates(positives, tiles, random):
            if len(column_of_prompt) == self.size:
                break
            if candidate not in columns:
                ids = self._prompt_ids(*candidate)
                chosen = ids[random.integers(len(ids))] if self.synonyms and len(ids) > 1 else ids[0]
                columns[candidate] = column_of_prompt.setdefault(chosen, len(column_of_prompt))
        prompt_ids = np.fromiter(column_of_prompt, np.int64)
        unknown = [self._unknown(tile, prompt_ids, column_of_prompt, columns) for tile in tiles]
        return SampleVocabulary(prompt_ids, columns, np.array(unknown, bool).reshape(len(tiles), len(prompt_ids)))

    def _prompt_ids(self, dataset: int, label: int) -> list[int]:
        starts = self._starts[dataset]
        return self._ids[starts[label] : starts[label + 1]].tolist()

    def _listed(self, tile: Tile, column: str) -> list[int]:
        return self.tables[tile[0]].images[column][tile[1]].as_py() or []

    def _candidates(
        self, positives: Sequence[Class], tiles: Sequence[Tile], random: np.random.Generator
    ) -> Iterator[Class]:
        """Classes in the order in which they deserve a column."""
        if self.size is None:
            yield from ((dataset, label) for dataset, pool in enumerate(self._pools) for label in pool.tolist())
            yield from positives
            return
        absent = [(tile[0], label) for tile in tiles for label in self._listed(tile, "absent")]
        others = []
        for dataset in sorted({dataset for dataset, _ in tiles}):
            pool = self._pools[dataset]
            others += [(dataset, label) for label in random.choice(pool, min(len(pool), self.size), False).tolist()]
        for group in (list(dict.fromkeys(positives)), absent, others):
            yield from (group[at] for at in random.permutation(len(group)).tolist())

    def _unknown(
        self, tile: Tile, prompt_ids: np.ndarray, column_of_prompt: dict[int, int], columns: dict[Class, int]
    ) -> np.ndarray:
        dataset, row = tile
        table = self.tables[dataset]
        if table.kind == "federated":
            absent = [each for label in self._listed(tile, "absent") for each in self._prompt_ids(dataset, label)]
            unknown = ~np.isin(prompt_ids, absent)
        else:
            unknown = ~self._is_own[dataset][prompt_ids]
        present = {label for label in table.labels[table.region_slice(row)].tolist() if label >= 0}
        # Another class may have brought in a synonym of one that is here.
        synonyms = (each for label in present for each in self._prompt_ids(dataset, label))
        unknown[[column_of_prompt[each] for each in synonyms if each in column_of_prompt]] = True
        exhaustive = present.difference(self._listed(tile, "partial"))
        unknown[[columns[dataset, label] for label in exhaustive if (dataset, label) in columns]] = False
        return unknown
