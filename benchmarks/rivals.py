"""Our YOLO-World and Ultralytics', with random weights that pass a realistic number of candidates."""

import os
import tempfile

import numpy as np
import torch
from torch.nn import functional

from openvocab.engine.jobs import read_config
from openvocab.extras import import_quietly
from openvocab.files import class_list
from openvocab.inference.letterbox import Letterbox
from openvocab.loading.regions import usable_regions
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from openvocab.text.encoders import ClipTextEncoder
from openvocab.text.vocabulary import prompts_of_synonyms
from tests.builders import random_image

PROMPTS = [prompts_of_synonyms([name])[0] for name in class_list("lvis_v1")]


def import_ultralytics():
    """With a settings folder of its own, and offline, so that it reports nothing and installs nothing."""
    os.environ |= {"YOLO_CONFIG_DIR": tempfile.mkdtemp(), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    os.environ["YOLO_VERBOSE"] = "false"
    ultralytics = import_quietly("ultralytics")
    for module in ("nn.tasks", "data", "cfg"):
        import_quietly(f"ultralytics.{module}")
    ultralytics.settings.update(sync=False)
    return ultralytics


def scene(width=640, height=640, seed=0):
    noise = np.random.default_rng(seed).integers(0, 16, (height, width, 3), np.uint8)
    return random_image(width, height, seed) // 16 * 15 + noise


def our_config(size="s", version="v2"):
    return read_config(f"configs/yolo_world/pretrain/{version}_{size}.py")


def _settle_batch_norms(model, forward):
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    model.train()
    forward()
    model.eval()


def _shift_for(logits, score_thr, passing):
    """What to add to the logits so that `passing` of them are above the threshold."""
    return torch.tensor(score_thr).logit() - logits.flatten().topk(min(passing, logits.numel())).values[-1]


def _as_input(image):
    return torch.from_numpy(Letterbox.fit(image, 640, square=False).apply(image)).flip(2).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def save_ours(path, size, prompts, image, score_thr=0.25, passing=100, version="v2", text=None):
    """Writes a model file, and gives the prompts' embeddings. text: a config for the text encoder."""
    torch.manual_seed(0)
    config = our_config(size, version).model.to_dict() | ({"text_encoder": text} if text else {})
    model = build_detector(config)
    embeddings = torch.from_numpy(model.text_encoder.embed(prompts))
    inputs = _as_input(image), functional.pad(embeddings, (0, model.learned.width))[None]
    _settle_batch_norms(model, lambda: model.predictions(*inputs))
    shift = _shift_for(model.predictions(*inputs).logits, score_thr, passing)
    for contrast in model.bbox_head.cls_contrasts:
        contrast.bias += shift
    SavedModel(config, model.state_dict(), prompts, prompts).write(path)
    return embeddings


@torch.no_grad()
def peer(size, embeddings, image, score_thr=0.25, passing=100, version="v2"):
    torch.manual_seed(0)
    detector = import_ultralytics().YOLOWorld(f"yolov8{size}-world{'v2' if version == 'v2' else ''}.yaml")
    model, head = detector.model, detector.model.model[-1]
    model.txt_feats, head.nc = embeddings[None], len(embeddings)
    model.names = {index: str(index) for index in range(len(embeddings))}
    for name, parameter in model.named_parameters():
        if name.endswith("bn.weight"):
            parameter.fill_(0.4)  # at 1, rounding errors grow with every layer
    _settle_batch_norms(model, lambda: model(_as_input(image)))
    shift = _shift_for(model(_as_input(image))[0][:, 4:].logit(), score_thr, passing)
    for contrast in head.cv4:
        contrast.bias += shift
    return detector


def save_peer(path, size, prompts, image, version="v2"):
    """Has Ultralytics write a file that is a MODEL for us too, and gives its own detector on that file."""
    detector = peer(size, torch.from_numpy(ClipTextEncoder().embed(prompts)), image, version=version)
    detector.model.names = dict(enumerate(prompts))
    path.parent.mkdir(parents=True, exist_ok=True)
    detector.save(path)
    return import_ultralytics().YOLOWorld(path)


def write_yolo_split(dataset, folder):
    table, usable = dataset.table, usable_regions(dataset.table)
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for row in range(len(table)):
        (folder / f"images/{row}.jpg").write_bytes(dataset.path(row).read_bytes())
        span = table.region_slice(row)
        boxes = table.boxes[span][usable[span]] / (dataset.size(row) * 2)
        rows = np.column_stack([table.labels[span][usable[span]], boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]])
        np.savetxt(folder / f"labels/{row}.txt", rows, "%g")
