"""Reading a config, and running it as a training or a test job."""

from itertools import count
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.hooks import Hook
from mmengine.runner import Runner

from openvocab import compat  # noqa: F401
from openvocab.engine.config_checks import check_settings, explaining_config_mistakes
from openvocab.engine.launch import choose_launcher, join_job, wait_for_ranks
from openvocab.engine.runner import OpenVocabRunner
from openvocab.errors import UserError
from openvocab.files import CONFIGS, PathLike

_jobs_started = count(1)
_TRAINING_KEYS = ["train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "resume", "trainable", "compile"]
_TRAINING_HOOKS = ["EMAHook", "EarlyStoppingHook"]  # they need a training loop, even before a test


def read_config(path: PathLike, options: list[str] | None = None) -> Config:
    """Read a config, and refuse the settings that would do nothing.

    path: a file, or one of ours as `configs/...` from any folder.
    options: KEY=VALUE texts that change it.
    """
    parts = Path(path).parts
    found = next(filter(Path.is_file, (Path(path), CONFIGS.joinpath(*parts[parts[:1] == ("configs",) :]))), None)
    if found is None:
        raise UserError(f"The config {path} does not exist. The packaged ones are in {CONFIGS}.")
    if faulty := [option for option in options or () if "=" not in option]:
        raise UserError(f"--cfg-options takes KEY=VALUE, and got {faulty[0]!r}.")
    changes = dict(option.split("=", 1) for option in options or ())
    try:
        config = Config.fromfile(found)
        config.merge_from_dict({key: DictAction._parse_iterable(value) for key, value in changes.items()})
    except (SyntaxError, NameError, ImportError, TypeError, KeyError, AttributeError, AssertionError) as error:
        raise UserError(f"The config {path} could not be read: {error}") from error
    check_settings(config, changes)
    return config


def default_work_dir(config: Path) -> Path:
    """The work folder that is named after a config.

    One of ours adds its group, as in `coco_finetune_m`, since their names repeat.
    """
    path, ours = config.resolve().with_suffix(""), CONFIGS.resolve()
    parts = path.relative_to(ours).parts[1:] if path.is_relative_to(ours) else ()
    return Path("work_dirs", "_".join(parts) or path.name)


class _WaitForRanksHook(Hook):
    """Keeps reading tables, embedding prompts and saving a checkpoint from timing out the next step's collectives."""

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        wait_for_ranks()

    def before_train_epoch(self, runner: Runner) -> None:
        wait_for_ranks()


def build_runner(config: Config, work_dir: PathLike | None = None, device: str | None = None) -> OpenVocabRunner:
    """Join the other ranks and build the runner. device: by default a GPU if there is one."""
    config.work_dir = str(work_dir or config.get("work_dir") or default_work_dir(Path(config.filename or "run")))
    # MMEngine keeps one logger for a name and a second, and a process may run several jobs.
    config.setdefault("experiment_name", f"{Path(config.work_dir).name}_{next(_jobs_started)}")
    config.launcher = choose_launcher(config.get("launcher"))
    dist_cfg = config.get("env_cfg", {}).get("dist_cfg", {})
    join_job(config.launcher, device=device, **dist_cfg)
    runner = OpenVocabRunner.from_cfg(config)
    runner.register_hook(_WaitForRanksHook())
    return runner


@explaining_config_mistakes()
def train(config: Config, work_dir: PathLike | None = None, device: str | None = None) -> OpenVocabRunner:
    """Run a config's training, and return the finished runner."""
    runner = build_runner(config, work_dir, device)
    runner.train()
    return runner


@explaining_config_mistakes()
def test(
    config: Config, model: PathLike, work_dir: PathLike | None = None, device: str | None = None
) -> dict[str, Any]:
    """Score a MODEL on a config's test data.

    The whole of `model` must fit the config, whatever its training was allowed to leave out.
    """
    for key in (*_TRAINING_KEYS, "val_dataloader", "val_cfg", "val_evaluator", "load_fresh", "load_dropped"):
        config.pop(key, None)
    hooks = config.get("custom_hooks") or ()
    config.custom_hooks = [hook for hook in hooks if str(hook.get("type")).split(".")[-1] not in _TRAINING_HOOKS]
    config.load_from = str(model)
    return build_runner(config, work_dir, device).test()
