"""Reading a dataset of MMDetection into annotation tables. Its own pipeline and `__getitem__` never run."""

import io
import logging
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from openvocab import compat  # noqa: F401  # MMDetection can't be imported without it

# isort: split
import msgspec
import numpy as np
import pyarrow as pa
from mmdet.datasets import CocoDataset
from mmengine.dataset import BaseDataset, ClassBalancedDataset, ConcatDataset, RepeatDataset
from mmengine.registry import DATASETS

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.readers import coco
from openvocab.data.records import IdIndex
from openvocab.data.table import AnnotationTable, Faults, join_tables, with_columns
from openvocab.errors import UserError, check_keys, some_of
from openvocab.files import data_path
from openvocab.loading.registries import build_part, require_type
from openvocab.loading.transforms import is_built_in_step
from openvocab.media.images import image_size
from openvocab.text.vocabulary import clean

logger = logging.getLogger(__name__)

_UNSUPPORTED_KEYS = {
    "proposal_file": "Proposals go in the `model_boxes` of a dataset with `annotations`",
    "backend_args": "Images are read from local files",
    "caption_prompt": "A class is prompted with its name",
    "batch_shapes_cfg": "The model's config decides the shape of an input",
    "max_refetch": "The loader replaces a sample that the pipeline rejects",
}
_SAME_BOX_PIXELS = 1e-3


@runtime_checkable
class _ListsAnnotations(Protocol):
    """What MMEngine's `BaseDataset` and its wrappers, which are no subclasses of it, have in common."""

    def full_init(self) -> None: ...

    def get_data_info(self, index: int) -> dict[str, Any]: ...


def read_mmdet_dataset(config: dict[str, Any]) -> list[RegionTextDataset]:
    """Build a `DATASETS` config and read its annotations. Gives several datasets if it joins different classes."""
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        dataset = build_part(DATASETS, _checked(config), "dataset")
        if isinstance(dataset, RegionTextDataset):
            return [dataset]
        if not isinstance(dataset, _ListsAnnotations):
            raise UserError(f"{config['type']} does not list its annotations. Derive it from mmdet's BaseDetDataset.")
        dataset.full_init()
    parts = _parts(dataset)
    first = parts[0].table
    if len(parts) > 1 and all((part.table.kind, part.table.names) == (first.kind, first.names) for part in parts):
        return [replace(parts[0], table=join_tables([part.table for part in parts]))]
    return parts


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    """A copy without pipelines, with `OPENVOCAB_DATA` applied. Settings that would do nothing are refused."""
    is_ours = config.get("type", "RegionTextDataset") == "RegionTextDataset"
    kind = None if is_ours else require_type(DATASETS, config, "dataset")
    if kind is None or ("annotations" in config and "annotations" not in signature(kind).parameters):
        raise UserError(
            "`annotations` is for openvocab's own dataset, which has no `type` and goes in no wrapper: a list mixes "
            "several, and `balance` repeats images. If the key comes from a base config, add _delete_=True."
        )
    name = kind.__name__
    for key, advice in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise UserError(f"{name}'s `{key}` is not supported. {advice}, so remove it.")
    if kind.__module__.startswith(("mmdet.", "mmyolo.")):
        check_keys(
            f"{name}'s filter_cfg", config.get("filter_cfg") or (), ["filter_empty_gt", "min_size", "bbox_min_size"]
        )
    if config.get("data_prefix", {}).get("seg"):
        raise UserError(f"{name}'s `data_prefix.seg` is not supported. No model reads semantic maps, so remove it.")
    steps = [step["type"] for step in config.get("pipeline") or () if not is_built_in_step(step, f"{name}'s pipeline")]
    if steps:
        raise UserError(
            f"{name}'s own `pipeline` would not run: {some_of(steps)}. Move training transforms to "
            "`train_dataloader.pipeline`. For evaluation remove them: images are resized to the model's `input_size`."
        )

    checked = dict(config)
    if "pipeline" in config:
        checked["pipeline"] = []
    if "dataset" in config:
        checked["dataset"] = _checked(config["dataset"])
    if "datasets" in config:
        checked["datasets"] = [_checked(each) for each in config["datasets"]]
    if config.get("data_root"):
        checked["data_root"] = str(data_path(config["data_root"]))
    else:
        if config.get("ann_file"):
            checked["ann_file"] = str(data_path(config["ann_file"]))
        if config.get("data_prefix"):
            checked["data_prefix"] = {key: path and str(data_path(path)) for key, path in config["data_prefix"].items()}
    return checked


def _parts(dataset: BaseDataset) -> list[RegionTextDataset]:
    """The datasets inside any wrappers, with each image as often as the wrappers repeat it."""
    if isinstance(dataset, ConcatDataset):
        return [part for each in dataset.datasets for part in _parts(each)]
    if not isinstance(dataset, RepeatDataset | ClassBalancedDataset):
        return [_read(dataset)]
    if isinstance(dataset, RepeatDataset):
        repeats = np.full(len(dataset.dataset), dataset.times)
    else:
        repeats = np.bincount(dataset.repeat_indices, minlength=len(dataset.dataset))
    parts = _parts(dataset.dataset)
    ends = np.cumsum([len(part) for part in parts])
    return [
        replace(part, table=part.table.take_images(np.arange(len(part)).repeat(own_repeats)))
        for part, own_repeats in zip(parts, np.split(repeats, ends[:-1]), strict=True)
    ]


