"""Keeping an earlier run's results when a new run starts in the same folder."""

from itertools import count
from pathlib import Path

_RESULTS = ["model.safetensors", "epoch_*.pth", "iter_*.pth", "best_*.pth", "last_checkpoint"]
_RESULTS += ["metrics.json", "metrics_by_class.json", "report.html"]


def set_aside_earlier_run(folder: Path, dumped_config: Path | None) -> Path | None:
    """Move an earlier run's results into a new subfolder, and return that. None if there is nothing to keep.

    dumped_config: where the new run will write its config, if anywhere.
    """
    results = [path for pattern in _RESULTS for path in folder.glob(pattern)]
    if dumped_config and dumped_config.exists():
        results.append(dumped_config)
    if not results:
        return None
    earlier = next(path for number in count(1) if not (path := folder / f"earlier_{number}").exists())
    earlier.mkdir()
    for path in results:
        path.rename(earlier / path.name)
    return earlier
