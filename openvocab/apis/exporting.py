"""`openvocab export`: from a MODEL to ONNX or OpenVINO files."""

from pathlib import Path

from openvocab.apis.detector import choose_vocabulary
from openvocab.apis.opening import open_torch_backend
from openvocab.apis.quantisation import Int8Accuracy, Quantiser
from openvocab.errors import UserError
from openvocab.export.writing import check_export_path, export
from openvocab.extras import import_quietly
from openvocab.text.typed import without_repeats
from openvocab.text.vocabulary import Prompts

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
) -> tuple[list[Path], Int8Accuracy | None]:
    """Export a model. Gives the files written, and for INT8 what it costs in AP, if the dataset can tell.

    out: F.onnx, or for OpenVINO F.xml or a folder.
    prompts, prompts_file: the vocabulary to bake in. Without either, it can change at run time.
    format: "onnx" or "openvino"; by default the one that the suffix of `out` stands for.
    nms: whether the graph does the NMS.
    int8, images: a dataset to calibrate and score an INT8 export on, and the folder of its images.
    size: the side of the square input; the model's own by default.
    """
    if images and not int8:
        raise UserError("--images is the folder of the dataset of --int8. Give both, or neither.")
    vocabulary, learned = choose_vocabulary(prompts, prompts_file)
    path = _main_file(out, format)
    check_export_path(path, baked=vocabulary is not None, inputs=[model, prompts_file, int8])
    quantiser = Quantiser(int8, images) if int8 else None
    backend = open_torch_backend(model, "cpu")
    if vocabulary:
        vocabulary = without_repeats(vocabulary, backend.encode)
    if learned:
        backend.info.learned |= learned.for_model(backend.info)
    if quantiser is None:
        return export(backend, path, vocabulary, size, nms), None
    files = quantiser.export(backend, path, vocabulary, size, nms)
    return files, quantiser.compare(backend, path, vocabulary, size, nms)


def _main_file(out: Path, format: str | None) -> Path:
    format = format or ("openvino" if out.suffix == ".xml" else "onnx")
    if format == "openvino":
        import_quietly("openvino")  # its absence is reported before any slow work
        if out.suffix not in _SUFFIXES.values():
            return out / "model.xml"
    if out.suffix != _SUFFIXES[format]:
        raise UserError(f"--out is {out}. Give F.onnx for ONNX, and F.xml or a folder for --format openvino.")
    return out
