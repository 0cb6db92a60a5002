"""Finding all the files that a config names and this machine lacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openvocab.errors import UserError
from openvocab.files import data_path
from openvocab.loading.registries import nested_sections
from openvocab.plugins import named_model

_WEIGHTS_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".npz", ".safetensors")
_PROMPT_KEYS = ("learned", "templates")  # their texts may look like anything


def missing_files(config: Mapping[str, Any]) -> list[str]:
    """List each missing file or folder once. Weights that are downloaded by name are not looked for."""
    paths: list[Path] = []
    for stage in ("train", "val", "test"):
        for section in nested_sections([config.get(f"{stage}_dataloader"), config.get(f"{stage}_evaluator")]):
            paths += _data_files(section)
    for section in nested_sections(config.get("model")):
        weights = (value for key, value in section.items() if key not in _PROMPT_KEYS and _is_local(value))
        paths += [Path(each).expanduser() for each in weights]
    for start in (config.get("load_from"), config.get("resume")):
        if isinstance(start, str) and not _is_named_model(start):
            paths.append(Path(start))
    return [str(path) for path in dict.fromkeys(paths) if not path.exists()]


def _is_named_model(model: str) -> bool:
    try:
        return named_model(model) is not None
    except UserError:
        return False


def _data_files(section: Mapping[str, Any]) -> list[Path]:
    """What our datasets and their `model_boxes` read, and what MMDetection's datasets and metrics do."""
    ours = [section.get(key) for key in ("annotations", "images", "results")]
    root = section.get("data_root") or ""
    prefixes = section.get("data_prefix")
    below_root = [section.get("ann_file"), *(prefixes.values() if isinstance(prefixes, Mapping) else ())]
    paths = [Path(each) for each in (*ours, root) if each and isinstance(each, str | Path)]
    paths += [Path(root, each) for each in below_root if each and isinstance(each, str | Path)]
    return [data_path(path) for path in paths]


def _is_local(value: object) -> bool:
    """Whether a setting is a path to weights, and not a tag, an address or a name on a hub."""
    if not isinstance(value, str) or "://" in value:
        return False
    is_rooted = Path(value).is_absolute() or value.startswith(("./", "../", "~/", "data/", "work_dirs/"))
    return is_rooted or value.endswith(_WEIGHTS_SUFFIXES)
