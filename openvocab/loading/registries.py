"""Finding MMDetection's transforms, datasets and metrics by name, whichever scope the detector has set."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from mmengine.registry import DefaultScope, Registry

from openvocab import compat  # noqa: F401
from openvocab.errors import UserError, suggestion

_SCOPES = ("mmdet", "mmyolo")


def find_type(registry: Registry, name: str | type) -> type | None:
    """Look a type up. A name without a prefix means MMDetection's (or MMCV's or MMEngine's), or else MMYOLO's.

    registry: one of MMEngine's root registries. A user's own class may be in it, or in either child.
    """
    if not isinstance(name, str):
        return name
    for child in _children(registry):
        if found := child.get(name):
            return found
    return None


def require_type(registry: Registry, config: object, section: str) -> type:
    """Give the class that a config names, or raise a `UserError`.

    section: where the config stands, for the message.
    """
    if not isinstance(config, dict) or "type" not in config:
        raise UserError(f"{section} needs dicts with a `type`, and has {config!r}.")
    if found := find_type(registry, config["type"]):
        return found
    advice = type_suggestion(config["type"], [registry]) or " Name its module in `custom_imports`."
    raise UserError(f"{section}: {config['type']} is not a registered {registry.name}.{advice}")


def type_suggestion(name: str, registries: Iterable[Registry]) -> str:
    """Give a `suggestion` for a type that was not found: the scope that has it, or else the nearest name.

    registries: MMEngine's root registries. Their children are searched too.
    """
    searched = (each for registry in registries for each in (*registry.children.values(), registry))
    scopes = {known: each.scope for each in searched for known in each.module_dict}
    bare = name.rpartition(".")[2]
    return f" Did you mean {scopes[bare]}.{bare}?" if bare in scopes else suggestion(bare, scopes)


def build_part(registry: Registry, config: dict[str, Any], section: str) -> Any:
    """Build a transform, dataset or metric, and the parts nested in it, with `find_type`'s rule for names."""
    kind = require_type(registry, config, section)
    arguments = {key: _qualified(registry, value) for key, value in config.items() if key not in ("type", "_scope_")}
    with _explaining_mistakes(f"{section}: {kind.__name__}"), DefaultScope.overwrite_default_scope(_SCOPES[0]):
        return kind(**arguments)


def nested_sections(value: object) -> Iterator[dict[str, Any]]:
    """Yield every dict in a part of a config, outermost first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from nested_sections(each)


def nested_configs(value: object) -> Iterator[dict[str, Any]]:
    """Yield every dict with a `type` in a part of a config, outermost first."""
    return (section for section in nested_sections(value) if "type" in section)


def _children(registry: Registry) -> Iterator[Registry]:
    """Lazily, so that MMYOLO is imported only for a name that MMDetection lacks."""
    for scope in _SCOPES:
        import_module(f"{scope}.registry")
        yield registry.children[scope]


def _qualified(registry: Registry, value: object) -> object:
    """A copy of a config in which the types that MMDetection's scope would not find are classes."""
    if isinstance(value, list | tuple):
        return type(value)(_qualified(registry, each) for each in value)
    if not isinstance(value, dict):
        return value
    config = {key: _qualified(registry, each) for key, each in value.items() if key != "_scope_"}
    name = config.get("type")
    if isinstance(name, str) and not next(_children(registry)).get(name):
        config["type"] = find_type(registry, name) or name
    return config


@contextmanager
def _explaining_mistakes(what: str) -> Iterator[None]:
    """OpenMMLab's constructors check their arguments with assertions and built-in errors."""
    try:
        yield
    except (TypeError, ValueError, KeyError, AssertionError, OSError, ImportError) as error:
        raise UserError(f"{what} could not be built: {error or repr(error)}. Correct its config.") from error
