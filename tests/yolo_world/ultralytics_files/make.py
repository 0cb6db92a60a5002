"""Has a release of Ultralytics save its part of files.tar.xz, with random weights and its own results on them.

Run `python -m tests.yolo_world.ultralytics_files.make FOLDER` under each release of `MAKERS`, and pack the folder.
8.1.29 also needs dill, and 8.3.150 needs OpenAI's `clip`. The weights repeat, so that they pack to almost nothing.
"""

import json
import socket
import sys
from contextlib import chdir
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.rivals import import_ultralytics
from tests.builders import HashTextEncoder, random_image

IMAGE = random_image(300, 225)  # scales to whole pixels, or older releases would misplace boxes by the rounding
SIZE = 96
NAMES, NEW_PROMPTS = ["RBC", "sofa/couch", "猫"], ["dog", "red bus"]
PIXELS = torch.from_numpy(random_image(SIZE, SIZE)).permute(2, 0, 1)[None] / 255


def embed(prompts):
    return torch.from_numpy(HashTextEncoder(512).encode(prompts))[None]


def randomise(model):
    """Gives weights whose outputs depend on the image and on the text."""
    torch.manual_seed(0)
    model.yaml = {"yaml_file": Path(model.yaml["yaml_file"]).name}
    for name, weight in model.named_parameters():
        if weight.dim() and ".dfl." not in name:
            values = torch.randn(37).repeat(weight.numel() // 37 + 1)[: weight.numel()].view_as(weight)
            scale = 0.1 if weight.dim() == 1 else 2 if ".gl." in name else weight[0].numel() ** -0.5
            weight.copy_((values * scale + 0.4 * (weight.dim() == 1 and name.endswith("weight"))).half())
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    return model


def set_classes(model, embeddings, names):
    model.txt_feats, model.model[-1].nc, model.names = embeddings, embeddings.shape[1], names


def world(library, version, embeddings, names, nc=80):
    model = randomise(library.nn.tasks.WorldModel(f"yolov8n-{version}.yaml", nc=nc, verbose=False))
    set_classes(model, embeddings, names)
    for branch in model.model[-1].cv2:
        branch[-1].bias -= torch.arange(16).repeat(4)  # for boxes that are smaller than the image
    model.train()(torch.cat([PIXELS, PIXELS.flip(1, 2), PIXELS.flip(3)]))
    logits = model.eval()(PIXELS)[0][:, 4:].logit()
    for contrast in model.model[-1].cv4:
        contrast.bias += -1.1 - logits.flatten().topk(12).values[-1]
    return model


def record(library, path):
    """Writes the rows of xyxy, score and label that it predicts with the file's classes, and with new ones."""
    results = {}
    for name in ("own", "new"):
        detector = library.YOLOWorld(path)
        if name == "new":
            set_classes(detector.model, embed(NEW_PROMPTS), NEW_PROMPTS)
        results[name] = detector.predict(IMAGE, verbose=False, device="cpu")[0].boxes.data.tolist()
    path.with_suffix(".json").write_text(json.dumps(results))


def resave(library, model, path, change=lambda model: None):
    """Opens a file, changes its model and saves it, as a user does."""
    torch.save({"model": model, "train_args": {"imgsz": SIZE}}, path)
    detector = library.YOLOWorld(path)
    change(detector.model)
    detector.save(path)
    record(library, path)


def plain(library, folder):
    """Has the class paths of the published yolov8n.pt."""
    model = randomise(library.nn.tasks.DetectionModel("yolov8n.yaml", verbose=False))
    model.train()(PIXELS)
    model.args = library.yolo.utils.DEFAULT_CFG
    features = model.eval().half().float().model[:10](PIXELS).mean((0, 2, 3))
    torch.save({"model": model.half()}, folder / "yolov8n.pt")
    (folder / "yolov8n.json").write_text(json.dumps(features.tolist()))


def with_dill(library, folder):
    """Its background prompt has an embedding and no name."""
    resave(library, world(library, "world", embed([*NAMES, ""]), NAMES), folder / "dill-world.pt")
    results = json.loads((folder / "dill-world.json").read_text())
    results = {"own": [row for row in results["own"] if row[5] < len(NAMES)]}
    (folder / "dill-world.json").write_text(json.dumps(results))


def with_clip(library, folder):
    """Prediction has merged its BatchNorms, and `set_classes` has left a CLIP in it."""
    import clip
    from ultralytics.nn.text_model import CLIP

    small = clip.model.CLIP(8, 32, 1, 64, 32, 4, 4, 64, 1, 1)
    for weight in small.parameters():
        weight.zero_()

    def change(model):
        with mock.patch("clip.load", return_value=(small, clip.clip._transform(32))):
            model.fuse(verbose=False).clip_model = CLIP("ViT-B/32", "cpu")
        model.clip_model.image_preprocess = clip.clip._transform(32)

    resave(library, world(library, "worldv2", embed(NAMES), NAMES), folder / "clip-worldv2.pt", change)


def in_training(library, folder):
    """Has the layout of a training checkpoint, a narrow class branch, and an SPPF with one activation fewer."""
    ema = world(library, "worldv2", embed(NAMES), dict(enumerate(NAMES)), nc=len(NAMES)).half()
    model = deepcopy(ema)
    for value in model.state_dict().values():
        value.zero_()
    arguments = {"imgsz": SIZE, "data": Path("data.yaml")}
    torch.save({"model": model, "ema": ema, "train_args": arguments}, folder / "last-worldv2.pt")
    record(library, folder / "last-worldv2.pt")


def current(library, folder):
    """A new model's embeddings are not of unit length."""
    resave(library, world(library, "world", 3 * embed(NAMES), NAMES), folder / "fresh-world.pt")
    tasks = library.nn.tasks
    for name, kind in (("yolo11n", tasks.DetectionModel), ("yoloe-v8n", tasks.YOLOEModel)):
        model = randomise(kind(f"{name}.yaml", verbose=False)).half()
        for value in model.state_dict().values():
            value.zero_()
        torch.save({"model": model}, folder / f"{name}.pt")


MAKERS = {"8.0.50": plain, "8.1.29": with_dill, "8.3.150": with_clip, "8.4.0": in_training, "8.4.190": current}

if __name__ == "__main__":
    offline = mock.Mock(side_effect=OSError)  # old releases look for the network whatever their settings
    with (
        mock.patch.multiple(socket, create_connection=offline, gethostbyname=offline, getaddrinfo=offline),
        mock.patch("torch.load", partial(torch.load, weights_only=False)),
        torch.no_grad(),
        chdir(sys.argv[1]),  # the files record their own paths
    ):
        ultralytics = import_ultralytics()
        MAKERS[ultralytics.__version__](ultralytics, Path())
