"""Telling a network which prompts belong to one class, for those in which prompts compete in a softmax.

Such a network has `SYNONYMS` in its folded vocabulary, with the value `NO_SYNONYMS`. Whoever knows the classes then
replaces it.
"""

import numpy as np

SYNONYMS = "synonyms"
NO_SYNONYMS = [[0]]  # the first prompt alone, since not every backend takes an empty tensor


def synonym_table(labels: np.ndarray) -> np.ndarray:
    """List the prompts of the G classes that have several, as (G, S) int64 indices that are padded with -1.

    labels: (P,) the class of each prompt, or -1 for none.
    """
    by_class = np.split(labels.argsort(stable=True), np.bincount(labels + 1).cumsum()[:-1])[1:]
    groups = [prompts for prompts in by_class if len(prompts) > 1]
    if not groups:
        return np.array(NO_SYNONYMS, np.int64)
    table = np.full((len(groups), max(map(len, groups))), -1, np.int64)
    for row, prompts in zip(table, groups, strict=True):
        row[: len(prompts)] = prompts
    return table
