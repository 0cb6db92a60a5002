"""An image's detections and annotations as MMDetection's `DetDataSample`, for its hooks and metrics."""

from collections import UserList
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.structures import InstanceData
from pycocotools import mask as rle

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.masks import encode_mask, parse_mask
from openvocab.media.detections import ImageDetections

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample


class LazyOutputs(UserList["DetDataSample"]):
    """A hook's `outputs`: a list of one sample, which is made only if the hook looks at it."""

    def __init__(self, make: Callable[[], "DetDataSample"]) -> None:
        self._make = make

    @cached_property
    def data(self) -> list["DetDataSample"]:  # type: ignore[override]
        """The list that `UserList` wraps."""
        return [self._make()]

    def __getitem__(self, index: int) -> "DetDataSample":  # type: ignore[override]
        return self.data[index]


def data_sample(dataset: RegionTextDataset, row: int, found: ImageDetections, bitmaps: bool = True) -> "DetDataSample":
    """Describe an image as MMDetection's test loop does. All coordinates are in the original image's pixels.

    dataset: has the classes that `found.labels` index.
    bitmaps: whether masks are (N, H, W) arrays. Otherwise predicted ones are RLE, and true ones only in `instances`.
    """
    from mmdet.structures import DetDataSample

    width, height = dataset.size(row)
    instances = _instances(dataset, row)
    sample = DetDataSample(
        metainfo={
            "img_id": dataset.table.images["id"][row].as_py(),
            "img_path": str(dataset.path(row)),
            "ori_shape": (height, width),
            "img_shape": (height, width),
            "scale_factor": (1.0, 1.0),
            "instances": instances,
        }
    )
    predicted = InstanceData(
        bboxes=torch.tensor(found.boxes, dtype=torch.float32),
        scores=torch.tensor(found.scores, dtype=torch.float32),
        labels=torch.tensor(found.labels, dtype=torch.int64),
    )
    if found.masks is not None:
        predicted.masks = torch.from_numpy(found.masks.to_dense()) if bitmaps else found.masks.to_coco_rle()
    sample.pred_instances = predicted
    mask_size = (width, height) if bitmaps and found.masks is not None else None
    sample.gt_instances = _ground_truth([each for each in instances if not each["ignore_flag"]], mask_size)
    sample.ignored_instances = _ground_truth([each for each in instances if each["ignore_flag"]], mask_size)
    return sample


def _instances(dataset: RegionTextDataset, row: int) -> list[dict[str, Any]]:
    """An image's annotations in the form of `get_data_info`."""
    span = dataset.table.region_slice(row)
    instances = []
    for region in dataset.table.regions[span].to_pylist():
        x, y, width, height = region["box"]
        instance = {
            "bbox": [x, y, x + width, y + height],
            "bbox_label": region["label"],
            "ignore_flag": int(region["crowd"]),
        }
        if mask := parse_mask(region["mask"]):
            instance["mask"] = mask
        instances.append(instance)
    return instances


def _ground_truth(instances: list[dict[str, Any]], mask_size: tuple[int, int] | None) -> InstanceData:
    """mask_size: the image's width and height, or None to leave masks out."""
    from mmdet.structures.mask import BitmapMasks

    truth = InstanceData(
        bboxes=torch.tensor([each["bbox"] for each in instances], dtype=torch.float32).reshape(-1, 4),
        labels=torch.tensor([each["bbox_label"] for each in instances], dtype=torch.int64),
    )
    if mask_size:
        width, height = mask_size
        masks = np.zeros((len(instances), height, width), np.uint8)
        for target, instance in zip(masks, instances, strict=True):
            if "mask" in instance:
                target[:] = rle.decode(encode_mask(instance["mask"], width, height))
        truth.masks = BitmapMasks(masks, height, width)
    return truth
