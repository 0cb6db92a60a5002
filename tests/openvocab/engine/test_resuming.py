"""A resumed run is the same run, and a new one loses nothing of the last."""

import json
import multiprocessing
import shutil
import time

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from openvocab.engine import jobs
from openvocab.models.loading import load_model
from tests.builders import write_config

NO_VALIDATION = "val_cfg = val_dataloader = val_evaluator = None\n"


@HOOKS.register_module(force=True)
class Trouble(Hook):
    def __init__(self, first_step, kind):
        self.first_step, self.kind = first_step, kind

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter >= self.first_step and self.kind == "nan":
            data_batch[0].colour.fill_(torch.nan)
        if runner.iter == self.first_step and self.kind == "kill":
            multiprocessing.active_children()[-1].kill()
            time.sleep(1)


def troubled(first_step, kind):
    return f"{NO_VALIDATION}custom_hooks = [dict(type='Trouble', first_step={first_step}, kind={kind!r})]"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, shapes):
    """A folder with tiny.py, and with a finished run of two epochs in work/."""
    folder = tmp_path_factory.mktemp("finished")
    jobs.train(jobs.read_config(write_config(folder, shapes, NO_VALIDATION)), folder / "work")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """The config, and a copy of the finished run's folder."""
    return finished / "tiny.py", shutil.copytree(finished / "work", tmp_path / "work")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_new_run_sets_the_earlier_one_aside_even_if_it_starts_from_its_model(run, cli):
    config, work = run
    before = contents(work)
    options = ["--cfg-options", "train_cfg.max_iters=1", f"load_from={work / 'model.safetensors'}"]
    status, output, _ = cli("train", config, "--work-dir", work, *options)
    assert status == 0
    assert str(work / "earlier_1") in output
    assert contents(work / "earlier_1") == before
    assert [path.name for path in work.glob("*.pth")] == ["epoch_1.pth"]


def test_resuming_from_an_older_checkpoint_keeps_the_later_ones_and_ends_in_the_same_weights(run, cli):
    config, work = run
    before = contents(work)
    assert cli("train", config, "--work-dir", work, "--resume", work / "epoch_1.pth")[0] == 0
    assert contents(work / "earlier_1") == before
    again, first = (load_model(folder / "model.safetensors").state for folder in (work, work / "earlier_1"))
    torch.testing.assert_close(again, first, rtol=0, atol=0)


