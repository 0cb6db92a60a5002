"""The report's charts, as SVG."""

import io
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from openvocab.evaluation.mistakes import ThresholdCurve
from openvocab.files import read_text

Curves = Mapping[str, Mapping[int, float]]

_INCHES = (4.2, 3)  # at a phone's width the text keeps its size


class Chart(NamedTuple):
    """title: what the chart shows, for those who can't see it. svg: the file's content."""

    title: str
    svg: bytes


def logged_curves(work_dir: Path) -> dict[str, dict[int, float]]:
    """Give each logged scalar's value by step, or by epoch for a metric, over all of a run's logs.

    Where a run went back to a checkpoint, what it had logged after that is dropped.
    """
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for path in sorted(work_dir.glob("*/vis_data/scalars.json")):
        for line in read_text(path).splitlines():
            try:
                record = json.loads(line)
            except json.JSONDecodeError:  # the run was killed while it wrote this
                continue
            step = record.pop("step")
            for name, value in record.items():
                curve = curves[name]
                while curve and next(reversed(curve)) >= step:
                    curve.popitem()
                curve[step] = value
    return curves


def accuracy_chart(logged: Curves, before: Mapping[str, float] | None, kept_epoch: int) -> Chart:
    """Plot AP and AP50 by epoch.

    logged: from `logged_curves`.
    before: the metrics of the starting model, which stand at epoch 0.
    kept_epoch: is marked.
    """
    axes = _new_axes("Validation accuracy by epoch", "Epoch")
    axes.axvline(kept_epoch, color="grey", linestyle=":", label="kept model")
    curves = {name: {**({0: before[name]} if before else {}), **logged.get(name, {})} for name in ("AP", "AP50")}
    _plot_by_epoch(axes, curves)
    axes.set_ylim(0, 1.02)
    return _finish(axes)


def loss_chart(logged: Curves) -> Chart:
    """Plot each loss's mean over an epoch. `logged` is from `logged_curves`."""
    axes, curves = _new_axes("Training loss by epoch", "Epoch"), {}
    for name in filter(lambda name: name.startswith("loss_"), logged):
        by_epoch = defaultdict(list)
        for step, value in logged[name].items():
            by_epoch[int(logged["epoch"][step])].append(value)
        curves[name] = {epoch: fmean(values) for epoch, values in by_epoch.items()}
    _plot_by_epoch(axes, curves)
    axes.set_ylim(0, None)
    return _finish(axes)


def threshold_chart(curve: ThresholdCurve, threshold: float) -> Chart:
    """Plot precision, recall and F1 by threshold, and mark the model's."""
    axes, counts = _new_axes("Precision and recall by threshold", "Score threshold"), curve.counts
    axes.axvline(threshold, color="grey", linestyle=":", label="default")
    has_detections = counts.right + counts.wrong > 0
    for name, values in (("precision", counts.precision), ("recall", counts.recall), ("F1", counts.f1)):
        axes.plot(curve.thresholds[has_detections], values[has_detections], label=name)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    return _finish(axes)


def _new_axes(title: str, xlabel: str) -> Axes:
    axes = Figure(_INCHES, layout="constrained").subplots()
    axes.set(title=title, xlabel=xlabel)
    axes.grid(alpha=0.3)
    return axes


def _plot_by_epoch(axes: Axes, curves: Curves) -> None:
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), ".-", label=name)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _finish(axes: Axes) -> Chart:
    axes.legend(fontsize="small")
    assert isinstance(axes.figure, Figure)
    with mpl.rc_context({"svg.fonttype": "none"}):  # text stays text
        axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return Chart(axes.get_title(), file.getvalue())
