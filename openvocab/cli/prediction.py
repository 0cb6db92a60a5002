"""Commands that run a model on a user's images."""

from pathlib import Path
from typing import Any

from openvocab.cli.arguments import (
    MODEL_HELP,
    Commands,
    add_hardware,
    add_prompts,
    add_score_thr,
    add_size,
    add_tile,
    command,
)


def add_commands(commands: Commands) -> None:
    """Add `predict` and `demo`."""
    parser = command(commands, predict)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    source = "image, video, folder, pattern, HTTP or RTSP address, or camera number"
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=source)
    add_prompts(parser).add_argument("--caption", metavar="T", help="find this sentence's noun phrases")
    parser.add_argument("--out", metavar="F", type=Path, help="JSON Lines, or CSV for F.csv (default: standard output)")
    parser.add_argument("--save-dir", metavar="D", type=Path, help="write annotated images and videos here")
    parser.add_argument(
        "--maps", action="store_true", help="save each image's dense class map there too, if it has one"
    )
    parser.add_argument("--save-crops", action="store_true", help="save each detection there too, as an image")
    parser.add_argument("--track", action="store_true", help="give a video's objects ids, and count them by class")
    parser.add_argument("--every", metavar="N", type=int, default=1, help="take only every Nth frame of a video")
    add_score_thr(parser)
    parser.add_argument("--nms-iou", metavar="X", type=float, help="the overlap that NMS allows (default: the model's)")
    parser.add_argument("--agnostic-nms", action="store_true", help="let a box suppress those of other classes too")
    parser.add_argument("--max-detections", metavar="N", type=int, help="default: 300, for each tile with --tile")
    add_size(parser)
    add_tile(parser)
    parser.add_argument("--square", action="store_true", help="pad to the full square, as evaluation does")
    add_hardware(parser, "auto")
    parser.add_argument("--cuda-graphs", action="store_true", help="replay CUDA graphs on a GPU (experimental)")

    parser = command(commands, demo)
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")


def predict(**options: Any) -> int:
    """Find objects in images and videos."""
    from openvocab.apis import prediction

    skipped = prediction.predict_sources(**options)
    return 1 if skipped else 0


def demo(model: str | None, port: int | None) -> None:
    """Serve a page for trying a model, to this computer only."""
    from openvocab.apis.demo import serve
    from openvocab.plugins import default_model

    serve(model or default_model(), port)
