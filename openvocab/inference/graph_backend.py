"""Running an export, without torch or OpenMMLab."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from openvocab.errors import UserError, check_format_version
from openvocab.inference.backend import LARGE_VOCABULARY, Backend, Features, FoldedVocabulary
from openvocab.inference.candidates import Candidates
from openvocab.inference.info import ModelInfo
from openvocab.inference.runtimes import Graph, OnnxGraph
from openvocab.inference.static_graph import run_static
from openvocab.text.cache import EmbeddingCache, embed_unless_stored, in_batches, join_embeddings

if TYPE_CHECKING:
    from openvocab.text.tokenizer import Tokenizer

FORMAT_VERSION = 2  # version 1 lacks the tokenizer's padding and cleaning, whose defaults are what it had
MAX_EXPORT_PROMPTS = 10_000  # an export has no "large" graph, and takes about a megabyte for each
TEXT_ROLES = ("text", "text2")  # the second is there only for a model with two text encoders


def companion(path: Path, role: str) -> Path:
    """Give the file of an export's "fold", "text", "score" or "large" graph."""
    return path.with_suffix(f".{role}{path.suffix}")


class _LargeVocabulary(FoldedVocabulary):
    """A folded vocabulary, with the graph that is to run it."""

    def __init__(self, arrays: FoldedVocabulary, network: Graph) -> None:
        super().__init__(arrays)
        self.network = network


class _TextGraph(NamedTuple):
    """An exported text encoder."""

    graph: Graph
    tokenizer: "Tokenizer"
    templates: list[str]

    def encode(self, prompts: list[str]) -> np.ndarray:
        return self.graph({"tokens": self.tokenizer(prompts, self.templates)})["text"]


