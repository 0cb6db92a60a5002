"""Commands that look at a dataset, or score against one."""

import json
import sys
from pathlib import Path
from typing import Any

from openvocab.cli.arguments import MODEL_HELP, add_data, add_hardware, add_size, command

_IMAGES_WORTH_CONVERTING = 30


def add_commands(commands: Any) -> None:
    parser = command(commands, evaluate)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_data(parser)
    _add_scoring(parser)
    parser.add_argument("--results", metavar="F.json", help="write the detections, for `score` or an official server")
    add_size(parser)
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


def _add_scoring(parser: Any) -> None:
    parser.add_argument("--split", metavar="S", help="default: validation's, or else test's")
    parser.add_argument("--protocol", metavar="P", help="coco, ov-coco, lvis, lvis-fixed or proposals")
    parser.add_argument("--out", metavar="F.json", type=Path, help="write the metrics here")


def evaluate(
    model: str, data: Path, images: Path | None, split: str | None, protocol: str | None, out: Path | None, **rest: Any
) -> None:
    """Score a model on a dataset."""
    from openvocab.apis.opening import open_backend
    from openvocab.data.dataset import open_dataset
    from openvocab.evaluation.evaluator import Evaluator
    from openvocab.files import check_not_input

    dataset = open_dataset(data.absolute(), images and images.absolute(), split)
    results, size = rest.pop("results"), rest.pop("size")
    for output in (out, results):
        check_not_input(output, model, data, dataset.table.source)
    evaluator = Evaluator(dataset, protocol, results)
    backend = open_backend(model, **rest, convert=len(dataset) >= _IMAGES_WORTH_CONVERTING)
    _report(evaluator.score([evaluator.detect_all(backend, size)]), evaluator.protocol.name, out)


def score(results: Path, data: Path, split: str | None, protocol: str | None, out: Path | None, iou_type: str) -> None:
    """Score a results file in COCO's format."""
    from openvocab.data.dataset import open_dataset
    from openvocab.data.results import read_results
    from openvocab.evaluation import metrics
    from openvocab.evaluation.protocols import choose_protocol
    from openvocab.files import check_not_input

    table = open_dataset(data.absolute(), split=split).table
    check_not_input(out, results, data, table.source)
    chosen = choose_protocol(protocol, table)
    _report(
        metrics.score(table, read_results(results, table, iou_type == "segm"), chosen, (iou_type,)), chosen.name, out
    )


def _report(scores: Any, protocol: str, out: Path | None) -> None:
    from openvocab.files import write_json

    print(f"{scores.table()}Protocol: {protocol}", file=sys.stderr)
    print(json.dumps(scores.metrics, indent=1))
    if out:
        write_json(out, scores.metrics)


def inspect(data: Path, images: Path | None, out: Path | None, save_dir: Path | None) -> None:
    """Count a dataset's images and boxes, and list its problems."""
    from openvocab.apis import inspection
    from openvocab.data.dataset import RegionTextDataset
    from openvocab.data.discovery import find_splits
    from openvocab.errors import UserError, some_of
    from openvocab.files import check_not_input, write_json

    splits, problems = {}, []
    for split in find_splits(data):
        check_not_input(out, *split.inputs)
        dataset = RegionTextDataset.of(split, images and images.absolute())
        counts = splits[split.name] = inspection.count(dataset)
        classes = some_of((f"{name!r} {boxes:,}" for name, boxes in counts["classes"].items()), 100)
        print(f"{split.name}: {counts['images']:,} images, {counts['boxes']:,} boxes\n  {classes}")
        problems += inspection.find_problems(dataset)
        try:
            if save_dir:
                inspection.draw_samples(dataset, save_dir, split.name)
        except UserError as error:
            problems.append(str(error))
    problems = list(dict.fromkeys(problems))
    print(*problems or ["No problems were found."], sep="\n")
    if out:
        write_json(out, {"splits": splits, "problems": problems})
