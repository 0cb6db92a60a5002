"""A page for trying a model, served on loopback."""

import functools
import html
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from openvocab.apis.detector import Detector
from openvocab.apis.opening import export_file, open_torch_backend
from openvocab.errors import UserError
from openvocab.extras import import_quietly
from openvocab.inference.predictor import ImageFeatures
from openvocab.media.drawing import draw
from openvocab.media.images import as_bgr, register_heif
from openvocab.text.typed import typed_vocabulary, without_repeats
from openvocab.text.vocabulary import Vocabulary

_PROMPTS_SHOWN = 30


class Demo:
    """What the page's controls do.

    model: any MODEL.
    folder: where exports are kept for download.
    """

    def __init__(self, model: str, folder: Path) -> None:
        self.model, self.folder, self.predictor = model, folder, Detector(model).predictor
        self.default = self.predictor.vocabulary
        self._last: ImageFeatures | None = None

    def _features(self, image: np.ndarray) -> ImageFeatures:
        """Give an image's features, which are kept while only the prompts or the threshold change."""
        prepared, last = self.predictor.prepare(image), self._last
        if last is None or not np.array_equal(last.image.pixels, prepared.pixels):
            last = self._last = next(self.predictor.extract_features([prepared]))
        return last._replace(image=prepared)

    def _vocabulary(self, text: str) -> Vocabulary:
        return typed_vocabulary(text) if text.replace(",", "").strip() else self.default

    def detect(
        self, photo: Image.Image | None, prompts: str, score_thr: float
    ) -> tuple[np.ndarray | None, list[list[str | float]]]:
        """Give the annotated RGB image, and a table's row for each detection.

        prompts: with commas or line breaks between them. Without any, the model's own are used.
        """
        if photo is None:
            return None, []
        image, predictor = as_bgr(photo), self.predictor
        predictor.score_thr = score_thr
        predictor.set_vocabulary(self._vocabulary(prompts))
        found, names = predictor.detect_in_features(self._features(image)), predictor.vocabulary.names
        columns = zip(found.labels, found.scores.tolist(), found.boxes.round().tolist(), strict=True)
        return draw(image, found, names)[..., ::-1], [[names[at], round(score, 3), *box] for at, score, box in columns]

    def export(self, prompts: str) -> str:
        """Export the model to ONNX with these prompts baked in, and give the file's path."""
        from openvocab.export.writing import export

        path = Path(tempfile.mkdtemp(dir=self.folder), "model.onnx")
        backend = open_torch_backend(self.model, "cpu")
        return str(export(backend, path, without_repeats(self._vocabulary(prompts), backend.encode))[-1])


def serve(model: str, port: int | None) -> None:
    """Serve the page until the process is interrupted.

    model: any MODEL.
    port: on the loopback address; by default the first free one from 7860.
    """
    gradio = import_quietly("gradio")
    register_heif()  # Gradio opens uploads with Pillow

    def explaining(action: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(action)
        def run(*inputs: object) -> object:
            try:
                return action(*inputs)
            except UserError as error:
                raise gradio.Error(html.escape(str(error)), print_exception=False) from error

        return run

    with tempfile.TemporaryDirectory() as folder, gradio.Blocks(title="openvocab", delete_cache=(3600, 3600)) as page:
        demo = Demo(model, Path(folder))
        with gradio.Row():
            photo = gradio.Image(label="Photo", type="pil", image_mode=None, sources=["upload", "clipboard"])
            result = gradio.Image(label="Detections", interactive=False, format="jpeg", elem_id="result")
        known = ", ".join(demo.default.names[:_PROMPTS_SHOWN])
        prompts = gradio.Textbox(label="Prompts", info="With commas between them; then press Enter.", placeholder=known)
        threshold = gradio.Slider(0.01, 1, demo.predictor.score_thr, step=0.01, label="Score threshold")
        table = gradio.Dataframe(headers=["prompt", "score", "x1", "y1", "x2", "y2"], interactive=False)
        triggers = [photo.change, prompts.submit, threshold.change]
        gradio.on(
            triggers, explaining(demo.detect), [photo, prompts, threshold], [result, table], trigger_mode="always_last"
        )
        if not export_file(model):
            button, file = gradio.Button("Export to ONNX with these prompts"), gradio.File(label="Export")
            button.click(explaining(demo.export), prompts, file)
        theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # none to download
        page.launch(server_name="127.0.0.1", server_port=port, share=False, theme=theme, max_file_size="100mb")
