import threading
from concurrent.futures import ThreadPoolExecutor

import textblob.en

from openvocab.text.phrases import noun_phrases


def test_no_thread_reads_the_lexicon_while_another_loads_it(monkeypatch):
    """TextBlob takes a lexicon for loaded once it has an entry, and takes words that it lacks for nouns."""
    half_loaded, other_done, whole = threading.Event(), threading.Event(), textblob.en.lexicon
    assert len(whole)

    class SlowLexicon(type(whole)):
        def load(self):
            dict.__setitem__(self, "dog", "NN")
            half_loaded.set()
            other_done.wait(0.3)  # in vain, if the other thread is kept out
            dict.update(self, dict.items(whole))

    monkeypatch.setattr(textblob.en.parser, "lexicon", SlowLexicon())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(noun_phrases, "a dog near a bus")
        assert half_loaded.wait(60)
        second = noun_phrases("a dog near a bus")
        other_done.set()
    assert [phrase.text for phrase in first.result()] == [phrase.text for phrase in second] == ["dog", "bus"]