def test_a_mistake_or_a_test_leaves_the_run_as_it_is(run, cli, refused):
    config, work = run
    before = contents(work)
    refused("train", config, "--work-dir", work, "--cfg-options", "train_dataloader.dataset.annotations=none.json")
    assert contents(work) == before
    assert cli("test", config, work / "model.safetensors", "--work-dir", work)[0] == 0
    assert before.items() <= contents(work).items()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("randomness.seed=1", "randomness.seed from 0 to 1"),
        ("train_dataloader.total_batch_size=8", "total_batch_size, which was 4"),
        ("optim_wrapper.optimizer.type=SGD", "optim_wrapper.optimizer.type from 'AdamW' to 'SGD'"),
        ("trainable=neck", "trainable from None"),
        ("custom_hooks=[]", "EMAHook"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_by_name(run, refused, option, message):
    config, work = run
    assert message in refused("train", config, "--work-dir", work, "--resume", "--cfg-options", option)


def test_another_dataset_of_the_same_length_is_refused_and_a_moved_one_is_not(run, shapes, tmp_path, cli, refused):
    config, work = run
    annotations = shutil.copytree(shapes, tmp_path / "moved") / "train.json"
    arguments = ["train", config, "--work-dir", work, "--resume", "--cfg-options"]
    arguments.append(f"train_dataloader.dataset.annotations={annotations}")
    assert cli(*arguments)[0] == 0
    content = json.loads(annotations.read_text())
    content["annotations"][0]["bbox"][0] += 1
    annotations.write_text(json.dumps(content))
    assert "images or boxes" in refused(*arguments)
    content["categories"][0]["name"] = "zebra"
    annotations.write_text(json.dumps(content))
    assert "classes, which were red square" in refused(*arguments)


def test_a_changed_rate_and_decay_apply_to_the_first_step_and_are_logged(run, capfd):
    config, work = run
    options = ["resume=True", "train_cfg.max_iters=13", "param_scheduler.0.end=24"]
    options += ["optim_wrapper.optimizer.lr=0.004", "optim_wrapper.optimizer.weight_decay=0"]
    earlier = torch.load(work / "epoch_2.pth")
    runner = jobs.train(jobs.read_config(config, options), work)
    assert runner.message_hub.get_scalar("train/lr").data[0].tolist() == pytest.approx([0.004 * (1 - 0.99 * 12 / 24)])
    assert "Changed optim_wrapper.optimizer.weight_decay from 0.05 to 0" in capfd.readouterr().out
    # Without decay the two groups have become one, and each parameter must still have its own moments.
    (group,) = runner.optim_wrapper.optimizer.param_groups
    assert group["weight_decay"] == 0
    moments = dict(zip(earlier["meta"]["run"]["parameters"], earlier["optimizer"]["state"].values(), strict=True))
    for name, parameter in runner.detector.named_parameters():
        state = runner.optim_wrapper.optimizer.state[parameter]
        assert state["step"] == 13
        assert (state["exp_avg_sq"] >= 0.998 * moments[name]["exp_avg_sq"]).all()


@pytest.mark.parametrize(
    "schedulers",
    [
        "dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=8), dict(type='CosineAnnealingLR')",
        "dict(type='ReduceOnPlateauLR', monitor='AP', rule='greater', patience=0, threshold=9, threshold_rule='abs')",
    ],
)
def test_stock_schedulers_resume_at_the_same_rates(tmp_path, shapes, schedulers):
    config = write_config(tmp_path, shapes, f"param_scheduler = [{schedulers}]\ntrain_cfg.update(max_epochs=3)")
    options = ["train_cfg.val_interval=9", "train_dataloader.dataset.max_images=8"]
    whole = jobs.train(jobs.read_config(config, options), tmp_path / "a")
    resumed = jobs.train(jobs.read_config(config, [*options, f"resume={tmp_path / 'a/epoch_1.pth'}"]), tmp_path / "b")
    expected, found = (each.message_hub.get_scalar("train/lr").data[0].tolist() for each in (whole, resumed))
    assert found == expected[2:]


def test_a_damaged_checkpoint_does_not_block_a_sound_one(run, cli, refused):
    config, work = run
    (work / "epoch_1.pth").write_bytes(b"half")
    status, output, _ = cli("train", config, "--work-dir", work, "--resume")
    assert (status, "epoch_1.pth is damaged" in output) == (0, True)
    (work / "epoch_2.pth").write_bytes(b"half")
    assert "epoch_2.pth is damaged" in refused("train", config, "--work-dir", work, "--resume")


def test_steps_that_are_not_finite_neither_push_out_checkpoints_nor_end_well(tmp_path, shapes, refused):
    options = [
        "train_dataloader.dataset.max_images=8",
        "train_cfg.max_epochs=6",
        "default_hooks.checkpoint.max_keep_ckpts=1",
    ]
    config = write_config(tmp_path, shapes, troubled(4, "nan"))
    assert "not been finite for 8 steps" in refused("train", config, "--work-dir", tmp_path, "--cfg-options", *options)
    assert [path.name for path in tmp_path.glob("*.pth")] == ["epoch_2.pth"]
    assert not (tmp_path / "model.safetensors").exists()


def test_a_killed_loader_worker_is_one_message(tmp_path, shapes, refused):
    config = write_config(tmp_path, shapes, troubled(1, "kill"))
    options = ["--cfg-options", "train_dataloader.num_workers=1"]
    assert "loader worker was killed" in refused("train", config, "--work-dir", tmp_path, *options)


def test_resume_finds_checkpoints_under_the_hooks_own_folder_and_names(run, tmp_path):
    config, work = run
    (tmp_path / "disk/work").mkdir(parents=True)
    (work / "epoch_2.pth").rename(tmp_path / "disk/work/run-002.pth")
    options = [f"default_hooks.checkpoint.out_dir={tmp_path / 'disk'}", "resume=True"]
    options.append("default_hooks.checkpoint.filename_tmpl=run-{:03}.pth")
    runner = jobs.train(jobs.read_config(config, options), work)
    assert runner.iter == 12
    assert "train/lr" not in runner.message_hub.log_scalars  # it took no step
