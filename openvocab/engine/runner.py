"""MMEngine's runner, with strict and safe loading, atomic saving, and distributed training on CPUs too."""

from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import broadcast, broadcast_object_list, get_backend, get_world_size, master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, is_model_wrapper, revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, MODEL_WRAPPERS
from mmengine.runner import Runner
from torch import Tensor, nn

from openvocab import compat  # noqa: F401
from openvocab.engine import checkpoints, ema, evaluation_loop, optimizer, param_groups, schedulers, train_loop  # noqa: F401
from openvocab.engine.config_checks import SETTINGS
from openvocab.engine.console import ConsoleHook, use_plain_console
from openvocab.engine.launch import long_wait_group, wait_for_ranks
from openvocab.engine.loader import build_datasets
from openvocab.engine.resuming import describe_run, restore_run
from openvocab.engine.work_dir import set_aside_earlier_run
from openvocab.errors import UserError
from openvocab.files import atomic_path
from openvocab.loading.registries import require_type
from openvocab.loading.samples import Augmentation
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.building import build_detector, fills_network, load_state, with_learned
from openvocab.models.loading import load_model
from openvocab.models.model_file import SavedModel
from openvocab.models.sync_batch_norm import synchronise_batch_norms

Value = TypeVar("Value")

_UNFIT_HOOKS = {
    "NumClassCheckHook": "Leave it out: there is no class count",
    "YOLOv5ParamSchedulerHook": "Use `param_scheduler`",
    **dict.fromkeys(
        ["YOLOXModeSwitchHook", "PipelineSwitchHook"], "Set train_dataloader.augmentation.mosaic_off_epochs"
    ),
}


