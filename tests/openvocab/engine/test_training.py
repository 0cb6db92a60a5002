import gc
import json
import os
import shutil
from contextlib import closing

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.registry import HOOKS
from mmyolo.models.layers import ExpMomentumEMA
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from openvocab.engine import jobs, loader
from openvocab.engine.ema import FusedExpMomentumEMA
from openvocab.engine.schedulers import WarmupLinearLR
from openvocab.models.building import build_detector
from openvocab.models.loading import load_model
from tests.builders import HashTextEncoder, save_lively, write_config, yolo_config


@HOOKS.register_module(force=True)
class AtStep(Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.step or (self.action == "poison" and runner.iter > self.step):
            data_batch[0].colour.fill_(torch.nan)


def with_hook(step, action):
    return f"custom_hooks = [*_base_.custom_hooks, dict(type='AtStep', step={step}, action={action!r})]"


def test_train_then_test_as_openmmlab_users_do(tmp_path, shapes, cli, monkeypatch):
    encoded, encode = [], HashTextEncoder.encode
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(HashTextEncoder, "encode", lambda self, new, *_: encoded.extend(new) or encode(self, new))
    backends = "visualizer = dict(vis_backends=[dict(type='TensorboardVisBackend')])"
    config, work = write_config(tmp_path, shapes, backends), tmp_path / "work"
    options = ["--cfg-options", "log_level=INFO", "default_hooks.logger.interval=3", "train_dataloader.num_workers=1"]
    status, log, errors = cli("train", config, "--work-dir", work, *options)
    assert status == 0, errors
    assert all(word in log for word in ("eta:", "images/s:", "data_wait:"))
    assert len(encoded) == len(set(encoded)) == 31  # the names and the blank, each once
    assert len(EventAccumulator(str(next(work.glob("*/vis_data")))).Reload().Scalars("loss")) == 4

    saved, checkpoint = load_model(work / "model.safetensors"), load_model(work / "epoch_2.pth")
    assert len(saved.classes) == 24
    torch.testing.assert_close(saved.state, dict(checkpoint.state), rtol=0, atol=0)
    validated = json.loads((work / "metrics.json").read_text())
    assert (
        cli("test", config, work / "model.safetensors", "--work-dir", tmp_path, "--show-dir", tmp_path / "show")[0] == 0
    )
    assert json.loads((tmp_path / "metrics.json").read_text()) == validated
    assert {"AP", "AP50_base", "AP50_novel"} <= validated.keys()
    assert len(list(tmp_path.glob("show/*.jpg"))) == 9


def test_a_loader_worker_frees_none_of_the_main_process_s_garbage(tmp_path, shapes, monkeypatch):
    class Garbage:
        def __del__(self):
            (tmp_path / f"freed_in_{os.getpid()}").touch()

    config = jobs.read_config(write_config(tmp_path, shapes), ["train_dataloader.num_workers=1"])
    batches = jobs.build_runner(config, tmp_path).train_dataloader.stream(0, 0, 1)
    monkeypatch.setattr(loader, "_outlast_preemption", lambda worker: gc.collect())
    garbage = Garbage()
    garbage.cycle = garbage
    gc.collect()  # it is now old, and outlives the minor collections before the fork
    del garbage
    with closing(batches):
        next(batches)
    gc.collect()
    assert [path.name for path in tmp_path.glob("freed_in_*")] == [f"freed_in_{os.getpid()}"]


def test_a_loss_that_stays_not_finite_stops_the_run_and_the_checkpoint_remains(tmp_path, shapes, refused):
    config = write_config(tmp_path, shapes, with_hook(7, "poison"))
    assert "not been finite for 3 steps" in refused(
        "train", config, "--work-dir", tmp_path, "--cfg-options", "train_cfg.max_bad_steps=3"
    )
    assert [path.name for path in tmp_path.glob("*.pth")] == ["epoch_1.pth"]
    assert all(value.isfinite().all() for value in load_model(tmp_path / "epoch_1.pth").state.values())


def test_one_bad_step_is_skipped(tmp_path, shapes, cli):
    assert cli("train", write_config(tmp_path, shapes, with_hook(2, "once")), "--work-dir", tmp_path)[0] == 0
    assert all(value.isfinite().all() for value in load_model(tmp_path / "model.safetensors").state.values())


def test_unreadable_images_are_skipped_up_to_a_share(tmp_path, shapes, cli, refused):
    copy = shutil.copytree(shapes, tmp_path / "shapes")
    arguments = [
        "train",
        write_config(tmp_path, copy),
        "--work-dir",
        tmp_path,
        "--cfg-options",
        "train_cfg.max_epochs=1",
    ]
    (copy / "train/00001.png").write_bytes(b"junk")
    status, log, _ = cli(*arguments)
    assert status == 0
    assert log.count("00001.png is damaged") == 1
    for index in range(2, 8):
        (copy / f"train/0000{index}.png").unlink()
    assert "More than 5% of the images" in refused(*arguments)


def test_loading_is_strict_unless_the_config_lists_the_modules(tmp_path, shapes, refused, model_file):
    config = write_config(tmp_path, shapes)
    assert "unexpected: bbox_head.proto_pred" in refused("test", config, model_file, "--work-dir", tmp_path)
    options = [
        f"load_from={model_file}",
        "load_dropped=[seg_preds,proto_pred,attn_block]",
        "model.neck.text_guided=False",
    ]
    model = jobs.build_runner(jobs.read_config(config, options), tmp_path).detector
    key = "neck.top_down_layers.0.final_conv.conv.weight"
    assert torch.equal(model.state_dict()[key], load_model(model_file).state[key][:, :192])


def test_training_the_mask_head_alone_changes_nothing_else(tmp_path, shapes):
    start = save_lively(tmp_path / "start.safetensors", yolo_config())
    options = [f"load_from={start}", "model.masks=True", "load_fresh=[seg_preds,proto_pred]"]
    options += ["trainable=[bbox_head.seg_preds,bbox_head.proto_pred]", "train_cfg.max_epochs=1"]
    jobs.train(jobs.read_config(write_config(tmp_path, shapes), options), tmp_path)
    before, after = load_model(start).state, load_model(tmp_path / "model.safetensors").state
    torch.testing.assert_close({key: after[key] for key in before}, before, rtol=0, atol=0)
    assert after["bbox_head.proto_pred.conv1.bn.running_mean"].any()
    assert "mask_AP50" in json.loads((tmp_path / "metrics.json").read_text())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("train_dataloader.dataset.annotations=none.json", "none.json does not exist"),
        ("train_dataloader.dataset.images=nowhere", "are not in nowhere"),
        ("train_dataloader.augmentation.mosiac=False", "mosiac"),
        ("model.neck.type=NoSuchNeck", "NoSuchNeck"),
        ("model.input_size=100", "multiple of 32"),
        ("load_from=nothing.pth", "nothing.pth is neither a file nor a name"),
    ],
)
def test_mistakes_in_a_config(tmp_path, shapes, refused, option, message):
    assert message in refused("train", write_config(tmp_path, shapes), "--work-dir", tmp_path, "--cfg-options", option)


