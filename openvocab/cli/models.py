"""Commands that list, describe and export models."""

from pathlib import Path
from typing import Any

from openvocab.cli.arguments import MODEL_HELP, Commands, add_prompts, add_size, command
from openvocab.errors import UserError


def add_commands(commands: Commands) -> None:
    """Add `export`, `info` and `models`."""
    parser = command(commands, export)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP.replace(", or an export", ""))
    parser.add_argument("--out", metavar="PATH", type=Path, required=True, help="F.onnx, or F.xml or a folder")
    add_prompts(parser)
    parser.add_argument("--format", choices=["onnx", "openvino"], help="default: by the suffix of --out")
    parser.add_argument("--nms", action="store_true", help="put NMS into the graph")
    static_help = "fix all shapes, for TensorRT and mobile runtimes (default batch: 1)"
    parser.add_argument("--static", metavar="BATCH", type=int, nargs="?", const=1, help=static_help)
    parser.add_argument("--raw", action="store_true", help="with --static: floats in, and every place's scores out")
    parser.add_argument("--int8", metavar="DATA", type=Path, help="quantise, calibrating on this dataset")
    parser.add_argument("--images", metavar="DIR", type=Path, help="the folder of that dataset's images")
    add_size(parser)

    parser = command(commands, info)
    parser.add_argument("subject", metavar="CONFIG|MODEL", help=f"a config, {MODEL_HELP}")
    parser.add_argument("--cfg-options", metavar="K=V", nargs="+", action="extend", help="changes to the config")
    parser.add_argument("--out", metavar="F.json", type=Path, help="write all of it here too")

    command(commands, models)


def export(**options: Any) -> None:
    """Write a model as ONNX or OpenVINO. Prompts are baked in; without any, they can change at run time."""
    from openvocab.apis.exporting import export_model

    files, accuracy = export_model(**options)
    if accuracy:
        source, images, before, after = accuracy
        print(f"AP on {images} images of {source}: {before:.4f} before, {after:.4f} after INT8")
    print(*files, sep="\n")


def info(**options: Any) -> None:
    """Show a config as it is resolved, the files that it lacks, and its model's size and speed."""
    from openvocab.apis.info.job import summarise

    summary = summarise(**options)
    costs = summary.costs
    print(summary.config_text)
    if costs.parameters is not None:
        print(f"Parameters: {costs.parameters / 1e6:.1f} M, without the text encoder or a frozen CLIP image tower")
    if costs.gflops is not None:
        print(f"GFLOPs:     {costs.gflops:.1f}, with a multiply-add counted as two")
    if costs.images_per_second is not None:
        print(f"Images/s:   {costs.images_per_second:.3g}, one at a time and with NMS")
    print(costs.conditions)
    if summary.missing:
        listed = "".join(f"\n  {path}" for path in summary.missing)
        raise UserError(f"These files are missing. Fetch or make them; OPENVOCAB_DATA moves a config's data/.{listed}")


def models() -> None:
    """List the models that can be loaded by name, with what each suits, its size and its licence."""
    from openvocab.plugins import named_models

    rows = [("NAME", "SIZE", "LICENCE", "SUITS")]
    for name, model in sorted(named_models().items(), key=lambda item: not item[1].is_default):
        size = f"{model.megabytes / 1000:.1f} GB" if model.megabytes else "?"
        demo = " (the demo's default)" if model.is_default else ""
        teacher = " (the teacher of `label`)" if model.is_teacher else ""
        rows.append((name, size, model.licence or "?", model.description + demo + teacher))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, size, licence, suits in rows:
        print(f"{name:{widths[0]}}  {size:>{widths[1]}}  {licence:{widths[2]}}  {suits}")
    print("\nSizes are those of the weights with the text encoder. Licences are as their publishers state them.")