class OpenVocabRunner(Runner):
    """Runs a config's training or test. Besides MMEngine's keys, it reads these.

    load_from: any MODEL. load_fresh, load_dropped: see `load_state`.
    resume: True for the work folder's latest checkpoint if there is one, or a checkpoint's path.
    trainable: see `OpenVocabularyDetector.train_only`.
    feature_cache: a folder for `OpenVocabularyDetector.keep_frozen_features`.
    compile: True, or the arguments of `torch.compile`, for `OpenVocabularyDetector.compiled_parts`.
    cuda_graphs: whether CUDA graphs run each batch's forward and backward pass.
    sync_bn: True for our `SyncBatchNorm`, or one of MMEngine's names, which apply only on GPUs.
    """

    _seed: int
    _continues_work_dir = False  # whether it resumes the run whose files are in the work folder

    @property
    def detector(self) -> OpenVocabularyDetector:
        """The model, without DDP's wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    @cached_property
    def run_record(self) -> dict[str, Any]:
        """What a checkpoint keeps of this run's settings and data, so that resuming can tell what has changed."""
        return describe_run(self)

    def build_logger(self, log_level: int | str = "INFO", **kwargs: Any) -> MMLogger:
        logger = super().build_logger(log_level, **kwargs)
        use_plain_console(logger)
        return logger

    def set_randomness(self, seed: int | None, diff_rank_seed: bool = False, deterministic: bool = False) -> None:
        """Seed the generators. `seed` stays the same on all ranks, since they share one shuffle of the data."""
        super().set_randomness(seed, diff_rank_seed, deterministic)
        if diff_rank_seed:
            self._seed -= self.rank

    def _substrings(self, key: str) -> list[str]:
        """A setting that lists substrings of parameter names. One alone need not be in a list."""
        value = self.cfg.get(key) or []
        return [value] if isinstance(value, str) else list(value)

    def build_model(self, model: dict[str, Any]) -> OpenVocabularyDetector:
        """Build the detector with its weights, which may bring a text tower that DDP and the average must see."""
        self._checkpoint = self._from_first_rank(self._find_checkpoint)
        start = None
        if self._checkpoint:
            start = SavedModel.described(
                self._checkpoint["openvocab"], self._checkpoint["state_dict"], "The checkpoint"
            )
        elif self._load_from:
            start = self._from_first_rank(lambda: load_model(self._load_from))
        self.model_config = dict(model)
        if model.get("learned") == "classes":
            self.model_config["learned"] = start.config.get("learned", []) if start else []
            if self._train_loop is not None and not self._checkpoint:
                self.model_config = with_learned(self.model_config, self._training_prompts())
        detector = build_detector(self.model_config)
        if self._train_loop is not None and not (start and fills_network(detector, start.state)):
            detector.init_weights()  # it may fetch a pretrained backbone
        if start:
            exceptions = [self._substrings(key) for key in ("load_fresh", "load_dropped") if not self._checkpoint]
            load_state(detector, start.state, start.source, *exceptions)
        self._kept_classes: dict[str, str] = {}
        if self.cfg.get("trainable"):
            self._kept_classes = dict(zip(start.classes, start.prompts, strict=True)) if start else {}
            detector.train_only(self._substrings("trainable"))
        if self.cfg.get("feature_cache"):
            if self._train_loop is None:
                detector.requires_grad_(False)
            else:
                _check_samples_repeat(self._train_dataloader)
            detector.keep_frozen_features(Path(self.cfg.feature_cache))
        return detector.to(memory_format=torch.channels_last)

    def _training_prompts(self) -> list[str]:
        tables = [dataset.table for dataset in build_datasets(self._train_dataloader["dataset"])]
        return list(dict.fromkeys(each[0] for table in tables for each in table.classes["prompts"].to_pylist()))

    def _find_checkpoint(self) -> dict[str, Any] | None:
        if not self._resume:
            return None
        hooks = [self.cfg.get("default_hooks"), self.cfg.get("custom_hooks")]
        files = checkpoints.checkpoint_files(Path(self.work_dir), hooks)
        if self._resume is True:
            latest = checkpoints.latest_checkpoint(files, self.logger.warning)
            self._continues_work_dir = latest is not None
            return latest
        path = Path(self._resume)
        checkpoint = checkpoints.read_checkpoint(path)
        others = [each for each in files if each.resolve() != path.resolve()]
        # From an older one, the run would replace the later ones.
        self._continues_work_dir = len(others) < len(files) and checkpoints.is_latest(checkpoint, others)
        return checkpoint

    def _from_first_rank(self, read: Callable[[], Value]) -> Value:
        """Read on rank 0 and send the result to all, since other nodes need not have the file."""
        shared: list[Any] = [None]
        try:
            shared[0] = read() if self.rank == 0 else None
        except UserError as error:
            shared[0] = error
        broadcast_object_list(shared, group=long_wait_group())
        if isinstance(shared[0], UserError):
            raise shared[0]
        return shared[0]

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: OpenVocabularyDetector) -> nn.Module:
        wait_for_ranks()  # building the model may have read annotation tables
        model = model.to(get_device())
        if self._train_loop is None:
            return model
        if self.cfg.get("cuda_graphs"):
            _check_graphs_apply(model)
        sync_bn = self.cfg.get("sync_bn") if self.world_size > 1 else None
        if sync_bn is True:
            synchronise_batch_norms(model)
        elif sync_bn and model.device.type == "cuda":
            model = convert_sync_batchnorm(model, sync_bn)
        if not self.distributed:
            return revert_sync_batchnorm(model)
        if self.cfg.get("cuda_graphs"):  # the step averages the gradients itself
            for tensor in model.state_dict().values():
                broadcast(tensor)
            return model
        options = {"broadcast_buffers": False, "find_unused_parameters": self.cfg.get("find_unused_parameters", False)}
        options["device_ids"] = [model.device.index] if model.device.type == "cuda" else None
        return MODEL_WRAPPERS.build(
            {"type": "MMDistributedDataParallel", "module": model} | options | (model_wrapper_cfg or {})
        )

    def register_hook(self, hook: Hook | dict[str, Any], priority: str | int | None = None) -> None:
        if isinstance(hook, dict):  # MMDetection's names hold under either detector's scope
            kind = require_type(HOOKS, hook, "A hook")
            if advice := _UNFIT_HOOKS.get(kind.__name__):
                raise UserError(f"{kind.__name__} does not fit openvocab's models and loader. {advice}.")
            hook = dict(hook) | {"type": checkpoints.SoundCheckpointHook if kind is CheckpointHook else kind}
        super().register_hook(hook, priority)

    def dump_config(self) -> None:
        """Nothing yet: the work folder stays as it is until all of the config has proved sound."""

    @master_only
    def _prepare_work_dir(self) -> None:
        """Set an earlier run aside, and write the resolved settings, unless the config itself lies in the folder."""
        folder, source = Path(self.work_dir), Path(self.cfg.filename or "config.py")
        dumped = None if self.cfg.filename and source.parent.resolve() == folder.resolve() else folder / source.name
        if not self._continues_work_dir and (earlier := set_aside_earlier_run(folder, dumped)):
            self.logger.warning(f"The work folder had an earlier run, which is now in {earlier}")
        if dumped:
            with atomic_path(dumped) as partial:
                Config({name: value for name, value in self.cfg.items() if name in SETTINGS}).dump(partial)

    def _init_model_weights(self) -> None:
        """`build_model` has done it, and DDP has sent the result to every rank."""

    def _maybe_compile(self, target: str) -> None:
        if options := self.cfg.get("compile"):
            for part in self.detector.compiled_parts():
                part.compile(**({} if options is True else options))

    def scale_lr(self, optim_wrapper: OptimWrapper, auto_scale_lr: dict[str, Any] | None = None) -> None:
        """Scale the rates by the images of an optimizer step. MMEngine's own rule leaves out accumulation."""
        if not auto_scale_lr or not auto_scale_lr.get("enable"):
            return
        if "base_batch_size" not in auto_scale_lr:
            raise UserError("`auto_scale_lr` needs the `base_batch_size` that the config's rate is meant for.")
        total, base = self.train_dataloader.plan.total_batch, auto_scale_lr["base_batch_size"]
        for group in optim_wrapper.param_groups:
            group["lr"] *= total / base
        self.logger.info(f"The learning rate is scaled by {total} / {base} images a step.")

    def load_or_resume(self) -> None:
        if self._checkpoint:
            restore_run(self, self._checkpoint)
            self._checkpoint = None
        if self._train_loop is not None:  # a test's config is in its log folder
            self._prepare_work_dir()

    @master_only
    def save_checkpoint(
        self, out_dir: str, filename: str, *_: object, meta: dict[str, Any], save_optimizer: bool = True, **__: Any
    ) -> None:
        checkpoints.write_checkpoint(Path(out_dir, filename), checkpoints.gather_checkpoint(self, meta, save_optimizer))

    def saved_model(self, state: dict[str, Tensor]) -> SavedModel:
        """A state with this run's model config and class names."""
        known = self.train_dataloader.dataset.metainfo
        classes = self._kept_classes | dict(zip(known["classes"], known["prompts"], strict=True))
        return SavedModel(self.model_config, state, list(classes), list(classes.values()))

    def train(self) -> nn.Module:
        """Train, and write `model.safetensors`, with the moving average's weights if there is one."""
        with self._console():
            model = super().train()
        if self.rank == 0:
            path = Path(self.work_dir, "model.safetensors")
            self.saved_model(checkpoints.gather_checkpoint(self, {}, optimizer=False)["state_dict"]).write(path)
            self.logger.info(f"The model is {path}\nThe log is {self.logger.log_file}")
        return model

    def test(self) -> dict[str, float]:
        with self._console():
            metrics = super().test()
        self.logger.info(f"The metrics are in {Path(self.work_dir, 'metrics.json')}\nThe log is {self.logger.log_file}")
        return metrics

    def _console(self) -> closing[ConsoleHook]:
        hook = ConsoleHook()
        self.register_hook(hook)
        return closing(hook)


