"""The way of docs/photos-to-detector.md on Aquarium: label `valid`, fine-tune on those labels, export, score on `test`.

The true labels of `valid` serve only to count the model's. A step whose result is in the work folder is not repeated.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from openvocab import Detector, cli
from openvocab.data.dataset import open_dataset
from openvocab.data.results import Results
from openvocab.evaluation.evaluator import Evaluator
from openvocab.evaluation.mistakes import match
from openvocab.files import read_json, write_json

TEACHER, STUDENT = "edadet-owl", "configs/yolo_world/resnet18_student.py"
THRESHOLDS = "0.25,fish=0.45,penguin=0.3,puffin=0.08,stingray=0.15"  # read off the score sheet


def run(*arguments):
    assert cli.main([str(each) for each in arguments]) == 0


def report_labels(folder, truth):
    labels = open_dataset(folder).table
    rows = {truth.path(row).name: row for row in range(len(truth))}
    owners = np.array([rows[file] for file in labels.images["file"].to_pylist()])[labels.regions["image"].to_numpy()]
    scores = np.array([each["score"] for each in read_json(labels.source)["annotations"]])
    right = match(truth.table, Results(owners, labels.labels, scores, labels.boxes)).right
    print(f"Precision {right.mean():.2f}, recall {right.sum() / len(truth.table.labels):.2f}", flush=True)


def cpu_seconds(detectors, images):
    """Each detector's median for an image. They take turns, so that a machine's drift hits them alike."""
    times = {name: [] for name in detectors}
    for image in images:
        for name, detector in detectors.items():
            time.sleep(0.1)  # for the last one's threads to stop spinning
            started = time.process_time()
            detector(image)
            times[name].append(time.process_time() - started)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def main(data, work_dir, epochs):
    truth, test = open_dataset(data, split="val"), open_dataset(data, split="test")
    dataset, model = work_dir / "dataset", work_dir / "student/model.safetensors"
    prompts = ["--prompts", *truth.table.names]
    for threshold in ("0.15", "0.3", THRESHOLDS):
        run("label", truth.path(0).parent, *prompts, "--teacher", TEACHER, "--out", dataset, "--score-thr", threshold)
        report_labels(dataset, truth)
    if not model.exists():
        run("finetune", STUDENT, dataset, "--work-dir", model.parent, "--epochs", epochs, "--resume")
    exports = {work_dir / "student.onnx": [], work_dir / "student.xml": ["--int8", dataset]}
    for path, options in exports.items():
        if not path.exists():
            run("export", model, "--out", path, *prompts, *options)

    detectors = {Path(each).name: Detector(each, truth.table.names) for each in (TEACHER, *exports)}
    seconds = cpu_seconds(detectors, [test.read_image(row) for row in range(11)])
    for name, detector in detectors.items():
        if not (path := work_dir / f"{name}.metrics.json").exists():
            evaluator = Evaluator(test)
            scores = evaluator.score([evaluator.detect_all(detector.predictor.backend)])
            write_json(path, scores.metrics)
        metrics, ratio = read_json(path), seconds[TEACHER] / seconds[name]
        print(f"{name}: AP50 {metrics['AP50']:.3f}, AP {metrics['AP']:.3f}", end=", ")
        print(f"{1000 * seconds[name]:.0f} ms of CPU an image, {ratio:.1f} times the teacher's speed", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Aquarium, in YOLO's format")
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--epochs", type=int, default=60)
    main(**vars(parser.parse_args()))