def test_every_parameter_is_optimised_and_warm_up_never_exceeds_a_groups_rate():
    model, config = build_detector(yolo_config()), jobs.read_config("configs/yolo_world/pretrain/v2_s.py").optim_wrapper
    wrapper = build_optim_wrapper(model, config | {"paramwise_cfg": {"custom_keys": {"backbone": {"lr_mult": 0.01}}}})
    groups = {parameter: group for group in wrapper.optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert groups[parameter]["lr"] == pytest.approx(2e-5 if "backbone" in name else 2e-3)
        assert groups[parameter]["weight_decay"] == (
            0 if name.endswith(("bias", "bn.weight", "norm.weight", "scale")) else 0.2
        )
    scheduler, factors = WarmupLinearLR(wrapper, warmup=0.1, end=100, by_epoch=False), []
    for _ in range(100):
        factors.append([group["lr"] / group["initial_lr"] for group in wrapper.optimizer.param_groups])
        wrapper.step()
        scheduler.step()
    expected = torch.linspace(1, 0.01, 101)[:100] * (torch.arange(1, 101) / 10).clamp(max=1)
    torch.testing.assert_close(torch.tensor(factors), expected[:, None].expand(-1, 4))


def test_fused_moving_average_equals_mmyolos():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    ours, theirs = FusedExpMomentumEMA(model, 0.01, 5), ExpMomentumEMA(model, 0.01, 5, update_buffers=True)
    for _ in range(12):
        torch.nn.init.normal_(model[0].weight)
        model(torch.randn(4, 3))
        ours.update_parameters(model)
        theirs.update_parameters(model)
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    torch.testing.assert_close(ours.module[1].running_var, theirs.module[1].running_var)


@pytest.mark.parametrize("known", [[], ["zebra", "red square"]])
def test_every_class_of_the_data_is_learned_whatever_the_first_model_knew(tmp_path, shapes, known):
    config = yolo_config(**{"learned": known} if known else {})
    start = save_lively(tmp_path / "start.safetensors", config)
    options = [f"load_from={start}", "model.learned=classes"]
    learned = jobs.build_runner(jobs.read_config(write_config(tmp_path, shapes), options), tmp_path).detector.learned
    names = [each["name"] for each in json.loads((shapes / "train.json").read_text())["categories"]]
    assert learned.names == known + [name for name in names if name not in known]
    if known:
        assert torch.equal(learned.weight[:2], load_model(start).state["learned.weight"])
