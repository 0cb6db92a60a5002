import io
import time

import numpy as np

from openvocab.text import cache


def test_a_terminal_sees_progress_for_new_prompts_alone(monkeypatch):
    def encode(prompts):
        time.sleep(0.11)  # tqdm draws at most ten times a second
        return np.float32([[int(each)] for each in prompts])

    terminal, prompts = io.StringIO(), [str(number) for number in range(300, 0, -1)]
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(cache, "_SECONDS_BEFORE_PROGRESS", 0.05)
    assert cache.EmbeddingCache("progress").embed(prompts, encode)[:, 0].tolist() == list(range(300, 0, -1))
    shown = terminal.getvalue()
    assert "Embedding new prompts" in shown
    assert "128/300" in shown
    cache.EmbeddingCache("progress").embed(prompts, encode)
    assert terminal.getvalue() == shown