class GraphBackend(Backend):
    """Runs the graphs of an export.

    A large vocabulary goes to the "large" graph if there is one. Its loops bound memory, but would slow a small one.
    If there is a "score" graph, the main one gives only the images' features, and "score" or "large" does the rest.

    path: the export's main file.
    runtime: the class that loads and runs each graph.
    precision, device: for the detector's graph. The "fold" and "text" graphs run in fp32 on the CPU, and what
        scores features runs in fp32 on `device`.
    original: opens the model that was converted, whose text encoder stands in for the export's own text graph.
    write_large: writes the "large" graph, given its path and its metadata, if it is needed and is missing or damaged.
    """

    def __init__(
        self,
        path: Path,
        runtime: type[Graph],
        precision: str = "auto",
        device: str | None = None,
        original: Callable[[], Backend] | None = None,
        write_large: Callable[[Path, str], None] | None = None,
    ) -> None:
        self.path, self.runtime, self.device = path, runtime, device
        self._write_large = write_large
        self.network = runtime(path, precision, device)
        self.metadata = self._metadata(self.network, path)
        try:
            self.info = msgspec.convert(self.metadata["info"], ModelInfo)
        except (KeyError, msgspec.ValidationError) as error:
            raise UserError(f"{path} is not the main file of an export, or is damaged.") from error
        self._original = original
        if self.info.static:
            self.batch_size = self.info.static.batch
        self._fold_graph = None if self.info.fixed_vocabulary else self._companion("fold")[0]
        self.has_feature_split = self.metadata.get("has_feature_split") is True
        self._scoring_precision = "fp32" if self.has_feature_split else precision
        self._scoring = self._companion("score", "fp32", device)[0] if self.has_feature_split else self.network

    @staticmethod
    def _metadata(graph: Graph, path: Path) -> dict[str, Any]:
        try:
            metadata = msgspec.json.decode(graph.metadata, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"{path} has damaged metadata. Export it again.") from error
        check_format_version(path, metadata.get("format_version"), FORMAT_VERSION)
        return metadata

    def _companion(
        self, role: str, precision: str = "fp32", device: str | None = "cpu"
    ) -> tuple[Graph, dict[str, Any]]:
        path = companion(self.path, role)
        if not path.exists():
            raise UserError(f"{path} is missing. Keep all files of an export together, under matching names.")
        graph = self.runtime(path, precision, device)
        metadata = self._metadata(graph, path)
        if metadata.get("export") != self.metadata.get("export"):
            raise UserError(f"{path} and {self.path} come from different exports. Export again.")
        return graph, metadata

    def encode(self, prompts: Sequence[str]) -> np.ndarray:
        cached = partial(EmbeddingCache(self.info.text_identity).embed, encode=self._encode_missing)
        return embed_unless_stored(prompts, self.info.stored_embeddings, cached)

    def _encode_missing(self, prompts: list[str]) -> np.ndarray:
        return self._original().encode(prompts) if self._original else self._run_text_graph(prompts)

    def tokenizer(self) -> "Tokenizer | None":
        if self._original:
            return self._original().tokenizer()
        return self._text_graphs[0].tokenizer if companion(self.path, "text").exists() else None

    @cached_property
    def _text_graphs(self) -> list[_TextGraph]:
        from openvocab.text.tokenizer import Tokenizer

        graph, metadata = self._companion("text")
        others = map(self._companion, TEXT_ROLES[1 : metadata.get("text_graphs", 1)])
        return [
            _TextGraph(each, msgspec.convert(own["tokenizer"], Tokenizer), own["templates"])
            for each, own in [(graph, metadata), *others]
        ]

    def _run_text_graph(self, prompts: list[str]) -> np.ndarray:
        return join_embeddings([in_batches(each.encode, prompts, len(each.templates)) for each in self._text_graphs])

    @cached_property
    def _large_network(self) -> Graph:
        path = companion(self.path, "large")
        if self._write_large:
            with suppress(UserError):
                return self._companion("large", self._scoring_precision, self.device)[0]
            self._write_large(path, self.network.metadata)
        return self._companion("large", self._scoring_precision, self.device)[0] if path.exists() else self._scoring

    def includes_nms(self) -> bool:
        # Both formats store the operator's name as text.
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"NonMaxSuppression") >= 0

    def check_prompt_count(self, count: int) -> None:
        if self._original is None and count > MAX_EXPORT_PROMPTS:
            raise UserError(
                f"There are {count:,} prompts, and an export takes at most {MAX_EXPORT_PROMPTS:,}, since its memory "
                "grows with each. Bake them in with `openvocab export --prompts-file`, or use the model file."
            )

    def fold(self, embeddings: np.ndarray) -> FoldedVocabulary:
        assert self._fold_graph is not None
        if len(embeddings) <= LARGE_VOCABULARY:
            return self._fold_graph({"embeddings": embeddings})
        network = self._large_network
        # A graph keeps its buffers for as long as it lives, and ONNX Runtime's are the smaller.
        runtime = OnnxGraph if self.path.suffix == ".onnx" else self.runtime
        fold_once = runtime(companion(self.path, "fold"), "fp32", "cpu")
        return _LargeVocabulary(fold_once({"embeddings": embeddings}), network)

    def run(self, pixels: np.ndarray, vocabulary: FoldedVocabulary, score_thr: float) -> Candidates:
        if self.info.static:
            return run_static(self.network, self.info.static, pixels, score_thr)
        inputs = self.extract_features(pixels) if self.has_feature_split else {"pixels": pixels}
        return self.score_features(inputs, vocabulary, score_thr)

    def extract_features(self, pixels: np.ndarray) -> Features:
        return self.network({"pixels": pixels})

    def score_features(self, features: Features, vocabulary: FoldedVocabulary, score_thr: float) -> Candidates:
        network = vocabulary.network if isinstance(vocabulary, _LargeVocabulary) else self._scoring
        outputs = network({**features, "score_thr": np.array(score_thr, np.float32), **vocabulary})
        return Candidates(*map(outputs.get, Candidates._fields))
