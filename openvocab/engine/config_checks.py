"""Refusing the settings of a config that would do nothing, and explaining those that its parts reject."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.config import Config
from mmengine.registry import (
    DATASETS,
    HOOKS,
    LOOPS,
    METRICS,
    MODELS,
    OPTIMIZERS,
    PARAM_SCHEDULERS,
    TASK_UTILS,
    TRANSFORMS,
)
from mmengine.runner import Runner

from openvocab.engine.loader import LOADER_KEYS
from openvocab.engine.optimizer import MixedPrecisionOptimWrapper
from openvocab.errors import UserError, check_keys, suggestion
from openvocab.loading.registries import nested_sections, type_suggestion
from openvocab.plugins import plugin_packages

_OUR_SETTINGS = ["load_fresh", "load_dropped", "trainable", "feature_cache", "compile", "cuda_graphs", "sync_bn"]
_MMENGINES_OTHER_SETTINGS = [
    "custom_imports",
    "find_unused_parameters",
    "model_wrapper_cfg",
]
SETTINGS = sorted({*inspect.signature(Runner).parameters, *_OUR_SETTINGS, *_MMENGINES_OTHER_SETTINGS} - {"cfg"})

# Where the settings go that people put at the top level, from MMDetection's habit or by mistake.
_PLACES = {
    "train_pipeline": "train_dataloader.pipeline",
    "pipeline": "train_dataloader.pipeline",
    "test_pipeline": "model.input_size, since evaluation has no pipeline",
    "val_pipeline": "model.input_size, since evaluation has no pipeline",
    "img_scale": "model.input_size",
    "input_size": "model.input_size",
    "data_root": "a dataset's `annotations` and `images`, or OPENVOCAB_DATA",
    "metainfo": "a dataset's `classes`",
    "num_classes": "nothing, since the classes come from the data",
    "max_epochs": "train_cfg.max_epochs",
    "max_iters": "train_cfg.max_iters",
    "val_interval": "train_cfg.val_interval",
    "batch_size": "train_dataloader.batch_size",
    "train_batch_size_per_gpu": "train_dataloader.batch_size",
    "total_batch_size": "train_dataloader.total_batch_size",
    "num_workers": "train_dataloader.num_workers",
    "lr": "optim_wrapper.optimizer.lr",
    "base_lr": "optim_wrapper.optimizer.lr",
    "weight_decay": "optim_wrapper.optimizer.weight_decay",
    "optimizer": "optim_wrapper.optimizer",
    "paramwise_cfg": "optim_wrapper.paramwise_cfg",
    "clip_grad": "optim_wrapper.clip_grad",
    "optimizer_config": "optim_wrapper.clip_grad",
    "fp16": "optim_wrapper.precision",
    "lr_config": "param_scheduler",
    "vis_backends": "visualizer.vis_backends",
    "seed": "randomness.seed",
    "resume_from": "--resume",
    "epochs": "train_cfg.max_epochs",
    "hooks": "custom_hooks",
    "evaluation": "val_evaluator",
    "checkpoint_config": "default_hooks.checkpoint",
    "precision": "optim_wrapper.precision",
    "masks": "model.masks",
    "activation_checkpointing": "a smaller train_dataloader.batch_size, which accumulation makes up for",
    "efficient_conv_bn_eval": "the backbone's `frozen`",
    "runner_type": "nothing, since the runner is openvocab's own",
    "tta_model": "nothing, since there is no test-time augmentation",
}
# MMEngine's own parts that would run, but that know nothing of our batches.
_STOCK_PARTS = {
    "optim_wrapper.type": ("OptimWrapper", "AmpOptimWrapper", "ApexOptimWrapper"),
    "train_cfg.type": ("EpochBasedTrainLoop", "IterBasedTrainLoop"),
    "val_cfg.type": ("ValLoop",),
    "test_cfg.type": ("TestLoop",),
}
_REPLACED_KEYS = {
    "optim_wrapper.accumulative_counts": "train_dataloader.total_batch_size",
    "optim_wrapper.loss_scale": "optim_wrapper.precision",
    "optim_wrapper.dtype": "optim_wrapper.precision",
    "train_cfg.by_epoch": "train_cfg.max_epochs or max_iters",
    "train_dataloader.sampler": "randomness.seed, or train_dataloader.balance",
    "train_dataloader.batch_sampler": "train_dataloader.batch_size",
}
_NESTED_SETTINGS = {
    "env_cfg": ["cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"],
    "env_cfg.dist_cfg": ["backend", "timeout"],
    "train_dataloader": LOADER_KEYS,
    "optim_wrapper": [
        "type",
        "constructor",
        "paramwise_cfg",
        *inspect.signature(MixedPrecisionOptimWrapper).parameters,
    ],
    "auto_scale_lr": ["enable", "base_batch_size"],
    "randomness": ["seed", "diff_rank_seed", "deterministic"],
}
_REGISTRIES = [MODELS, TASK_UTILS, TRANSFORMS, DATASETS, METRICS, HOOKS, LOOPS, OPTIMIZERS, PARAM_SCHEDULERS]


def check_settings(config: Config, options: Iterable[str] = ()) -> None:
    """Refuse top-level keys that look like settings and that nothing reads. Helper variables are legal.

    options: the dotted keys that the command line has changed. No helper variable can take effect from there.
    """
    for name in (option.partition(".")[0] for option in options):
        if name not in SETTINGS:
            raise UserError(f"--cfg-options changes `{name}`, which is no setting.{_advice(name)}")
    sections = list(nested_sections([config[name] for name in SETTINGS if name in config]))
    code = re.sub("#.*", "", config.text or "")
    for name, value in config.items():
        if name in SETTINGS or re.search(rf"\b{re.escape(name)}\b(?![\"']?\s*(=[^=]|:))", code):
            continue  # it is read
        # A config that MMEngine has dumped has its helpers' values in the place of their names.
        key = _PLACES.get(name, name).rpartition(".")[2]
        values_in_place = [section[key] for section in sections if key in section]
        if value not in values_in_place and (_advice(name) or values_in_place):
            advice = _advice(name) or " Put it inside the setting that it belongs to, such as `model`."
            raise UserError(f"The config sets `{name}`, and nothing reads it.{advice}")
    for path, replacement in _REPLACED_KEYS.items():
        if _at(config, path) is not None:
            raise UserError(f"openvocab has no `{path}`. Set {replacement}.")
    _check_pretrained_parts(config.get("model", {}))
    for path, keys in _NESTED_SETTINGS.items():
        check_keys(path, _at(config, path) or (), keys)
    for path, stock_types in _STOCK_PARTS.items():
        if _at(config, path) in stock_types:
            raise UserError(
                f"`{path}` is {_at(config, path)}, which can't run openvocab's detectors. Leave the type out: ours "
                "takes max_epochs or max_iters in train_cfg, and precision and clip_grad in optim_wrapper."
            )


def _check_pretrained_parts(model: dict[str, Any]) -> None:
    """MMEngine would load these leniently, and train from random weights if they don't fit."""
    in_backbones = [id(each) for section in nested_sections(model) for each in nested_sections(section.get("backbone"))]
    for section in nested_sections(model):
        if section.get("type") == "Pretrained" and id(section) not in in_backbones:
            raise UserError("Only a backbone takes a Pretrained `init_cfg`. Start the other parts with `load_from`.")