def _read(dataset: BaseDataset) -> RegionTextDataset:
    source = type(dataset).__name__
    if isinstance(dataset, BaseDataset) and dataset.ann_file:
        source = str(dataset.ann_file)
    metainfo = dataset.metainfo
    if not metainfo.get("classes"):
        raise UserError(f"{source} has no class names to prompt with. Give it metainfo=dict(classes=[...]).")
    if not len(dataset):
        raise UserError(f"{source} has no image. Check its `ann_file`, `metainfo` and `filter_cfg`.")

    images, regions = _columns(dataset, source)
    names = [clean(name) for name in metainfo["classes"]]
    table = AnnotationTable.build(source, "detection", {"name": names}, images, regions, Faults())
    if isinstance(dataset, CocoDataset) and (annotated := _coco_file(dataset)) is not None:
        table = _with_file_details(table, annotated, dataset.cat_ids)
    if ((table.labels < 0) | (table.labels >= len(table.names))).any():
        raise UserError(
            f"{source} has a `bbox_label` that is none of its {len(table.names)} classes. Check `metainfo`."
        )
    first_file = Path(images["file"][0])
    if not first_file.parent.is_dir():
        raise UserError(f"The images of {source}, such as {first_file}, are missing. Check `data_root`, `data_prefix`.")
    return RegionTextDataset(table, [Path(first_file.anchor)], metainfo)


def _columns(dataset: BaseDataset, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns of images and regions, from each image's `get_data_info`."""
    images: dict[str, Any] = defaultdict(list)
    regions: dict[str, Any] = defaultdict(list)
    for row in range(len(dataset)):
        info = dataset.get_data_info(row)
        try:
            path = Path(info["img_path"]).absolute()
            width, height = (info["width"], info["height"]) if info.get("width") else image_size(path)
            for instance in info.get("instances", ()):
                left, top, right, bottom = instance["bbox"]
                regions["image"].append(row)
                regions["label"].append(instance["bbox_label"])
                regions["box"].append((left, top, right - left, bottom - top))
                regions["crowd"].append(bool(instance.get("ignore_flag")))
                regions["mask"].append(_mask_text(instance.get("mask")))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{source}: image {row} is not in MMDetection's format ({error!r}). It needs `img_path`, and "
                "`instances` with an xyxy `bbox`, a `bbox_label` and optionally polygons or RLE as `mask`."
            ) from error
        for column, value in (
            ("id", info.get("img_id", row)),
            ("file", str(path)),
            ("width", width),
            ("height", height),
        ):
            images[column].append(value)
    return images, regions


def _mask_text(mask: list[list[float]] | dict[str, Any] | None) -> bytes | None:
    if mask is None or not len(mask):
        return None
    if isinstance(mask, dict) and isinstance(mask["counts"], bytes):
        mask = mask | {"counts": mask["counts"].decode()}
    elif not isinstance(mask, dict | list | tuple):
        raise TypeError(f"a mask is a {type(mask).__name__}")
    return msgspec.json.encode(mask, enc_hook=lambda array: array.tolist())


def _coco_file(dataset: CocoDataset) -> AnnotationTable | None:
    """The annotation file as our reader sees it. None for a subclass that reads another format."""
    if "cat_ids" not in vars(dataset):
        return None
    try:
        return coco.file_table(Path(dataset.ann_file))
    except UserError:
        if type(dataset).load_data_list is CocoDataset.load_data_list:
            raise
        return None


def _with_file_details(table: AnnotationTable, annotated: AnnotationTable, class_ids: list[int]) -> AnnotationTable:
    """Add what CocoDataset leaves out: class ids and synonyms, the masks' areas, and LVIS's lists of absent classes.

    The names come from the file too: CocoDataset numbers classes in the file's order, whatever `metainfo` lists.

    annotated: the whole annotation file.
    class_ids: the file's id of each of the table's labels.
    """
    labels = IdIndex(annotated.classes["id"].to_pylist()).positions(class_ids)
    rows = IdIndex(annotated.images["id"].to_pylist()).positions(table.images["id"].to_pylist())
    if not len(labels):
        raise UserError(
            f"{table.source} has none of the classes {some_of(table.names, 3)}. "
            f"Give the dataset metainfo=dict(classes=[...]) with its own: {some_of(annotated.names)}."
        )
    if (labels < 0).any() or (rows < 0).any():  # a subclass has made ids of its own
        return table
    annotated = annotated.take_classes(labels).take_images(rows)
    if len(labels) < len(table.names):
        logger.warning("%s lacks the classes %s.", table.source, some_of(sorted({*table.names} - {*annotated.names})))

    areas, file_areas = table.regions["area"].to_numpy().copy(), annotated.regions["area"].to_numpy()
    for row in range(len(table)):
        own, in_file = table.region_slice(row), annotated.region_slice(row)
        same = np.abs(table.boxes[own, None] - annotated.boxes[in_file]).max(2) < _SAME_BOX_PIXELS
        found, match = same.nonzero()
        areas[own.start + found] = file_areas[in_file.start + match]
    pseudo = np.full(len(areas), annotated.regions["pseudo"].to_numpy().any())
    images = with_columns(table.images, absent=annotated.images["absent"], partial=annotated.images["partial"])
    regions = with_columns(table.regions, area=pa.array(areas), pseudo=pa.array(pseudo))
    return replace(table, kind=annotated.kind, classes=annotated.classes, images=images, regions=regions)
