"""`openvocab finetune`: from a dataset as it was exported to a model, its config and a report."""

import logging
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from openvocab.apis.finetuning.best_model import BestModelHook
from openvocab.apis.finetuning.folders import Request, choose_folder, read_request
from openvocab.apis.finetuning.recipe import finetuning_config, model_settings
from openvocab.apis.finetuning.report import Comparison, Run, write_report
from openvocab.apis.finetuning.thresholds import open_with_stride_padding, store_thresholds
from openvocab.apis.opening import absolute_model
from openvocab.data.dataset import RegionTextDataset, open_dataset
from openvocab.data.discovery import find_all_splits, readable, with_role
from openvocab.data.model_boxes import is_model_labelled
from openvocab.data.results import Results, read_results
from openvocab.data.split import FEWEST_TO_SPLIT, TRAINING_SHARE, role_of
from openvocab.engine import jobs
from openvocab.engine.launch import find_launcher
from openvocab.errors import UserError
from openvocab.evaluation.evaluator import Evaluator, require_boxes
from openvocab.evaluation.metrics import Scores
from openvocab.files import atomic_path, read_json
from openvocab.hardware import choose_device
from openvocab.models.building import detector_class, storable
from openvocab.models.feature_cache import sharing_features
from openvocab.models.loading import load_model
from openvocab.outputs import free_path

logger = logging.getLogger(__name__)


class Finetuned(NamedTuple):
    """How a fine-tuning ended.

    folder: the work folder.
    ap_before, ap_after: on the validation data. A model that started from scratch has no `ap_before`.
    threshold: the best score threshold, or None if the model has not learned.
    """

    folder: Path
    ap_before: float | None
    ap_after: float
    threshold: float | None


class _Trained(NamedTuple):
    """How the kept model validated.

    results: its detections, or None if it is not the last epoch's, or an edited config names a protocol.
    kept_epoch: after which it was validated.
    """

    scores: Scores
    results: Results | None
    kept_epoch: int
    epochs: int


def finetune(
    model: str,
    data: Path,
    images: Path | None = None,
    work_dir: Path | None = None,
    epochs: int | None = None,
    size: int | None = None,
    mode: str | None = None,
    check: Path | None = None,
    check_images: Path | None = None,
    device: str | None = None,
    resume: bool = False,
) -> Finetuned:
    """Train, keep the model that validates best, store its best score threshold, and write the report.

    model: any MODEL but an export, or a config to start from scratch.
    data, images: the dataset, and the folder of its images if that is not in a usual place.
    work_dir: by default a new folder in work_dirs/.
    epochs: by default it follows from the dataset's size.
    size: the input's long side; the model's own by default.
    mode: "full" trains the detector. "prompts" and "extend" change nothing for other prompts. By default the
        detector chooses.
    check, check_images: a second dataset, on which the model is scored before and after.
    device: by default a GPU if there is one.
    resume: continues the run in `work_dir`, or else the latest of this model, data and mode. Arguments that are left
        out are that run's.
    """
    device = str(choose_device(device))
    scratch = jobs.read_config(model) if model.endswith(".py") else None
    if scratch and mode not in (None, "full"):
        raise UserError(f"The mode {mode} needs a trained model, and {model} is a config.")
    if epochs is not None and epochs < 1:
        raise UserError(f"--epochs is {epochs}. It must be at least 1.")
    if check_images and not check:
        raise UserError("--check-images is the folder of the dataset of --check. Give both, or neither.")
    if find_launcher() != "none":
        raise UserError("`finetune` is one process. For several GPUs, give the config that it writes to `train`.")
    resumed = read_request(work_dir) if resume and work_dir else None
    mode = mode or (resumed.mode if resumed else _default_mode(model, scratch))
    request = Request(
        model=str(Path(model).resolve()) if isinstance(absolute_model(model), Path) else model,
        data=str(data.resolve()),
        mode=mode,
        images=_resolved(images),
        size=size,
        epochs=epochs,
        check=_resolved(check),
        check_images=_resolved(check_images),
    )
    folder, earlier = choose_folder(work_dir, request, resume)
    if earlier:
        request = request.continuing(earlier, folder)
    splits, note = choose_splits(data, Path(request.images) if request.images else None)
    evaluators = [Evaluator(open_dataset(**splits["val"]))]
    logger.info(note)
    if is_model_labelled(evaluators[0].dataset.table):
        logger.info("The validation data is model-labelled, so scores measure agreement with its teacher.")
    if request.check:
        evaluators.append(Evaluator(open_dataset(request.check, request.check_images)))
    for evaluator in evaluators:
        require_boxes(evaluator.dataset.table)

    training, model_file = open_dataset(**splits["train"]), folder / "model.safetensors"
    is_unchanged = earlier is not None and earlier.epochs == request.epochs and (folder / "config.py").exists()
    config = None if is_unchanged else _build_config(request, splits, training, scratch)
    kept_thresholds = {} if mode == "full" else load_model(model).class_thresholds
    with sharing_features() if mode == "prompts" else nullcontext():
        before = None if scratch else _scores(model, evaluators, request.size, device)
        if config is not None:
            if earlier and (folder / "config.py").exists():  # it may have been edited
                (folder / "config.py").rename(free_path(folder / "earlier_config.py"))
            _write_config(config, folder / "config.py")
        request.write(folder)

        trained = _train(folder, evaluators[0], device, resume=earlier is not None)
        validation, ap50 = evaluators[0].dataset, trained.scores.metrics["AP50"]
        predictions = store_thresholds(
            model_file, training.table, validation, trained.results, ap50, kept_thresholds, device
        )
        after = [trained.scores, *(_scores(model_file, evaluators[1:], request.size, device) if request.check else ())]
    comparisons = [
        Comparison(evaluator.dataset.table.source, before[at] if before else None, after[at])
        for at, evaluator in enumerate(evaluators)
    ]
    run = Run(
        folder=folder,
        model=model,
        data=str(data),
        mode=mode,
        splits=note,
        training=training.table,
        is_held_out=splits["val"] != splits["train"],
        validates_on_part="part" in splits["val"],
        epochs=trained.epochs,
        kept_epoch=trained.kept_epoch,
        is_default_length=request.epochs is None,
        validation=comparisons[0],
        check=comparisons[1] if request.check else None,
    )
    write_report(folder / "report.html", run, predictions)
    threshold = predictions.threshold if predictions.has_learned else None
    return Finetuned(folder, before[0].metrics["AP"] if before else None, after[0].metrics["AP"], threshold)