def _at(config: Config, path: str) -> Any:
    """The value of a dotted key, or None."""
    value = config
    for key in path.split("."):
        value = (value or {}).get(key)
    return value


def _advice(name: str) -> str:
    return f" Set {_PLACES[name]}." if name in _PLACES else suggestion(name, SETTINGS, cutoff=0.8)


@contextmanager
def explaining_config_mistakes() -> Iterator[None]:
    """Turn a part's refusal of a key or a type into one message. Parts are built as the job goes on."""
    try:
        yield
    except (TypeError, KeyError, UserError) as error:
        text = str(error).strip("\"'")
        if key := re.search(r"nexpected keyword argument '(\w+)", text):
            advice = suggestion(key[1], _keys_of_parts() - {key[1]}, cutoff=0.8)
            raise UserError(f"The config has the key `{key[1]}`, which its part does not take.{advice}") from error
        if kind := re.search(r"([\w.]+) is not in the .+? registry", text):
            advice = type_suggestion(kind[1], _REGISTRIES)
            raise UserError(f"The config names the type {kind[1]}, which is not registered.{advice}") from error
        if isinstance(error, UserError) or not re.search(r"(__init__|open_dataset)\(\) missing", text):
            raise
        raise UserError(f"The config does not fit its parts: {text}") from error


def _keys_of_parts() -> set[str]:
    """The arguments of all that our packages define, with their bases'. A part passes keys on to others."""
    packages, keys = plugin_packages(), {"lr", "momentum", "weight_decay", "betas", "interval", "max_keep_ckpts"}
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages]
    for value in (each for module in modules for each in vars(module).values()):
        if inspect.isclass(value):
            keys.update(getattr(value, "__struct_fields__", ()))
        functions = [base.__init__ for base in value.__mro__] if inspect.isclass(value) else [value]  # type: ignore[misc]
        keys.update(key for each in filter(inspect.isfunction, functions) for key in inspect.signature(each).parameters)
    return keys
