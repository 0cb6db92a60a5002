"""`openvocab export`: from a MODEL to ONNX or OpenVINO files."""

import logging
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from openvocab.apis.detector import choose_vocabulary
from openvocab.apis.opening import open_torch_backend
from openvocab.apis.quantisation import Int8Accuracy, Quantiser
from openvocab.errors import UserError
from openvocab.export.static import check_static
from openvocab.export.writing import check_export_path, export
from openvocab.extras import import_quietly
from openvocab.inference.info import MAX_STATIC_BATCH, StaticLayout
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.typed import without_repeats
from openvocab.text.vocabulary import Prompts, Vocabulary

logger = logging.getLogger(__name__)

_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}


def export_model(
    model: str,
    out: Path,
    prompts: Prompts | None = None,
    prompts_file: Path | None = None,
    format: str | None = None,
    nms: bool = False,
    int8: Path | None = None,
    images: Path | None = None,
    size: int | None = None,
    static: int | None = None,
    raw: bool = False,
    score_thr: float | None = None,
) -> tuple[list[Path], Int8Accuracy | None]:
    """Export a model. Gives the files written, and for INT8 what it costs in AP, if the dataset can tell.

    out: F.onnx, or for OpenVINO F.xml or a folder.
    prompts, prompts_file: the vocabulary to bake in. Without either, it can change at run time.
    format: "onnx" or "openvino"; by default the one that the suffix of `out` stands for.
    nms: whether the graph does the NMS.
    int8, images: a dataset to calibrate and score an INT8 export on, and the folder of its images.
    size: the input's long side; the model's own by default.
    static: the batch size of a graph whose shapes are all fixed. Without prompts, the model's classes are baked in.
    raw: whether a static graph gives every place's scores, and not the best candidates.
    score_thr: the export's default for all classes, in place of the model's thresholds.
    """
    if images and not int8:
        raise UserError("--images is the folder of the dataset of --int8. Give both, or neither.")
    layout = _static_layout(static, raw, nms)
    vocabulary, learned = choose_vocabulary(prompts, prompts_file)
    path = _main_file(out, format)
    check_export_path(path, baked=vocabulary is not None or layout is not None, inputs=[model, prompts_file, int8])
    quantiser = Quantiser(int8, images) if int8 else None
    backend = open_torch_backend(model, "cpu")
    if score_thr is not None:
        backend.info.settings, backend.info.class_thresholds = replace(backend.info.settings, score_thr=score_thr), {}
    if layout:
        check_static(backend.network, layout)
        vocabulary = vocabulary or _own_vocabulary(backend)
    if vocabulary:
        vocabulary = without_repeats(vocabulary, backend.encode)
    if learned:
        backend.info.learned |= learned.for_model(backend.info)
    _warn_of_padding(backend, is_static=layout is not None)
    write = partial(export, backend, size=size, nms=nms, static=layout)
    if quantiser is None:
        return write(path, vocabulary), None
    files = write(path, vocabulary, quantise=quantiser.calibrated(backend, vocabulary, size, layout, path))
    return files, quantiser.compare(write, path, vocabulary)


def _warn_of_padding(backend: TorchBackend, is_static: bool) -> None:
    """Say so if the export will pad to a square where `predict` does not."""
    if backend.info.settings.is_always_square or (backend.network.takes_any_shape and not is_static):
        return
    logger.warning(
        "%s takes only squares, so other images get more padding than in `predict`, and their scores differ. "
        "`predict --square` gives the export's results.",
        "A static export" if is_static else "This model's export",
    )
    if backend.network.is_misled_by_padding:
        logger.warning(
            "Padding misleads this model: on images that are not square, the export will misplace many boxes. "
            "Stretch each image to a square before the export gets it%s.",
            ", or leave out --static" if backend.network.takes_any_shape else "",
        )


def _static_layout(batch: int | None, raw: bool, nms: bool) -> StaticLayout | None:
    if batch is None:
        if raw:
            raise UserError("--raw is a kind of static export. Add --static.")
        return None
    if not 1 <= batch <= MAX_STATIC_BATCH:
        raise UserError(f"The batch of --static is {batch}. It must be from 1 to {MAX_STATIC_BATCH}.")
    if nms:
        raise UserError("The number of boxes after NMS depends on the image. Give --static or --nms, and not both.")
    return StaticLayout(batch, raw)


def _own_vocabulary(backend: TorchBackend) -> Vocabulary:
    if not backend.info.classes:
        raise UserError("A static export has its prompts baked in, and this model has no classes. Give --prompts.")
    return Vocabulary.of(backend.info.prompts, backend.info.classes)


def _main_file(out: Path, format: str | None) -> Path:
    format = format or ("openvino" if out.suffix == ".xml" else "onnx")
    if format == "openvino":
        import_quietly("openvino")  # its absence is reported before any slow work
        if out.suffix not in _SUFFIXES.values():
            return out / "model.xml"
    if out.suffix != _SUFFIXES[format]:
        raise UserError(f"--out is {out}. Give F.onnx for ONNX, and F.xml or a folder for --format openvino.")
    return out
