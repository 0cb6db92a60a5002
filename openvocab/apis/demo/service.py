"""What the page's controls do."""

import logging
import logging.handlers
import math
import os
import tempfile
from pathlib import Path
from typing import Self

import numpy as np

from openvocab.apis.demo.expiring import Expired, Expiring
from openvocab.apis.demo.jobs import Job
from openvocab.apis.demo.messages import (
    Embedding,
    Example,
    ExportedFile,
    LearnedExample,
    ModelSummary,
    OpenedPhoto,
    Query,
    Result,
    Search,
)
from openvocab.apis.demo.photo import Photo
from openvocab.apis.demo.search import Searcher
from openvocab.apis.opening import absolute_model, export_file, open_backend
from openvocab.errors import UserError
from openvocab.files import cache_path
from openvocab.inference.predictor import Predictor, learned_parts
from openvocab.inference.saved_prompts import write_saved_prompts
from openvocab.media.images import decode_image
from openvocab.plugins import named_model
from openvocab.text.typed import typed_vocabulary

logger = logging.getLogger(__name__)

EXPORT_NAME = "model.onnx"
_SECONDS_KEPT = 3600
_PHOTOS_KEPT, _JOBS_KEPT = 8, 4
_LARGE_MODEL_MEGABYTES = 1000
_EXPORT_MEMORY_PER_WEIGHT = 3.5


class Demo:
    """Serves any number of tabs, from any threads. As a context manager, it removes its files at the end.

    model: any MODEL.
    """

    def __init__(self, model: str) -> None:
        self.model = absolute_model(model)
        self.searcher = Searcher(open_backend(self.model))
        self.photos: Expiring[Photo] = Expiring(_SECONDS_KEPT, _PHOTOS_KEPT)
        self.jobs: Expiring[Job] = Expiring(_SECONDS_KEPT, _JOBS_KEPT, Job.discard)
        self._folder = tempfile.TemporaryDirectory(prefix="openvocab-demo-", ignore_cleanup_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def summary(self) -> ModelSummary:
        """Describe the model."""
        info, is_export = self.searcher.backend.info, export_file(self.model) is not None
        named, cost = None if is_export else named_model(self.model), ""
        if named and named.megabytes and named.megabytes > _LARGE_MODEL_MEGABYTES:
            gigabytes = math.ceil(named.megabytes * _EXPORT_MEMORY_PER_WEIGHT / 1000)
            cost = f"For this model it can take minutes, and about {gigabytes} GB of memory."
        name = self.model.name if isinstance(self.model, Path) else str(self.model)
        count = len(self.searcher.default.names)
        return ModelSummary(name, info.identity, info.classes, count, info.settings.score_thr, is_export, cost)

    def open_photo(self, content: bytes, name: str) -> OpenedPhoto:
        """Decode and keep the content of a file. `name` is for messages."""
        photo = Photo(decode_image(content, name))
        height, width = photo.image.shape[:2]
        return OpenedPhoto(self.photos.add(photo), width, height, photo.preview())

    def search(self, photo_key: str, search: Search) -> Result | Embedding:
        """Detect in a photo, or tell how far the embedding of the prompts has come."""
        photo = self.photos.get(photo_key)
        return self.searcher.embed_some(search.query) or self.searcher.search(photo, search.query, search.view)

    def start_learning(self, photo_key: str, example: Example) -> str:
        """Start to learn a prompt from some of the things in a photo. Gives the job's key."""
        if not example.boxes:
            raise UserError("Drag a box around the thing on the photo first.")
        if not example.name.strip() or len(names := typed_vocabulary(example.name).prompts) > 1:
            raise UserError("Give the example one name, without commas, such as: blue mug")
        examples = [(self.photos.get(photo_key).image, np.array(example.boxes))]
        size = self.searcher.backend.info.settings.input_size

        def learn(job: Job) -> LearnedExample:
            from openvocab.apis.finetuning.examples import learn_from_examples

            part = learn_from_examples(
                self.model, names[0], examples, size, None, exhaustive=False, on_progress=job.report
            )
            return LearnedExample(names[0], part)

        return self.jobs.add(Job(learn, Path(self._folder.name), self.explain))

    def start_export(self, query: Query) -> str:
        """Start to export the model with a query's prompts, examples and threshold. Gives the job's key."""

        def export(job: Job) -> ExportedFile:
            return self._export(self.searcher.predictor(query), query.threshold, job.folder)

        return self.jobs.add(Job(export, Path(self._folder.name), self.explain))

    def _export(self, predictor: Predictor, score_thr: float | None, folder: Path) -> ExportedFile:
        from openvocab.apis import exporting

        prompts_file, path = folder / "prompts.safetensors", folder / EXPORT_NAME
        learned = learned_parts(predictor.backend, predictor.vocabulary.prompts, predictor.learned)
        write_saved_prompts(prompts_file, predictor.vocabulary, learned, predictor.backend.info)
        warnings = logging.handlers.BufferingHandler(capacity=100)
        exporting.logger.addHandler(warnings)
        try:
            exporting.export_model(str(self.model), path, prompts_file=prompts_file, score_thr=score_thr)
        finally:
            exporting.logger.removeHandler(warnings)
        return ExportedFile(math.ceil(path.stat().st_size / 1e6), [each.getMessage() for each in warnings.buffer])

    def exported_file(self, job_key: str) -> Path:
        """Give the file of an export that has ended."""
        path = self.jobs.get(job_key).folder / EXPORT_NAME
        if not path.exists():
            raise Expired("There is no such file. Export again.")
        return path

    def explain(self, error: Exception) -> str:
        """Give the page's sentence for a failure. The server's paths and tracebacks go only to its terminal."""
        if not isinstance(error, UserError):
            logger.error("The demo could not answer.", exc_info=error)
            return "Something went wrong. The terminal that runs the demo has the details."
        message = str(error)
        folders = [self._folder.name, cache_path(), *([self.model.parent] if isinstance(self.model, Path) else [])]
        for folder in folders:
            message = message.replace(f"{folder}{os.sep}", "")
        return message
