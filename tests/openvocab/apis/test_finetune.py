import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from openvocab import Detector
from openvocab.apis.finetuning import job, thresholds
from openvocab.apis.finetuning.charts import logged_curves
from openvocab.apis.finetuning.job import choose_splits
from openvocab.apis.opening import open_torch_backend
from openvocab.data.dataset import open_dataset
from openvocab.engine.train_loop import TrainLoop
from openvocab.errors import UserError
from openvocab.evaluation.evaluator import Evaluator
from openvocab.evaluation.mistakes import ThresholdCurve
from openvocab.inference.predictor import Predictor
from openvocab.models.loading import load_model
from tests import datasets
from tests.builders import assert_same_detections, random_image, save_lively, write_config, yolo_config

NAMES = ["<script>alert(1)</script>", 'it\'s {{$HOME:x}} "a" {{_base_.b}}']
IMAGE = random_image(200, 120)


@pytest.fixture
def data(tmp_path):
    content = datasets.detection(tmp_path / "set/images", NAMES, count=10)
    return datasets.write_json(tmp_path / "set/labels.json", content).parent


def exact(model, prompts=None, **options):
    return Detector(model, prompts, engine="torch", precision="fp32", **options)


@pytest.mark.parametrize("modes", [["prompts"], ["extend", "extend"]])
def test_other_prompts_give_identical_detections_afterwards(tmp_path, data, model_file, shapes, cli, modes):
    before, model = sorted(data.rglob("*")), tmp_path / "start.safetensors"
    replace(load_model(model_file), class_thresholds={"red bus": 0.9}).write(model)
    for number, mode in enumerate(modes):
        options = ["--mode", mode, "--epochs", 2, "--work-dir", tmp_path / str(number)]
        check = ["--check", shapes] if number == len(modes) - 1 else []  # only the last report is read
        status, _, errors = cli("finetune", model, data, *options, *check)
        assert status == 0, errors
        model = tmp_path / f"{number}/model.safetensors"
    assert sorted(data.rglob("*")) == before
    assert exact(model).names == ["cat", "dog", "red bus", *NAMES]
    assert load_model(model).class_thresholds["red bus"] == 0.9
    other = datasets.write_json(tmp_path / "other/a.json", datasets.detection(tmp_path / "other/images", ["dog"], 1))
    old, new = (Evaluator(open_dataset(other)).detect_all(open_torch_backend(each)) for each in (model_file, model))
    assert len(old.scores)
    assert np.array_equal(old.scores, new.scores)  # with the same padding
    for engine in ("torch", "auto"):
        old, new = (Detector(each, ["cat", "dog"], engine=engine)(IMAGE) for each in (model_file, model))
        assert_same_detections(new, old, pixels=0, score=0)
    old, new = (exact(each, NAMES, score_thr=0.001)(IMAGE) for each in (model_file, model))
    assert not np.array_equal(old.confidence, new.confidence)
    assert cli("export", model, "--out", tmp_path / "a.onnx", "--prompts", *NAMES)[0] == 0
    assert_same_detections(
        Detector(tmp_path / "a.onnx", score_thr=0.001)(IMAGE)[:9],
        exact(model, NAMES, score_thr=0.001)(IMAGE)[:9],
    )

    report = model.with_name("report.html").read_text()
    assert "<script>" not in report
    assert all(text in report for text in ("&lt;script&gt;", "Open-vocabulary accuracy kept", "data:image/jpeg"))


