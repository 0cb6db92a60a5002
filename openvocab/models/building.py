"""Building a detector from a config, and filling it with weights strictly."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS, TASK_UTILS, DefaultScope, Registry
from torch import Tensor

from openvocab.errors import UserError, some_of
from openvocab.loading.registries import type_suggestion
from openvocab.models.base import OpenVocabularyDetector
from openvocab.plugins import register_parts
from openvocab.text.matching import match_prompts

# They make MMEngine import a package or fetch a checkpoint, and a finished model needs neither.
_UNSTORED_KEYS = ("_scope_", "init_cfg")


def detector_class(config: Mapping[str, Any]) -> type[OpenVocabularyDetector]:
    """Find the detector that a config's `model` names."""
    register_parts()
    kind = _registered(config.get("type"))
    if not (isinstance(kind, type) and issubclass(kind, OpenVocabularyDetector)):
        raise UserError(f"{config.get('type')!r} is not a detector that an installed package registers.")
    return kind


def build_detector(config: Mapping[str, Any]) -> OpenVocabularyDetector:
    """Build a config's `model`, with random weights."""
    kind = detector_class(config)
    with DefaultScope.overwrite_default_scope(kind.scope):
        try:
            return kind(**{key: value for key, value in config.items() if key != "type"})
        except (TypeError, KeyError) as error:
            raise UserError(f"The model's config does not fit its parts: {error}") from error


def with_learned(model: dict[str, Any], prompts: list[str]) -> dict[str, Any]:
    """Give a model's config with a learned part for these prompts too. Another spelling keeps the part it has."""
    known = [] if model.get("learned") == "classes" else model.get("learned", [])
    # Two of the prompts never share a part: they may be two classes of a dataset.
    others = [name for name in known if name not in prompts]
    respelled = match_prompts(prompts, others, lambda some: MODELS.build(model["text_encoder"]).embed(some))
    uses = Counter(respelled.values())
    new = [prompt for prompt in prompts if prompt not in respelled or uses[respelled[prompt]] > 1]
    return model | {"learned": list(dict.fromkeys([*known, *new]))}


def part_class(config: Mapping[str, Any], registry: Registry) -> type:
    """Find a config's `type` in the current scope of `registry`, or else in that of any OpenMMLab package."""
    name = config["type"]
    with registry.switch_scope_and_registry(config.get("_scope_")) as scoped:
        kind = scoped.get(name) if isinstance(name, str) else name
    kind = kind or _registered(name)
    if kind is None:
        advice = type_suggestion(name, [registry])
        raise UserError(f"{name!r} is not a model part that an installed package registers.{advice}")
    return kind


def storable(config: Any, dropped: Sequence[str] = _UNSTORED_KEYS) -> Any:
    """Convert a model's config to plain JSON values, without the keys in `dropped`."""
    if isinstance(config, Mapping):
        return {key: storable(value, dropped) for key, value in config.items() if key not in dropped}
    if isinstance(config, list | tuple):
        return [storable(value, dropped) for value in config]
    return config.__name__ if isinstance(config, type) else config


def check_parts(config: Any, source: object, top: bool = True) -> None:
    """Refuse a stored config that names anything but registered model parts: registries import any dotted name.

    source: where the config came from, for messages.
    top: whether it is the whole model's config, which alone may name a detector.
    """
    if isinstance(config, dict):
        if "type" in config:
            kind = _registered(config["type"])
            # Some of MMDetection's whole detectors evaluate a config file that they are given.
            if kind is None or (not top and isinstance(kind, type) and issubclass(kind, BaseModel)):
                raise UserError(
                    f"{source} names {config['type']!r}, which is not a model part of any installed package. "
                    "It was not loaded. If you trust the file, install the package that it was trained with."
                )
        if unsafe := [key for key in _UNSTORED_KEYS if key in config]:
            raise UserError(f"{source} has the key {unsafe[0]!r} in its config, which no model file may have.")
        config = list(config.values())
    if isinstance(config, list):
        for value in config:
            check_parts(value, source, top=False)


def _registered(name: object) -> type | None:
    """Look a part up in all registries, without importing anything."""
    if not isinstance(name, str):
        return name if isinstance(name, type) else None
    scope, _, name = name.rpartition(".")
    registries: list[Registry] = [MODELS, TASK_UTILS]
    for registry in registries:
        if scope in ("", registry.scope) and name in registry.module_dict:
            return registry.module_dict[name]
        registries += registry.children.values()
    return None


def join_attention_inputs(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join the three projections that transformers keeps into the one that `nn.MultiheadAttention` has."""
    state = dict(state)
    for key in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return state


def describe_mismatches(mismatches: Mapping[str, Sequence[str]]) -> str:
    """Give a sentence that names a few keys of each kind of mismatch. It is empty if there are none."""
    found = [f"{kind}: {some_of(keys, 3)}" for kind, keys in mismatches.items() if keys]
    return f"Keys {'; '.join(found)}." if found else ""


def fills_network(model: OpenVocabularyDetector, state: dict[str, Tensor]) -> bool:
    """Tell whether `load_state` would leave no weight as it is, apart from the text encoder's."""
    wanted = model.state_dict()
    unfilled = wanted.keys() - _fitting(model.adapt_state(state), wanted).keys()
    return all(key.startswith("text_encoder.") for key in unfilled)


def _fitting(state: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if key in wanted and value.shape == wanted[key].shape}


def load_state(
    model: OpenVocabularyDetector,
    state: dict[str, Tensor],
    source: object,
    fresh: Sequence[str] = (),
    dropped: Sequence[str] = (),
) -> None:
    """Fill `model` with the weights of `state`. Any mismatch is an error, unless `fresh` or `dropped` allows it.

    source: where the weights came from, for messages.
    fresh: substrings of keys that may be missing from `state`, or of another shape there. They keep their values.
    dropped: substrings of keys that the model may lack.
    """
    if any(key.startswith("text_encoder.tower.") for key in state):
        model.text_encoder.own_tower()
    else:
        fresh = [*fresh, "text_encoder.tower."]  # it has the named weights
    wanted, state = model.state_dict(), model.adapt_state(state)
    fitting = _fitting(state, wanted)
    unfilled = [key for key in wanted if key not in fitting and not any(part in key for part in fresh)]
    mismatches = {
        "missing": [key for key in unfilled if key not in state],
        "of another shape": [key for key in unfilled if key in state],
        "unexpected": [key for key in state if key not in wanted and not any(part in key for part in dropped)],
    }
    if found := describe_mismatches(mismatches):
        raise UserError(
            f"{source} does not fit the model. {found} "
            "Use the config of its architecture, or list the modules in `load_fresh` and `load_dropped`."
        )
    model.load_state_dict(wanted | fitting)
