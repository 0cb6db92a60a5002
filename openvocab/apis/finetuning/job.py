"""`openvocab finetune`: from a dataset as it was exported to a model, its config and a report."""

import logging
import tempfile
from pathlib import Path
from typing import Any

from mmengine.config import Config

from openvocab.apis.finetuning.recipe import finetuning_config, model_settings
from openvocab.apis.finetuning.report import Outcome, write_report
from openvocab.apis.opening import open_torch_backend
from openvocab.data.dataset import open_dataset
from openvocab.data.discovery import find_splits, with_role
from openvocab.data.results import read_results
from openvocab.engine import jobs
from openvocab.engine.launch import find_launcher
from openvocab.engine.runner import OpenVocabRunner
from openvocab.errors import UserError
from openvocab.evaluation.evaluator import Evaluator
from openvocab.evaluation.metrics import Scores
from openvocab.files import atomic_path, numbered, read_json
from openvocab.hardware import choose_device
from openvocab.models.building import storable
from openvocab.models.loading import load_model

logger = logging.getLogger(__name__)

_TRAINING_SHARE = 0.8
_FEWEST_TO_SPLIT = 10


def finetune(
    model: str,
    data: Path,
    images: Path | None = None,
    work_dir: Path | None = None,
    epochs: int | None = None,
    size: int | None = None,
    mode: str = "full",
    check: Path | None = None,
    check_images: Path | None = None,
    device: str | None = None,
) -> Path:
    """Train, score and write the report. Gives the work folder.

    model: any MODEL but an export, or a config to start from scratch.
    data, images: the dataset, and the folder of its images if that is not in a usual place.
    epochs: by default it follows from the dataset's size.
    size: the input's long side; the model's own by default.
    mode: "full" trains the detector. "prompts" and "extend" change nothing for other prompts.
    check, check_images: a second dataset, on which the model is scored before and after.
    device: by default a GPU if there is one.
    """
    device = str(choose_device(device))
    scratch = jobs.read_config(model) if model.endswith(".py") else None
    if scratch and mode != "full":
        raise UserError(f"The mode {mode} needs a trained model, and {model} is a config.")
    if epochs is not None and epochs < 1:
        raise UserError(f"--epochs is {epochs}. It must be at least 1.")
    if check_images and not check:
        raise UserError("--check-images is the folder of the dataset of --check. Give both, or neither.")
    if find_launcher() != "none":
        raise UserError("`finetune` is one process. For several GPUs, give the config that it writes to `train`.")
    folder = _new_folder(work_dir, data, mode)
    splits, note = choose_splits(data, images)
    logger.info(note)
    training = open_dataset(**splits["train"])
    evaluators = [Evaluator(open_dataset(**splits["val"]))]
    if check:
        evaluators.append(Evaluator(open_dataset(check.absolute(), check_images and check_images.absolute())))

    start = scratch.model.to_dict() if scratch else load_model(model).config
    settings = model_settings(storable(start) | ({"input_size": size} if size else {}), training, mode)
    if not scratch:
        settings["load_from"] = str(Path(model).absolute()) if Path(model).is_file() else model
    elif scratch.get("custom_imports"):
        settings["custom_imports"] = scratch.custom_imports
    config = finetuning_config(settings, splits, len(training), mode, epochs, scratch)
    before = None if scratch else _outcomes(model, evaluators, size, device)

    with atomic_path(folder / "config.py") as partial:
        partial.write_text("".join(f"{key} = {value!r}\n" for key, value in config.to_dict().items()), encoding="utf-8")
    runner, validated = _train(folder, evaluators[0], device)
    after = [validated]
    if check:
        after += _outcomes(folder / "model.safetensors", evaluators[1:], size, device)
    facts = {"Model": model, "Data": f"{data}. {note}", "Mode": mode, "Epochs": runner.max_epochs}
    write_report(folder / "report.html", facts, Path(runner.log_dir), evaluators, before, after)
    return folder


def _train(folder: Path, validation: Evaluator, device: str) -> tuple[OpenVocabRunner, Outcome]:
    """Run the folder's config. The last validation is of the final weights, so its outcome is the model's."""
    config = Config.fromfile(folder / "config.py", use_environment_variables=False)
    with tempfile.TemporaryDirectory() as scratch:
        config.val_evaluator.results_file = str(Path(scratch, "results.json"))
        runner = jobs.train(config, folder, device)
        results = read_results(config.val_evaluator.results_file, validation.dataset.table, masks=False)
    scores = Scores(read_json(folder / "metrics.json"), read_json(folder / "metrics_by_class.json"))
    return runner, Outcome(results, scores)


def _outcomes(model: str | Path, evaluators: list[Evaluator], size: int | None, device: str) -> list[Outcome]:
    backend, outcomes = open_torch_backend(model, device), []
    for evaluator in evaluators:
        results = evaluator.detect_all(backend, size)
        outcomes.append(Outcome(results, evaluator.score([results])))
    return outcomes


def _new_folder(work_dir: Path | None, data: Path, mode: str) -> Path:
    defaults = (Path("work_dirs", name) for name in numbered(f"{data.resolve().stem}-{mode}"))
    folder = work_dir or next(path for path in defaults if not path.exists())
    if data.is_dir() and folder.resolve().is_relative_to(data.resolve()):
        raise UserError(f"{folder} is inside the dataset, which is never written to. Choose another --work-dir.")
    if any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*.pth", "metrics.json", "report.html")):
        raise UserError(f"{folder} holds the results of an earlier run. Choose another --work-dir.")
    return folder


def choose_splits(data: Path, images: Path | None) -> tuple[dict[str, dict[str, Any]], str]:
    """The arguments of the "train" and the "val" dataset, and a sentence about them. A test split is left alone."""
    splits = find_splits(data)
    train, val, test = (with_role(splits, role) for role in ("train", "val", "test"))
    candidates = train or [split for split in splits if split not in val + test] or val or test
    if len(candidates) > 1:
        raise UserError(
            f"{data} has several splits to train on: {', '.join(s.name for s in candidates)}. Name one file."
        )
    chosen, others = candidates[0], [split for split in val if split is not candidates[0]]
    shared: dict[str, Any] = {"annotations": str(data.absolute())}
    if images:
        shared["images"] = str(images.absolute())
    training = shared | {"split": chosen.name}
    if others:
        validation = shared | {"split": others[0].name}
        return {"train": training, "val": validation}, f"Trained on {chosen.name}, validated on {others[0].name}."
    if len(chosen.table()) < _FEWEST_TO_SPLIT:
        note = "Too few images to hold any out: scores are on the training images."
        return {"train": training, "val": training}, note
    parts: dict[str, Any] = {
        "train": training | {"part": (0, _TRAINING_SHARE)},
        "val": training | {"part": (_TRAINING_SHARE, 1)},
    }
    return parts, f"Trained on {_TRAINING_SHARE:.0%} of {chosen.name}, validated on the rest."