def test_full_mode_trains_masks_and_its_config_repeats_the_run(tmp_path, data, cli, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = save_lively(tmp_path / "start.safetensors", yolo_config())
    assert cli("finetune", start, data, "--epochs", 1, "--size", 64)[0] == 0
    assert cli("train", "work_dirs/set-full/config.py", "--work-dir", "again")[0] == 0
    first, again = (load_model(f"{folder}/model.safetensors") for folder in ("work_dirs/set-full", "again"))
    torch.testing.assert_close(first.state, again.state, rtol=0, atol=0)
    assert (first.classes, first.config["masks"], first.config["input_size"]) == (NAMES, True, 64)
    assert "earlier run" in refused("finetune", start, data, "--work-dir", "work_dirs/set-full")
    assert "inside the dataset" in refused("finetune", start, data, "--work-dir", data / "run")


def test_the_report_has_the_final_models_outcome_from_a_single_pass(tmp_path, model_file, cli, monkeypatch):
    passes, reports, detect = [], [], Predictor.detect
    monkeypatch.setattr(Predictor, "detect", lambda *args, **kwargs: passes.append(1) or detect(*args, **kwargs))
    monkeypatch.setattr(job, "write_report", lambda *args: reports.append(args))
    monkeypatch.setattr(thresholds, "LEAST_F1", 0)
    monkeypatch.setattr(thresholds, "LEAST_AP50", 0)
    monkeypatch.setattr(ThresholdCurve, "best_threshold", lambda _: 0.002)
    start, tuned = tmp_path / "start.safetensors", tmp_path / "run/model.safetensors"
    replace(load_model(model_file), class_thresholds={"cat": 0.9}).write(start)
    data = datasets.write_json(
        tmp_path / "set/a.json", datasets.detection(tmp_path / "set/images", ["cat", "ox"], count=3)
    )
    status, output, _ = cli("finetune", start, data, "--epochs", 1, "--size", 128, "--work-dir", tuned.parent)
    assert (status, "threshold is 0.002" in output, len(passes)) == (0, True, 2)  # before and after
    assert load_model(tuned).class_thresholds == {"cat": 0.002, "ox": 0.002}
    _, run, predictions = reports[0]
    detector, dataset = exact(tuned), predictions.dataset
    predicted = np.concatenate([detector(dataset.path(row)).confidence for row in range(len(dataset))])
    assert len(predicted)
    np.testing.assert_allclose(np.sort(predictions.results.scores), np.sort(predicted), atol=1e-5)
    assert run.validation.after.metrics == pytest.approx(json.loads(cli("evaluate", tuned, data)[1]), abs=1e-4)


def script_validation(monkeypatch, aps):
    """Replace the AP of each scoring in turn."""
    score, remaining = Evaluator.score, iter(aps)

    def scripted(*args):
        scores = score(*args)
        scores.metrics["AP"] = next(remaining)
        return scores

    monkeypatch.setattr(Evaluator, "score", scripted)


@pytest.mark.parametrize("options", [[], ["--work-dir", "it's here"]])
def test_a_resumed_run_keeps_the_best_model_and_reports_all_epochs(
    tmp_path, data, model_file, cli, refused, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    folder = Path(options[1] if options else "work_dirs/set-prompts")
    command, run_step = ["finetune", model_file, data, "--mode", "prompts", *options], TrainLoop._run_step

    def stop_in_third_epoch(loop, *args, **kwargs):
        if loop.epoch == 2:
            raise SystemExit(128 + signal.SIGKILL)
        run_step(loop, *args, **kwargs)

    script_validation(monkeypatch, [0.1, 0.2, 0.6, 0.1, 0.5, 0.3, 0.3, 0.1, 0.2, 0.6])
    with monkeypatch.context() as patch:
        patch.setattr(TrainLoop, "_run_step", stop_in_third_epoch)
        with pytest.raises(SystemExit):
            cli(*command, "--epochs", 4, "--size", 64)
    assert "--size from 64 to 96" in refused(*command, "--resume", "--size", 96)
    status, output, errors = cli(*command, "--resume")
    assert status == 0, errors
    assert "Changed" not in output + errors
    assert output.splitlines()[-1].startswith("AP was 0.100 before, and is 0.600 after")
    assert logged_curves(folder)["AP"] == {1: 0.2, 2: 0.6, 3: 0.5, 4: 0.3}
    assert "epoch 2," in (folder / "report.html").read_text()

    def assert_second_epoch_is_kept():
        kept, second, last = (load_model(folder / name) for name in ("model.safetensors", "epoch_2.pth", "epoch_4.pth"))
        torch.testing.assert_close(kept.state, second.state, rtol=0, atol=0, check_stride=False)
        assert not torch.equal(kept.state["learned.weight"], last.state["learned.weight"])
        assert json.loads((folder / "metrics.json").read_text())["AP"] == 0.6

    assert_second_epoch_is_kept()
    folder = folder.rename("moved")
    (folder / "model.safetensors").unlink()
    assert cli("train", folder / "config.py", "--resume")[0] == 0
    assert_second_epoch_is_kept()
    assert not Path("work_dirs/config").exists()

    edited = (folder / "config.py").read_text() + "# mine\n"
    (folder / "config.py").write_text(edited)
    assert cli(*command[:5], "--work-dir", folder, "--resume", "--epochs", 5)[0] == 0
    assert (folder / "earlier_config.py").read_text() == edited


def test_a_config_starts_from_scratch(tmp_path, data, shapes, cli, refused):
    config = write_config(tmp_path, shapes)
    assert cli("finetune", config, data, "--epochs", 1, "--work-dir", tmp_path / "run")[0] == 0
    assert Detector(tmp_path / "run/model.safetensors", engine="torch").names == NAMES
    assert "needs a trained model" in refused("finetune", config, data, "--mode", "extend")


def test_a_missing_validation_split_is_made_and_a_test_split_is_left_alone(data):
    (data / "labels.json").rename(data / "valid.json")
    (data / "test.json").write_text((data / "valid.json").read_text())
    train, val = (open_dataset(**each).table for each in choose_splits(data, None)[0].values())
    assert train.source == val.source == str(data / "valid.json")
    assert (len(train), len(val)) == (8, 2)
    assert sorted(train.images["id"].to_pylist() + val.images["id"].to_pylist()) == list(range(10, 20))


def test_example_boxes_make_a_prompt_that_mixes_with_text_and_is_saved(tmp_path, model_file):
    detector, box = exact(model_file, ["cat", "dog"], score_thr=0.001), [60, 30, 130, 100]
    image = np.full((120, 200, 3), 114, np.uint8)
    image[30:100, 60:130] = random_image(70, 70)
    before = exact(model_file, ["cat", "dog", "mine"], score_thr=0.001)(image)
    detector.learn_prompt("mine", [(image, [box])])
    found = detector(image)
    assert detector.names == ["cat", "dog", "mine"]
    assert_same_detections(*(each[each.class_id < 2][:5] for each in (found, before)), pixels=0, score=0)
    assert found[found.class_id == 2].confidence.sum() != before[before.class_id == 2].confidence.sum()

    detector.save_prompts(path := tmp_path / "prompts.safetensors")
    assert_same_detections(exact(model_file, prompts_file=path, score_thr=0.001)(image), found, pixels=0, score=0)
    with pytest.raises(UserError, match="learned with another model"):
        exact(save_lively(tmp_path / "other.safetensors", yolo_config("v1")), prompts_file=path)
    with pytest.raises(UserError, match="example box is empty"):
        detector.learn_prompt("mine", [(image, [[60, 30, 20, 20]])])
