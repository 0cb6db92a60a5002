"""Each command's time and peak memory on a small input, and on one ten times as large. Start-up is included."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import rivals
from benchmarks.timing import describe_machine, measure
from openvocab.data.shapes import CLASSES, draw_split

QUICKSTART = "configs/yolo_world/quickstart.py"
SETS = " ".join(f"{stage}_dataloader.dataset.annotations=val.json" for stage in ("train", "val", "test"))
COMMANDS = {
    "inspect": "val.json",
    "predict": "../model.safetensors val --size 128 --out boxes.jsonl --save-dir drawn",
    "evaluate": "../model.safetensors val.json --size 128 --results results.json",
    "score": "results.json val.json",
    "train": f"{QUICKSTART} --work-dir trained --cfg-options train_cfg.max_epochs=1 {SETS}",
    "test": f"{QUICKSTART} trained/model.safetensors --work-dir tested --cfg-options {SETS}",
    "finetune": "../model.safetensors val.json --size 128 --epochs 1 --work-dir tuned",
    "export": "../model.safetensors --out model.onnx --prompts-file prompts.txt",
    "label": "captions.tsv val --out labels.json",
}


def prepare(folder, count):
    """`count` images, twice as many prompts, and captions for a fifth of the images."""
    draw_split(folder, "val", CLASSES, count, seed=0)
    (folder / "prompts.txt").write_text("\n".join(rivals.PROMPTS[: 2 * count]))
    (folder / "captions.tsv").write_text("".join(f"{at:05}.png\tA red star and a circle\n" for at in range(count // 5)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=list(COMMANDS))
    describe_machine()
    with tempfile.TemporaryDirectory() as root:
        rivals.save_ours(Path(root, "model.safetensors"), "n", rivals.PROMPTS, rivals.scene(), 0.001, 200_000)
        for count in (40, 400):
            prepare(Path(root, str(count)), count)
        subprocess.run(
            [sys.executable, "-m", "openvocab", "predict", "model.safetensors", "40/val"], cwd=root, capture_output=True
        )
        for name in parser.parse_args().commands:
            small, large = (measure([name, *COMMANDS[name].split()], Path(root, count)) for count in ("40", "400"))
            print(f"{name}: {small}; ten times: {large}", flush=True)
