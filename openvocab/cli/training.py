"""Commands that run a config."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openvocab.cli.arguments import MODEL_HELP, Commands, add_data, add_size, command
from openvocab.errors import UserError

if TYPE_CHECKING:
    from mmengine.config import Config


def add_commands(commands: Commands) -> None:
    """Add `train`, `test` and `finetune`."""
    parser = _config_command(commands, train)
    parser.add_argument("--resume", metavar="CKPT", nargs="?", const=True, help="default: the latest, if there is one")
    parser.add_argument("--amp", action="store_true", help="mixed precision, even if the config asks for fp32")

    parser = _config_command(commands, test)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP.replace(", or an export", ""))
    parser.add_argument("--show-dir", metavar="D", help="draw each image's detections here")

    parser = command(commands, finetune)
    parser.add_argument("model", metavar="MODEL", help="as for `test`, or a config to start from scratch")
    add_data(parser)
    parser.add_argument("--work-dir", metavar="D", type=Path, help="default: a new folder in work_dirs/")
    parser.add_argument("--epochs", metavar="N", type=int, help="default: by the dataset's size")
    add_size(parser)
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    modes = "full trains the detector; prompts and extend change nothing for other prompts (default: by the model)"
    parser.add_argument("--mode", choices=["full", "prompts", "extend"], help=modes)
    parser.add_argument("--check", metavar="DATA", type=Path, help="report how much accuracy is kept on this dataset")
    parser.add_argument("--check-images", metavar="DIR", type=Path, help="the folder of that dataset's images")
    resumed = "continue the run in --work-dir, or else the latest of this MODEL, DATA and mode"
    parser.add_argument("--resume", action="store_true", help=resumed)


def _config_command(commands: Commands, run: Callable[..., None]) -> ArgumentParser:
    parser = command(commands, run)
    parser.add_argument("config", metavar="CONFIG", type=Path)
    parser.add_argument("--work-dir", metavar="D", type=Path, help="default: work_dirs/ and the config's name")
    parser.add_argument(
        "--launcher", choices=["none", "pytorch", "slurm"], help="default: the one that started the job"
    )
    # torch.distributed.launch passes it, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", help=SUPPRESS)
    parser.add_argument("--cfg-options", metavar="K=V", nargs="+", action="extend", help="changes to the config")
    return parser


def _read_config(config: Path, cfg_options: list[str] | None, launcher: str | None, local_rank: str | None) -> "Config":
    from openvocab.engine import jobs, launch

    if launcher == "none" and launch.find_launcher() != "none":
        raise UserError("--launcher is none, but this process is one of several. Leave the option out.")
    settings = jobs.read_config(config, cfg_options)
    settings.launcher = launcher  # not the config's: a dumped one has that of the run that wrote it
    return settings


def train(work_dir: Path | None, resume: str | bool | None, amp: bool, **options: Any) -> None:
    """Train from a config."""
    from openvocab.engine import jobs, launch

    settings = _read_config(**options)
    settings.resume = resume or settings.get("resume", False)
    if amp and settings.optim_wrapper.get("precision") == "fp32":
        settings.optim_wrapper.precision = "auto"
    jobs.train(settings, work_dir)
    launch.leave_job()


def test(model: str, work_dir: Path | None, show_dir: str | None, **options: Any) -> None:
    """Score a model on a config's test data."""
    from openvocab.engine import jobs, launch

    settings = _read_config(**options)
    if show_dir:
        settings.test_cfg.show_dir = show_dir
    jobs.test(settings, model, work_dir)
    launch.leave_job()


def finetune(**options: Any) -> None:
    """Train a model on your own dataset, and write a report."""
    from openvocab.apis.finetuning import job

    folder, before, after, threshold = job.finetune(**options)
    change = f"AP is {after:.3f}" if before is None else f"AP was {before:.3f} before, and is {after:.3f} after"
    if threshold is None:
        print("The model has not learned. The report says what to try.")
    else:
        print(f"The model has learned, and its best score threshold is {threshold:g}.")
    print(f"{change}. The model is {folder / 'model.safetensors'}, and the report is {folder / 'report.html'}.")
