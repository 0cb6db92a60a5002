"""What surrounds the network: evaluation, video, changing prompts, masks, and starting up. v2-S at 640."""

import argparse
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from pycocotools import mask as rle

from benchmarks import rivals
from benchmarks.timing import describe_machine, measure, median_times, report
from openvocab import Detector
from openvocab.apis.opening import open_backend
from openvocab.apis.prediction import predict
from openvocab.cli import main as openvocab
from openvocab.data.dataset import open_dataset
from openvocab.evaluation.evaluator import Evaluator
from openvocab.files import write_json
from openvocab.media.images import write_image
from openvocab.media.sources import Source

IMAGES, FRAMES = 12, 150


def evaluation(folder):
    """About 20,000 candidates an image pass the threshold on both sides. Ours is scored too."""
    model, image = folder / "model.safetensors", rivals.scene()
    embeddings = rivals.save_ours(model, "s", rivals.PROMPTS, image, 0.001, 20_000)
    peer, files = rivals.peer("s", embeddings, image, 0.001, 20_000), [folder / f"{at}.jpg" for at in range(IMAGES)]
    for at, file in enumerate(files):
        write_image(file, rivals.scene(seed=at))
    content = {
        "images": [{"id": at, "file_name": file.name, "width": 640, "height": 640} for at, file in enumerate(files)],
        "categories": [{"id": at, "name": name} for at, name in enumerate(rivals.PROMPTS)],
        "annotations": [{"image_id": at, "category_id": at, "bbox": [9, 9, 99, 99]} for at in range(IMAGES)],
    }
    write_json(folder / "val.json", content)
    evaluator, backend = Evaluator(open_dataset(folder / "val.json")), open_backend(model, precision="fp32")
    calls = {
        "ours": lambda: evaluator.score([evaluator.detect_all(backend)]),
        "peer": lambda: [peer.predict(file, conf=0.001, verbose=False) for file in files],
    }
    times = median_times(calls, rounds=3, warm_up=1)
    report("Evaluating an image with 1,203 prompts in fp32", times["ours"] / IMAGES, times["peer"] / IMAGES, 2)


def video(folder):
    """With 20 detections to draw on each frame."""
    model, frame = folder / "model.safetensors", cv2.GaussianBlur(rivals.scene(1280, 720), (0, 0), 1)
    rivals.save_ours(model, "s", rivals.PROMPTS[:80], frame, passing=20)
    writer = cv2.VideoWriter(str(folder / "a.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
    for at in range(FRAMES):
        writer.write(np.roll(frame, 2 * at, 1))
    writer.release()
    for precision in ("auto", "fp32"):
        predictor = Detector(model, precision=precision, max_detections=20).predictor
        inputs = list(map(predictor.prepare, Source(str(folder / "a.mp4")).frames()))
        calls = {
            "whole": partial(predict, predictor, [Source(str(folder / "a.mp4"))], folder / "a.jsonl", folder / "out"),
            "network": lambda predictor=predictor, inputs=inputs: list(predictor.detect(inputs)),
        }
        times = median_times(calls, rounds=3, warm_up=1)
        report(
            f"A 720p frame in {precision}, against the network",
            times["whole"] / FRAMES,
            times["network"] / FRAMES,
            0.85,
        )


def command_time(*arguments):
    def run():
        subprocess.run([Path(sys.executable).with_name("openvocab"), *arguments], check=True, capture_output=True)

    return median_times({"run": run}, rounds=3, warm_up=1)["run"]


def starting(folder):
    model, image = folder / "model.safetensors", rivals.scene()
    rivals.save_ours(model, "s", rivals.PROMPTS[:160], image)
    write_image(folder / "a.jpg", image)
    detector = Detector(model)
    seconds = median_times({"set": partial(detector.set_prompts, rivals.PROMPTS[80:160])})["set"]
    print(f"Changing to 80 cached prompts: {1000 * seconds:.1f} ms (target 50)")
    print(f"--help: {command_time('--help'):.2f} s (target 0.3)")
    for export in (folder / "a.onnx", folder / "a.xml"):
        openvocab(["export", str(model), "--out", str(export), "--prompts", *rivals.PROMPTS[:80]])
        seconds = command_time("predict", export, folder / "a.jpg")
        print(f"From a cold start to a result, {export.name}: {seconds:.2f} s (target 2)")
    print(f"The same for a model file that is converted: {command_time('predict', model, folder / 'a.jpg'):.2f} s")
    numbers = np.random.default_rng().choice(100, 9, False)  # unseeded, so that the prompts are new to the cache
    (folder / "many.txt").write_text("\n".join([f"{each} {n}" for n in numbers for each in rivals.PROMPTS][:10_000]))
    for state in ("new", "cached"):
        cost = measure(["predict", model, "a.jpg", "--prompts-file", "many.txt"], folder)
        print(f"10,000 {state} prompts: {cost} (target 2)")


def _masks():
    from openvocab.inference.letterbox import Letterbox

    random = np.random.default_rng(0)
    sizes = np.exp(random.uniform(np.log(20), np.log(900), (300, 1))) * random.uniform(0.6, 1, (300, 2))
    starts = random.random((300, 2)) * ([1920, 1080] - sizes)
    prototypes = np.stack([cv2.resize(each, (160, 96)) for each in random.standard_normal((32, 12, 20), np.float32)])
    letterbox = Letterbox.fit(np.empty((1080, 1920, 0)), 640, square=False)
    return random.standard_normal((300, 32), np.float32), prototypes, np.hstack([starts, starts + sizes]), letterbox


def our_masks():
    from openvocab.inference.masks import decode_masks

    return len(decode_masks(*_masks()).to_coco_rle())


def whole_masks():
    coefficients, prototypes, boxes, _ = _masks()
    chances = torch.from_numpy(np.tensordot(coefficients, prototypes, 1)).sigmoid()[:, 3:93].mT
    for chance, (x1, y1, x2, y2) in zip(chances, boxes.round().astype(int), strict=True):
        whole, mask = (
            torch.nn.functional.interpolate(chance[None, None], (1920, 1080), mode="bilinear"),
            np.zeros((1920, 1080), np.uint8),
        )
        mask[x1:x2, y1:y2] = (whole[0, 0, x1:x2, y1:y2] > 0.5).numpy()
        rle.encode(mask.T)


def masks(_):
    times = median_times({"ours": our_masks, "whole": whole_masks}, rounds=5, warm_up=1)
    report("300 masks at 1920×1080, against upsampling each whole", times["ours"], times["whole"], 5)
    tracemalloc.start()
    our_masks()
    print(f"Their memory: {tracemalloc.get_traced_memory()[1] / 2**30:.3f} GB (target 1)")
    tracemalloc.stop()


PARTS = {part.__name__: part for part in (evaluation, video, starting, masks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=" ".join(PARTS))
    describe_machine()
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as root:
            PARTS[name](Path(root))
