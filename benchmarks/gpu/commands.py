"""`tools/test.py`, `finetune`, `predict` and `label` run on the device and write their results."""

import json
from functools import cache
from unittest.mock import patch

from benchmarks.gpu.setup import run_tool, short_run, small_models
from openvocab.cli import main
from openvocab.files import read_json
from openvocab.text.towers import load_clip, load_clip_text


def check_commands(setup):
    shapes, models = setup.folder / "shapes", small_models()
    for name in ("YOLO-World v2", "EdaDet"):
        config, work = short_run(setup, models[name], {}), setup.folder / name
        model = config.load_from
        config.dump(setup.folder / "test.py")
        run_tool("test.py", setup.folder / "test.py", model, "--work-dir", work / "test", ranks=1)
        assert 0 <= read_json(work / "test/metrics.json")["AP"] <= 1
        print(f"{name}: tools/test.py scores it.")

        for mode in ("full",) if setup.small else ("full", "prompts", "extend"):
            options = ["--mode", mode, "--epochs", 1, "--work-dir", work / mode, "--device", setup.device]
            _run("finetune", model, shapes, *options)
            assert (work / mode / "report.html").is_file()

        options = ["--score-thr", 0.001, "--device", setup.device, "--engine", "torch"]
        _run("predict", model, shapes / "val", "--out", work / "found.jsonl", "--save-dir", work / "drawn", *options)
        records = [json.loads(line) for line in (work / "found.jsonl").read_text().splitlines()]
        assert len(records) == 9 and all(record["detections"] for record in records)
        print(f"{name}: predict finds boxes in every image.")
        if name != "EdaDet":
            _check_label(setup, model)


def _check_label(setup, teacher):
    """With a random CLIP, and thresholds that keep every box."""
    captions, out = setup.folder / "captions.tsv", setup.folder / "labels.json"
    captions.write_text("file\tcaption\n00000.png\ta cat and a dog\n00001.png\ta red bus near a cat\n")
    random_clip = cache(lambda name, pretrained: load_clip(name, None))
    with (
        patch("openvocab.text.towers.load_clip_text", lambda name, pretrained: load_clip_text(name, None)),
        patch("openvocab.apis.labelling.labeller.load_clip", random_clip),
    ):
        options = ["--teacher", teacher, "--region-thr", -1, "--image-thr", -1]
        _run("label", captions, setup.folder / "shapes/val", "--out", out, *options)
    assert read_json(out)["annotations"]


def _run(*arguments):
    assert main(list(map(str, arguments))) == 0, f"`openvocab {arguments[0]}` failed."
