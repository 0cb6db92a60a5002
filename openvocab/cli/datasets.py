"""Commands that look at a dataset, or score against one."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openvocab.cli.arguments import MODEL_HELP, Commands, add_data, add_hardware, add_size, add_tile, command
from openvocab.errors import some_of

if TYPE_CHECKING:
    from openvocab.evaluation.metrics import Scores

_CLASSES_SHOWN = 100


def add_commands(commands: Commands) -> None:
    """Add `evaluate`, `score` and `inspect`."""
    parser = command(commands, evaluate)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_data(parser)
    _add_scoring(parser)
    parser.add_argument("--results", metavar="F.json", help="write the detections, for `score` or an official server")
    parser.add_argument("--show-dir", metavar="D", type=Path, help="draw the detections beside the truth here")
    add_size(parser)
    add_tile(parser)
    add_hardware(parser, "fp32")

    parser = command(commands, score)
    parser.add_argument("results", metavar="RESULTS.json", type=Path)
    add_data(parser, images=False)
    _add_scoring(parser)
    parser.add_argument("--iou-type", choices=["bbox", "segm"], default="bbox")

    parser = command(commands, inspect)
    add_data(parser)
    parser.add_argument("--out", metavar="F.json", type=Path)
    parser.add_argument("--save-dir", metavar="D", type=Path, help="draw some training samples here")


def _add_scoring(parser: ArgumentParser) -> None:
    parser.add_argument("--split", metavar="S", help="default: validation's, or else test's")
    parser.add_argument("--protocol", metavar="P", help="coco, ov-coco, lvis, lvis-fixed or proposals")
    parser.add_argument("--out", metavar="F.json", type=Path, help="write the metrics here")


def evaluate(**options: Any) -> None:
    """Score a model on a dataset."""
    from openvocab.apis import evaluation

    _print_scores(*evaluation.evaluate(**options))


def score(**options: Any) -> None:
    """Score a results file in COCO's format."""
    from openvocab.apis import evaluation

    _print_scores(*evaluation.score(**options))


def _print_scores(scores: "Scores", protocol: str) -> None:
    print(f"{scores.table()}Protocol: {protocol}", file=sys.stderr)
    print(json.dumps(scores.metrics, indent=1))


def inspect(**options: Any) -> None:
    """Count a dataset's images and boxes, and list its problems."""
    from openvocab.apis import inspection

    splits, problems, notes = inspection.inspect(**options)
    for split, counts in splits.items():
        classes = some_of((f"{name!r} {boxes:,}" for name, boxes in counts["classes"].items()), _CLASSES_SHOWN)
        print(f"{split}: {counts['images']:,} images, {counts['boxes']:,} boxes\n  {classes}")
    for note in notes:
        print(note)
    print("\n".join(problems) or "No problems were found.")
