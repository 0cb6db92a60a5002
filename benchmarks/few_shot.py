"""`finetune --mode prompts` on ten validation images a class, beside the plain names, on the test split."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from openvocab.apis.opening import open_backend
from openvocab.data.dataset import open_dataset
from openvocab.evaluation.evaluator import Evaluator
from openvocab.files import write_json


def write_subset(dataset, path):
    table, random = dataset.table, np.random.default_rng(0)
    owners = table.regions["image"].to_numpy()
    chosen = [random.permutation(np.unique(owners[table.labels == label]))[:10] for label in range(len(table.names))]
    table = table.take_images(np.unique(np.concatenate(chosen)))
    images = table.images.select(["file", "width", "height"]).rename_columns({"file": "file_name"}).to_pylist()
    regions = table.regions.select(["image", "label", "box"]).rename_columns(["image_id", "category_id", "bbox"])
    content = {
        "images": [image | {"id": row} for row, image in enumerate(images)],
        "annotations": regions.to_pylist(),
        "categories": [{"id": label, "name": name} for label, name in enumerate(table.names)],
    }
    write_json(path, content)
    print(f"{len(table)} images")


def run_finetune(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "openvocab", "finetune", *arguments, "--mode", "prompts"], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"The command took {time.perf_counter() - started:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    options = parser.parse_args()
    examples, evaluator = open_dataset(options.data, split="val"), Evaluator(open_dataset(options.data, split="test"))
    with tempfile.TemporaryDirectory() as root:
        write_subset(examples, Path(root, "train.json"))
        folder = Path(root, "run")
        run_finetune(options.model, Path(root, "train.json"), "--images", examples.image_root, "--work-dir", folder)
        for name, model in (("Learned prompts", folder / "model.safetensors"), ("Plain names", options.model)):
            print(name, evaluator.score([evaluator.detect_all(open_backend(model))]).metrics, flush=True)
