"""MMEngine's runner, with strict and safe loading, atomic saving, and distributed training on CPUs too."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from mmengine.device import get_device
from mmengine.dist import broadcast, broadcast_object_list, get_backend, get_world_size, master_only
from mmengine.hooks import CheckpointHook
from mmengine.model import convert_sync_batchnorm, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import Runner
from torch import Tensor, nn

from openvocab import compat  # noqa: F401
from openvocab.engine import checkpoints, evaluation_loop, optimizer, train_loop  # noqa: F401
from openvocab.engine.launch import long_wait_group, wait_for_ranks
from openvocab.engine.loader import build_datasets
from openvocab.errors import UserError
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.building import build_detector, load_state
from openvocab.models.loading import load_model
from openvocab.models.model_file import SavedModel
from openvocab.models.sync_batch_norm import synchronise_batch_norms

Value = TypeVar("Value")


class OpenVocabRunner(Runner):
    """Besides MMEngine's, it reads these keys of a config.

    load_from: any MODEL. load_fresh, load_dropped: see `load_state`.
    resume: True for the work folder's latest checkpoint if there is one, or a checkpoint's path.
    trainable: see `OpenVocabularyDetector.train_only`.
    compile: whether to `torch.compile` the parts of the model.
    cuda_graphs: whether CUDA graphs run each batch's forward and backward pass.
    sync_bn: True for our `SyncBatchNorm`, or one of MMEngine's names, which apply only on GPUs.
    """

    @property
    def detector(self) -> OpenVocabularyDetector:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def build_model(self, model: dict[str, Any]) -> OpenVocabularyDetector:
        """With its weights, since they may bring a text tower that DDP and the moving average must see."""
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
            self.model_config["learned"] = start.config["learned"] if start else self._training_prompts()
        detector = build_detector(self.model_config)
        if self._train_loop is not None and not self._checkpoint:
            detector.init_weights()
        if start:
            exceptions = [self.cfg.get(key, ()) for key in ("load_fresh", "load_dropped") if not self._checkpoint]
            load_state(detector, start.state, start.source, *exceptions)
        self._kept_classes: dict[str, str] = {}
        if self.cfg.get("trainable"):
            self._kept_classes = dict(zip(start.classes, start.prompts, strict=True)) if start else {}
            detector.train_only(self.cfg.trainable)
        return detector.to(memory_format=torch.channels_last)

    def _training_prompts(self) -> list[str]:
        tables = [dataset.table for dataset in build_datasets(self._train_dataloader["dataset"])]
        return list(dict.fromkeys(each[0] for table in tables for each in table.classes["prompts"].to_pylist()))

    def _find_checkpoint(self) -> dict[str, Any] | None:
        path = checkpoints.latest_checkpoint(Path(self.work_dir)) if self._resume is True else self._resume
        return checkpoints.read_checkpoint(Path(path)) if path else None

    def _from_first_rank(self, read: Callable[[], Value]) -> Value:
        """Other nodes need not have the file."""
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

    def register_hook(self, hook: Any, priority: Any = None) -> None:
        super().register_hook(hook, priority)
        for each in self.hooks:
            if isinstance(each, CheckpointHook) and each.max_keep_ckpts == 1:
                each.max_keep_ckpts = 2  # it deletes the oldest before it writes the newest

    def dump_config(self) -> None:
        """Never over the config itself, which may lie in the work folder."""
        if not self.cfg.filename or Path(self.cfg.filename).parent.resolve() != Path(self.work_dir).resolve():
            super().dump_config()

    def _init_model_weights(self) -> None:
        """`build_model` has done it, and DDP has sent the result to every rank."""

    def _maybe_compile(self, target: str) -> None:
        if self.cfg.get("compile"):
            for name, module in self.detector.named_modules():
                if name.endswith(("backbone", "neck", "bbox_head")):
                    module.compile()

    def load_or_resume(self) -> None:
        if self._checkpoint:
            checkpoints.restore_checkpoint(self, self._checkpoint)
            self._checkpoint = None

    @master_only
    def save_checkpoint(
        self, out_dir: str, filename: str, *_: Any, meta: dict[str, Any], save_optimizer: bool = True, **__: Any
    ) -> None:
        checkpoints.write_checkpoint(Path(out_dir, filename), checkpoints.gather_checkpoint(self, meta, save_optimizer))

    def saved_model(self, state: dict[str, Tensor]) -> SavedModel:
        known = self.train_dataloader.dataset.metainfo
        classes = self._kept_classes | dict(zip(known["classes"], known["prompts"], strict=True))
        return SavedModel(self.model_config, state, list(classes), list(classes.values()))

    def train(self) -> nn.Module:
        """Ends in `model.safetensors`, with the moving average's weights if there is one."""
        model = super().train()
        if self.rank == 0:
            path = Path(self.work_dir, "model.safetensors")
            self.saved_model(checkpoints.gather_checkpoint(self, {}, optimizer=False)["state_dict"]).write(path)
            self.logger.info(f"The model is in {path}")
        return model


def _check_graphs_apply(model: OpenVocabularyDetector) -> None:
    if model.device.type == "cpu":
        raise UserError("`cuda_graphs` needs a GPU, and this run is on the CPU. Set cuda_graphs=False.")
    if not model.has_fixed_shapes or not model.text_encoder.frozen:
        what = type(model).__name__ if model.text_encoder.frozen else "a text encoder that is trained"
        raise UserError(f"CUDA graphs can't hold the training step of {what}. Set cuda_graphs=False.")
    if get_world_size() > 1 and model.device.type == "cuda" and get_backend() != "nccl":
        raise UserError("CUDA graphs can hold only NCCL's collectives. Use that backend, or set cuda_graphs=False.")