def _default_mode(model: str, scratch: Config | None) -> str:
    if scratch:
        return "full"
    config = load_model(model).config
    return detector_class(config).default_finetuning_mode(config)


def _resolved(path: Path | None) -> str | None:
    return str(path.resolve()) if path else None


def _build_config(
    request: Request, splits: dict[str, dict[str, Any]], training: RegionTextDataset, scratch: Config | None
) -> Config:
    if is_model_labelled(training.table):  # no other data would teach the boxes
        splits = splits | {"train": splits["train"] | {"trust_model_labels": True}}
    model = scratch.model.to_dict() if scratch else load_model(request.model).config
    start = storable(model, dropped=["_scope_"])  # `init_cfg` names the weights that a backbone starts from
    if request.size:
        start["input_size"] = request.size
    settings = model_settings(start, training, request.mode)
    if not scratch:
        settings["load_from"] = request.model
    return finetuning_config(settings, splits, len(training), request.mode, request.epochs, scratch)


def _write_config(config: Config, path: Path) -> None:
    # MMEngine would fill in a class name's "{{...}}". Only a string's repr can have two opening braces in a row.
    lines = [f"{key} = {value!r}\n".replace("{{", r"{\x7b") for key, value in config.to_dict().items()]
    lines.append('work_dir = """{{ fileDirname }}"""  # the folder that this file is in\n')
    with atomic_path(path) as partial:
        partial.write_text("".join(lines), encoding="utf-8")


def _train(folder: Path, validation: Evaluator, device: str, resume: bool) -> _Trained:
    """Run the folder's config. If the last validation is the best, its detections need not be made again."""
    config = Config.fromfile(folder / "config.py", use_environment_variables=False)
    config.resume = resume
    # Not in a temporary folder, whose name would be a changed setting to a resumed run.
    scratch = folder.resolve() / ".last_validation"
    results_file = config.val_evaluator.results_file = str(scratch / "results.json")
    try:
        runner = jobs.train(config, folder, device)
        best = next((hook.best for hook in runner.hooks if isinstance(hook, BestModelHook)), None)
        kept_epoch = best["epoch"] if best else runner.epoch
        is_usable = kept_epoch == runner.epoch and not config.val_evaluator.get("protocol")
        results = read_results(results_file, validation.dataset.table, masks=False) if is_usable else None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    scores = Scores(read_json(folder / "metrics.json"), read_json(folder / "metrics_by_class.json"))
    return _Trained(scores, results, kept_epoch, runner.max_epochs)


def _scores(model: str | Path, evaluators: list[Evaluator], size: int | None, device: str) -> list[Scores]:
    """Score a model on each dataset, with the padding of `predict`, as the fine-tuned model is validated."""
    backend = open_with_stride_padding(model, device)
    return [evaluator.score([evaluator.detect_all(backend, size)]) for evaluator in evaluators]


def choose_splits(data: Path, images: Path | None) -> tuple[dict[str, dict[str, Any]], str]:
    """Give the arguments of the "train" and the "val" dataset, and a sentence on them. A test split is not used."""
    splits = find_all_splits(data)
    for split in splits:
        if split.missing and role_of(split.name) in ("train", "val"):  # or the other would take its place
            raise UserError(split.problems[0])
    splits = readable(splits)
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
    if len(chosen.table()) < FEWEST_TO_SPLIT:
        note = "Too few images to hold any out: scores are on the training images."
        return {"train": training, "val": training}, note
    parts: dict[str, Any] = {
        "train": training | {"part": (0, TRAINING_SHARE)},
        "val": training | {"part": (TRAINING_SHARE, 1)},
    }
    return parts, f"Trained on {TRAINING_SHARE:.0%} of {chosen.name}, validated on the rest."
