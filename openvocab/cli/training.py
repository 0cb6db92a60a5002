"""Commands that run a config."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from openvocab.cli.arguments import MODEL_HELP, command


def add_commands(commands: Any) -> None:
    parser = _config_command(commands, train)
    parser.add_argument("--resume", metavar="CKPT", nargs="?", const=True, help="default: the latest, if there is one")
    parser.add_argument("--amp", action="store_true", help="mixed precision, even if the config asks for fp32")

    parser = _config_command(commands, test)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP.replace(", or an export", ""))
    parser.add_argument("--show-dir", metavar="D", help="draw each image's detections here")


def _config_command(commands: Any, run: Any) -> ArgumentParser:
    parser = command(commands, run)
    parser.add_argument("config", metavar="CONFIG", type=Path)
    parser.add_argument("--work-dir", metavar="D", type=Path, help="default: work_dirs/ and the config's name")
    parser.add_argument("--cfg-options", metavar="K=V", nargs="+", action="extend", help="changes to the config")
    return parser


def train(config: Path, work_dir: Path | None, cfg_options: list[str] | None, resume: Any, amp: bool) -> None:
    """Train from a config."""
    from openvocab.engine import jobs

    settings = jobs.read_config(config, cfg_options)
    settings.resume = resume or settings.get("resume", False)
    if amp and settings.optim_wrapper.get("precision") == "fp32":
        settings.optim_wrapper.precision = "auto"
    jobs.train(settings, work_dir)
    jobs.leave_job()


def test(config: Path, model: str, work_dir: Path | None, cfg_options: list[str] | None, show_dir: str | None) -> None:
    """Score a model on a config's test data."""
    from openvocab.engine import jobs

    settings = jobs.read_config(config, cfg_options)
    if show_dir:
        settings.test_cfg.show_dir = show_dir
    jobs.test(settings, model, work_dir)
    jobs.leave_job()
