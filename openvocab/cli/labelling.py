"""The command that has a model label images."""

from pathlib import Path
from typing import Any

from openvocab.cli.arguments import Commands, add_prompts, add_score_thr, command
from openvocab.errors import UserError

_USAGE = """%(prog)s IMAGES (--prompts P... | --prompts-file F) --out DIR [options]
       %(prog)s CAPTIONS IMAGES --out F.json [options]"""
_FOR_NAMES = {"dataset_format": "--format", "score_thr": "--score-thr"}
_FOR_CAPTIONS = {"region_thr": "--region-thr", "image_thr": "--image-thr"}


def add_commands(commands: Commands) -> None:
    """Add `label`."""
    parser = command(commands, label)
    parser.usage = _USAGE
    captions = "COCO captions, a TSV or JSON Lines of file and caption, or WebDataset shards (a .tar or their folder)"
    images = "the images' folder; kept ones of shards go here"
    # Not nargs="?", with which no option could stand between the two.
    parser.add_argument("first", metavar="CAPTIONS", type=Path, help=captions).required = False
    parser.add_argument("second", metavar="IMAGES", type=Path, help=images).required = False
    out = "the dataset's folder, or with CAPTIONS the grounding file"
    parser.add_argument("--out", metavar="DIR|F.json", type=Path, required=True, help=out)
    parser.add_argument("--teacher", metavar="MODEL", help="default: the one that `openvocab models` marks")
    add_prompts(parser)
    parser.add_argument("--format", dest="dataset_format", choices=["coco", "yolo"], help="default: coco")
    add_score_thr(parser)
    for option in _FOR_CAPTIONS.values():
        parser.add_argument(option, metavar="X", type=float, help="with CAPTIONS (default: the teacher's)")


def label(first: Path | None, second: Path | None, **options: Any) -> int:
    """Turn images into a model-labelled dataset, from class names or from captions."""
    given = {name: value for name, value in options.items() if value is not None}
    has_names = "prompts" in given or "prompts_file" in given
    if first and not second and has_names:
        _refuse(_FOR_CAPTIONS, given, "is for labelling from CAPTIONS. With class names, give --score-thr.")
        from openvocab.apis.labelling.names import label_by_names

        counts = label_by_names(first, **given)
    elif first and second and not has_names:
        _refuse(_FOR_NAMES, given, "is for labelling from class names, and not from CAPTIONS. Leave it out.")
        from openvocab.apis.labelling import job

        counts = job.label(first, second, **given)
    else:
        raise UserError("Give one folder of IMAGES and then --prompts or --prompts-file, or give CAPTIONS and IMAGES.")
    for what, count in counts.items():
        print(f"{count:>12,}  {what}")
    # Captions from the web always name some missing images, so those runs only count them.
    return 1 if counts.get("images skipped") else 0


def _refuse(options: dict[str, str], given: dict[str, Any], reason: str) -> None:
    for name, option in options.items():
        if name in given:
            raise UserError(f"{option} {reason}")