def _check_samples_repeat(dataloader: dict[str, Any]) -> None:
    """Features are kept under their pixels, so with random augmentation they would fill the disk and never be read."""
    settings = Augmentation(**dataloader.get("augmentation") or {})
    amounts = settings.scale, settings.translate, settings.copy_paste, *settings.hsv
    if dataloader.get("pipeline") or settings.mosaic or any(amounts):
        raise UserError(
            "`feature_cache` needs the same pixels in every epoch. Remove train_dataloader.pipeline, and set "
            "train_dataloader.augmentation to dict(mosaic=False, scale=0, translate=0, hsv=(0, 0, 0), copy_paste=0)."
        )


def _check_graphs_apply(model: OpenVocabularyDetector) -> None:
    if model.device.type == "cpu":
        raise UserError("`cuda_graphs` needs a GPU, and this run is on the CPU. Set cuda_graphs=False.")
    if not model.has_fixed_shapes or not model.text_encoder.frozen:
        what = type(model).__name__ if model.text_encoder.frozen else "a text encoder that is trained"
        raise UserError(f"CUDA graphs can't hold the training step of {what}. Set cuda_graphs=False.")
    if get_world_size() > 1 and model.device.type == "cuda" and get_backend() != "nccl":
        raise UserError("CUDA graphs can hold only NCCL's collectives. Use that backend, or set cuda_graphs=False.")
