"""The example of docs/extending.md, as a package of its own."""

import json
import os
import subprocess
import sys
import tomllib

from tests.shared import ROOT

EXAMPLE = ROOT / "examples/extension"
SCRIPT = """
from openvocab.cli import main
for arguments in {}:
    assert main(arguments) == 0
"""


def test_a_neck_a_format_and_a_detector_come_from_another_package(tmp_path, shapes):
    # What pip would write, without asking an index for a build tool.
    entries = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    (installed := tmp_path / "my_parts-0.1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: my-parts\nVersion: 0.1\n")
    (installed / "entry_points.txt").write_text(
        "".join(f"[{group}]\n{name} = {value}\n" for group, own in entries.items() for name, value in own.items())
    )
    rows = [f"{shapes}/train/{at:05}.png,128,128,thing {at % 2},10,20,30,40" for at in range(4)]
    (tmp_path / "boxes.csv").write_text("\n".join(["file,width,height,name,x,y,w,h", *rows]))
    options = [f"{stage}_dataloader.dataset.annotations=boxes.csv" for stage in ("train", "val")]
    options += ["train_cfg.max_epochs=1", "train_dataloader.total_batch_size=2"]
    commands = [["inspect", "boxes.csv", "--out", "counts.json"]]
    for name in ("excited", "grid"):
        image, model = str(shapes / "novel.png"), f"{name}/model.safetensors"
        commands += [
            ["train", str(EXAMPLE / f"{name}.py"), "--work-dir", name, "--cfg-options", *options],
            ["export", model, "--out", f"{name}.onnx", "--prompts", "thing 0"],
            ["predict", f"{name}.onnx", image, "--score-thr", "0", "--out", f"{name}.jsonl"],
        ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(EXAMPLE)])}
    subprocess.run([sys.executable, "-c", SCRIPT.format(commands)], cwd=tmp_path, env=environment, check=True)

    assert json.loads((tmp_path / "counts.json").read_text())["splits"]["boxes"]["classes"] == {
        "thing 0": 2,
        "thing 1": 2,
    }
    assert b"neck.excite" in (tmp_path / "excited/model.safetensors").read_bytes()
    assert json.loads((tmp_path / "grid.jsonl").read_text())["detections"][0]["prompt"] == "thing 0"
