"""Arguments that several commands share."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL_HELP = "a name from `openvocab models`, a model file, a checkpoint, or an export"


def command(commands: Any, run: Callable[..., int | None], name: str | None = None) -> ArgumentParser:
    """A command that is described by the docstring of `run`, and calls it with the options as keywords."""
    parser = commands.add_parser(name or run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_data(parser: ArgumentParser, images: bool = True) -> None:
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="an annotation file, a data.yaml, or a dataset's folder"
    )
    if images:
        parser.add_argument("--images", metavar="DIR", type=Path, help="the images' folder, if it is not found")


def add_size(parser: ArgumentParser) -> None:
    parser.add_argument("--size", metavar="N", type=int, help="the input's long side (default: the model's)")


def add_hardware(parser: ArgumentParser, precision: str) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--precision", choices=["auto", "fp32", "fp16", "bf16"], default=precision)
    parser.add_argument("--engine", choices=["auto", "torch", "onnx", "openvino"], default="auto")


def add_prompts(parser: ArgumentParser) -> Any:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--prompts", metavar="P", nargs="*", help="what to find")
    group.add_argument("--prompts-file", metavar="F", type=Path, help="a text file with a class on each line, or JSON")
    return group
