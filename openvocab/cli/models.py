"""Commands that list and export models."""

from pathlib import Path
from typing import Any

from openvocab.cli.arguments import MODEL_HELP, add_prompts, add_size, command
from openvocab.errors import UserError


def add_commands(commands: Any) -> None:
    parser = command(commands, export)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP.replace(", or an export", ""))
    parser.add_argument("--out", metavar="PATH", type=Path, required=True, help="F.onnx, or F.xml or a folder")
    add_prompts(parser)
    parser.add_argument("--format", choices=["onnx", "openvino"], help="default: by the suffix of --out")
    parser.add_argument("--nms", action="store_true", help="put NMS into the graph")
    parser.add_argument("--int8", metavar="DATA", type=Path, help="quantise, calibrating on this dataset")
    parser.add_argument("--images", metavar="DIR", type=Path, help="the folder of that dataset's images")
    add_size(parser)

    command(commands, models)


def export(
    model: str,
    out: Path,
    prompts: list[str] | None,
    prompts_file: Path | None,
    format: str | None,
    int8: Path | None,
    images: Path | None,
    **options: Any,
) -> None:
    """Write a model as ONNX or OpenVINO. Prompts are baked in; without any, they can change at run time."""
    from openvocab.apis.detector import choose_vocabulary
    from openvocab.apis.opening import open_torch_backend
    from openvocab.extras import import_quietly

    vocabulary, learned = choose_vocabulary(prompts, prompts_file)
    if format == "openvino" or (format is None and out.suffix == ".xml"):
        import_quietly("openvino")
        out = out if out.suffix in (".xml", ".onnx") else out / "model.xml"
    if out.suffix != {"onnx": ".onnx", "openvino": ".xml", None: ".xml" if out.suffix == ".xml" else ".onnx"}[format]:
        raise UserError(f"--out is {out}. Give F.onnx for ONNX, and F.xml or a folder for --format openvino.")
    if int8:
        from openvocab.apis.quantisation import Quantiser

        quantiser = Quantiser(int8, images)
    backend = open_torch_backend(model, "cpu")
    backend.info.learned |= learned.for_model(backend.info) if learned else {}
    from openvocab.export.writing import export as write

    files = (
        quantiser.export(backend, out, vocabulary, **options) if int8 else write(backend, out, vocabulary, **options)
    )
    print(*files, sep="\n")


def models() -> None:
    """List the models that can be loaded by name."""
    from openvocab.plugins import named_models

    width = max(map(len, named_models()), default=0)
    for name, model in named_models().items():
        print(f"{name:{width}}  {model.description}")
