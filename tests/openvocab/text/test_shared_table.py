"""The table of training prompts' embeddings, which a node's ranks share."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from openvocab.text.cache import EmbeddingCache
from tests.builders import HashTextEncoder

PROMPTS = [f"phrase {number}" for number in range(50)]
ENCODE = HashTextEncoder().encode


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("openvocab.text.cache._PROMPTS_IN_MEMORY", 16)


def test_ranks_that_start_together_embed_each_prompt_once_into_one_file():
    encoded = []

    def encode(prompts):
        encoded.extend(prompts)
        time.sleep(0.05)  # the others would miss the cache meanwhile
        return ENCODE(prompts)

    with ThreadPoolExecutor(4) as ranks:
        tables = list(ranks.map(lambda _: EmbeddingCache("a").table(PROMPTS, 32, encode), range(4)))
    assert encoded == PROMPTS
    assert len({table.filename for table in tables}) == 1
    np.testing.assert_array_equal(tables, [ENCODE(PROMPTS)] * 4)


def test_other_prompts_and_a_cut_file_get_a_new_table():
    cache = EmbeddingCache("a")
    cache.table(PROMPTS, 32, ENCODE).filename.write_bytes(b"cut")
    for prompts in (PROMPTS, PROMPTS[::-1]):
        np.testing.assert_array_equal(cache.table(prompts, 32, ENCODE), ENCODE(prompts))


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    np.testing.assert_array_equal(EmbeddingCache("a").table(PROMPTS, 32, ENCODE), ENCODE(PROMPTS))
