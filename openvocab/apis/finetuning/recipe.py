"""The config for fine-tuning a model on a dataset."""

import math
from typing import Any

from mmengine.config import Config

from openvocab.apis.finetuning.best_model import BestModelHook
from openvocab.data.dataset import RegionTextDataset
from openvocab.engine.jobs import read_config
from openvocab.errors import UserError
from openvocab.models.building import build_detector, detector_class, with_learned
from openvocab.threads import core_count

LEARNED_LR = 0.01
NO_AUGMENTATION: dict[str, Any] = {"mosaic": False, "scale": 0, "translate": 0, "flip": 0, "hsv": (0, 0, 0)}
_EXTENSION_WIDTH, _EXTENSION_LR = 32, 0.005
_STEPS = {"full": 2000, "extend": 600, "prompts": 300}
_BATCH_SIZE = 8
_VALIDATIONS = 10


def model_settings(model: dict[str, Any], dataset: RegionTextDataset, mode: str) -> dict[str, Any]:
    """Give the model's config, and what of it is new and is trained. Every mode learns the classes' embeddings."""
    table = dataset.table
    model = with_learned(model, [each[0] for each in table.classes["prompts"].to_pylist()])
    model["text_encoder"] = model["text_encoder"] | ({"frozen": True} if "frozen" in model["text_encoder"] else {})
    if model.get("square", True):  # on this data, validation and `evaluate` pad as `predict` does
        model["square"] = "unless_learned"
    if mode == "prompts":
        return {"model": model, "trainable": ["learned."]}
    if mode == "extend":
        model["extensions"] = [*model.get("extensions", ()), _EXTENSION_WIDTH]
        detector = build_detector(model)
        if not (added := detector.prefixes(detector.extension_heads()[-1:])):
            raise UserError(f"{model['type']} has no heads for --mode extend. Use --mode prompts or full.")
        return {"model": model, "trainable": ["learned.", *added], "load_fresh": added}
    model.pop("antialias", None)  # training shrinks images with it, so prediction must from now on
    # A mask head that is left out of training would no longer fit the features.
    with_masks = build_detector(model | {"masks": True})
    mask_layers = with_masks.prefixes(with_masks.mask_layers())
    model["masks"] = bool(mask_layers) and table.regions["mask"].null_count < table.regions.num_rows
    return {"model": model, "load_fresh": mask_layers, "load_dropped": mask_layers}


def _imports(config: Config | None) -> list[str]:
    """Give the modules that a config's `custom_imports` names."""
    imports = (config.get("custom_imports") or {}).get("imports", []) if config else []
    return [imports] if isinstance(imports, str) else list(imports)


def finetuning_config(
    settings: dict[str, Any],
    data: dict[str, dict[str, Any]],
    images: int,
    mode: str,
    epochs: int | None,
    scratch: Config | None,
) -> Config:
    """Build the whole config, with a schedule that suits the dataset's size.

    settings: from `model_settings`.
    data: the "train" and "val" datasets.
    images: how many are trained on.
    mode, epochs: as for `finetune`.
    scratch: the config that the model comes from, if it has no weights yet.
    """
    batch_size = min(_BATCH_SIZE, images)
    steps_per_epoch = math.ceil(images / batch_size)
    epochs = epochs or max(3, min(300, round(_STEPS[mode] / steps_per_epoch)))
    kind = detector_class(settings["model"])
    unvaried = not kind.finetuning.augment_when_frozen and mode != "full"  # then validation is what takes the time
    steps, interval = epochs * steps_per_epoch, math.ceil(epochs / (2 if unvaried else _VALIDATIONS))
    augmentation = {"mosaic_off_epochs": math.ceil(epochs / 5), "hsv": (0.015, 0.4, 0.4)}
    lr = kind.finetuning.lr if mode == "full" else _EXTENSION_LR
    if scratch:
        lr = scratch.optim_wrapper.optimizer.lr

    config = read_config("configs/_base_/runtime.py")
    config.merge_from_dict(
        settings
        | {
            "default_scope": kind.scope,
            "custom_imports": {"imports": [*_imports(scratch), BestModelHook.__module__]},
            "train_dataloader": {
                "dataset": data["train"],
                "batch_size": batch_size,
                "total_batch_size": batch_size,
                "num_workers": min(4, core_count() // 2),
                "vocabulary_size": None,
                "synonyms": False,
                "augmentation": NO_AUGMENTATION if unvaried else augmentation,
            },
            **{f"{stage}_dataloader": {"dataset": data["val"]} for stage in ("val", "test")},
            **{f"{stage}_evaluator": {"protocol": None} for stage in ("val", "test")},
            "train_cfg": {"max_epochs": epochs, "val_interval": interval},
            "optim_wrapper": {
                "optimizer": {"lr": lr, "weight_decay": 0.05},
                "paramwise_cfg": {"custom_keys": {"learned.": {"lr_mult": LEARNED_LR / lr, "decay_mult": 0}}},
                "max_grad_norm": 10,
            },
            "param_scheduler": [{"type": "WarmupLinearLR", "warmup": 0.05, "by_epoch": False}],
            # By the last step, the average is over about the last 50 steps.
            "custom_hooks": [
                {"type": "EMAHook", "ema_type": "FusedExpMomentumEMA", "gamma": steps / 4, "priority": 49},
                {"type": BestModelHook.__name__},
            ],
            "default_hooks": {"logger": {"interval": min(50, steps_per_epoch)}, "checkpoint": {"interval": interval}},
        }
    )
    return config
