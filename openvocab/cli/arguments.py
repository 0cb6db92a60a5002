"""Arguments that several commands share."""

import re
from argparse import Action, ArgumentError, ArgumentParser, Namespace, _MutuallyExclusiveGroup, _SubParsersAction
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"

MODEL_HELP = "a name from `openvocab models`, a model file, a checkpoint, a model's folder or hub id, or an export"


def command(commands: Commands, run: Callable[..., int | None], name: str | None = None) -> ArgumentParser:
    """Add a command that calls `run` with its options as keywords. The docstring of `run` is its help."""
    parser = commands.add_parser(name or run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_data(parser: ArgumentParser, images: bool = True) -> None:
    """Add DATA, and with `images` also --images."""
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="an annotation file, a data.yaml, or a dataset's folder"
    )
    if images:
        parser.add_argument("--images", metavar="DIR", type=Path, help="the images' folder, if it is not found")


def add_size(parser: ArgumentParser) -> None:
    """Add --size."""
    parser.add_argument("--size", metavar="N", type=int, help="the input's long side (default: the model's)")


def add_tile(parser: ArgumentParser) -> None:
    """Add --tile."""
    advice = "look at larger images in overlapping tiles of N pixels too, to find small objects"
    parser.add_argument("--tile", metavar="N", type=int, help=advice)


def add_hardware(parser: ArgumentParser, precision: str) -> None:
    """Add --device, --engine and --precision, whose default is `precision`."""
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--precision", choices=["auto", "fp32", "fp16", "bf16"], default=precision)
    parser.add_argument("--engine", choices=["auto", "torch", "onnx", "openvino"], default="auto")


class _SplitPrompts(Action):
    """Stores each class's synonyms. The option may be given several times."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Sequence[str] | None, option: str | None = None
    ) -> None:
        from openvocab.text.typed import split_classes  # it imports NumPy, which --help need not wait for

        classes = [each[0] if len(each) == 1 else each for each in split_classes(values or ())]
        namespace.prompts = [*(namespace.prompts or ()), *classes]


class _ScoreThresholds(Action):
    """Stores a mapping from class names to thresholds, with "*" for a bare number. It may be given several times."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, text: str | Sequence[str] | None, option: str | None = None
    ) -> None:
        thresholds = namespace.score_thr or {}
        for entry in re.split(r"(?<=\d),", str(text)):  # other commas may be part of a name
            name, _, value = entry.rpartition("=")
            name = name.strip() or "*"
            if name in thresholds:
                raise ArgumentError(self, "give each class one threshold, and all others one X, as in 0.3,dog=0.5")
            try:
                thresholds[name] = float(value)
            except ValueError:
                raise ArgumentError(self, f"{entry!r} is neither X nor NAME=X, as in 0.3,dog=0.5") from None
        namespace.score_thr = thresholds


def add_score_thr(parser: ArgumentParser) -> None:
    """Add --score-thr, for all classes or for each."""
    advice = "for all classes or for some, as in 0.3,dog=0.5 (default: the model's)"
    parser.add_argument("--score-thr", metavar="[NAME=]X", action=_ScoreThresholds, help=advice)


def add_prompts(parser: ArgumentParser) -> _MutuallyExclusiveGroup:
    """Add --prompts and --prompts-file. Gives their group, of which only one may be used."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--prompts", metavar="P", nargs="*", action=_SplitPrompts, help="what to find; commas separate too"
    )
    group.add_argument("--prompts-file", metavar="F", type=Path, help="text with a class on each line, CSV or JSON")
    return group
