"""MMEngine's usual settings take effect, and those that would not are refused."""

import io
import re

import pytest
import torch
from mmengine.optim import DefaultOptimWrapperConstructor, build_optim_wrapper
from torch import nn

from openvocab.engine import jobs
from openvocab.engine.launch import choose_launcher
from openvocab.engine.optimizer import MixedPrecisionOptimWrapper
from openvocab.errors import UserError
from openvocab.files import CONFIGS
from tests.builders import write_config

NO_VALIDATION = "val_cfg = val_dataloader = val_evaluator = None"


def grouped(model, paramwise_cfg):
    config = jobs.read_config("configs/_base_/runtime.py").optim_wrapper
    config.optimizer.update(lr=0.1, weight_decay=0.2)
    return build_optim_wrapper(model, config | {"paramwise_cfg": paramwise_cfg})


def small_network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, groups=4), nn.PReLU(), nn.Linear(2, 2)
    )


def test_paramwise_keys_give_mmengines_rates_and_decays():
    rules = {"bias_lr_mult": 2, "bias_decay_mult": 0.5, "norm_decay_mult": 0.25, "dwconv_decay_mult": 0.1}
    rules |= {"flat_decay_mult": 0.7, "custom_keys": {"4.weight": {"lr_mult": 3, "decay_mult": 4}}}
    model = small_network()
    stock = DefaultOptimWrapperConstructor({"optimizer": {"type": "AdamW", "lr": 0.1, "weight_decay": 0.2}}, rules)
    ours, theirs = (
        {
            each: (group["lr"], group["weight_decay"])
            for group in wrapper.optimizer.param_groups
            for each in group["params"]
        }
        for wrapper in (grouped(model, rules), stock(model))
    )
    assert [ours[each] for each in model.parameters()] == [theirs[each] for each in model.parameters()]
    assert len(set(ours.values())) == 6


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"norm_decay_mul": 0}, "Did you mean norm_decay_mult"),
        ({"custom_keys": {"0.": {"lr_multi": 0}}}, "Did you mean lr_mult"),
        ({"custom_keys": {"bias": {"decay_mult": 1}}}, "would do nothing"),
    ],
)
def test_paramwise_keys_that_would_do_nothing_are_refused(rules, message):
    with pytest.raises(UserError, match=message):
        grouped(small_network(), rules)


@pytest.mark.parametrize(
    ("clip_grad", "expected"),
    [
        (None, [3, -4]),
        ({"max_norm": 2.5}, [1.5, -2]),
        ({"max_norm": 3.5, "norm_type": 1}, [1.5, -2]),
        ({"type": "value", "clip_value": 3.5}, [3, -3.5]),
    ],
)
def test_clip_grad_takes_the_place_of_the_base_configs_norm(clip_grad, expected):
    weight = nn.Parameter(torch.zeros(2))
    wrapper = MixedPrecisionOptimWrapper(torch.optim.SGD([weight], 1), "fp32", max_grad_norm=0.1, clip_grad=clip_grad)
    weight.grad = torch.tensor([3.0, -4])
    wrapper.step()
    torch.testing.assert_close(-weight.detach(), torch.tensor(expected, dtype=torch.float32))


def rates(runner):
    return runner.message_hub.get_scalar("train/lr").data[0].tolist()


def test_max_iters_a_schedulers_begin_and_auto_scale_lr(tmp_path, shapes):
    """A step is two batches of two images, and an epoch six steps."""
    settings = f"""{NO_VALIDATION}
auto_scale_lr = dict(enable=True, base_batch_size=8)
param_scheduler = [dict(type="WarmupLinearLR", warmup=0, end_factor=0, begin=3, by_epoch=False)]
"""
    config = write_config(tmp_path, shapes, settings)
    runner = jobs.train(jobs.read_config(config, ["train_cfg.max_iters=7"]), tmp_path / "work")
    assert rates(runner) == pytest.approx([1e-3] * 4 + [0.75e-3, 0.5e-3, 0.25e-3])
    assert (tmp_path / "work/model.safetensors").exists()
    longer = jobs.train(jobs.read_config(config, ["train_cfg.max_iters=9", "resume=True"]), tmp_path / "work")
    assert (len(rates(longer)), longer.iter, longer.epoch) == (2, 9, 2)


def test_stock_schedulers_and_hooks(tmp_path, shapes, cli):
    settings = """
param_scheduler = [
    dict(type="LinearLR", start_factor=0.5, by_epoch=False, end=3),
    dict(type="MultiStepLR", milestones=[1], gamma=0.1),
]
custom_hooks = [
    dict(type="CheckInvalidLossHook", interval=1),
    dict(type="EarlyStoppingHook", monitor="AP", min_delta=2, patience=1),
]
default_hooks = dict(checkpoint=dict(save_best="auto"))
"""
    config = write_config(tmp_path, shapes, settings)
    runner = jobs.train(
        jobs.read_config(config, ["train_cfg.max_epochs=5", "train_cfg.val_interval=1"]), tmp_path / "w"
    )
    assert rates(runner) == pytest.approx(
        [1e-3, 1.5e-3] + [2e-3] * 4 + [2e-4] * 6
    )  # and so it stopped after two epochs
    (best,) = tmp_path.glob("w/best_AP_epoch_*.pth")
    assert cli("test", config, best, "--work-dir", tmp_path / "test")[0] == 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("trainabel = ['neck']", [], "Did you mean trainable"),
        ("train_pipeline = [dict(type='RandomFlip')]", [], "Set train_dataloader.pipeline"),
        ("max_epochs = 77  # max_epochs is short", [], "Set train_cfg.max_epochs"),
        ("max_epochs = 4", [], "Set train_cfg.max_epochs"),  # another setting's value
        ("neck = dict(text_guided=False)", [], "Put it inside"),
        ("activation_checkpointing = ['backbone']", [], "smaller train_dataloader.batch_size"),
        ("model.update(neck=dict(init_cfg=dict(type='Pretrained', checkpoint='a.pth')))", [], "Only a backbone"),
        ("custom_hooks = [dict(type='NumClassCheckHook')]", [], "no class count"),
        ("", ["default_hooks.checkpoint.intervall=5"], "Did you mean interval"),
        ("", ["default_hooks.checkpoint.save_best=coco/bbox_mAP", "train_cfg.max_iters=1"], "the metrics are AP, "),
        ("", ["lr=0.1"], "Set optim_wrapper.optimizer.lr"),
        ("epochs = 3\ntrain_cfg = dict(max_epochs=epochs)", ["epochs=4"], "`epochs`, which is no setting"),
        ("", ["env_cfg.cudnn_benchmarks=False"], "Did you mean cudnn_benchmark"),
        ("", ["optim_wrapper.accumulative_counts=4"], "Set train_dataloader.total_batch_size"),
        ("", ["optim_wrapper.type=AmpOptimWrapper"], "Leave the type out"),
        ("", ["train_cfg.val_intervall=4"], "Did you mean val_interval"),
        ("", ["train_dataloader.total_batchsize=4"], "Did you mean total_batch_size"),
        ("", ["model.input_sise=64"], "Did you mean input_size"),
        ("", ["model.neck.type=RepVLPan"], "Did you mean RepVLPAN"),
        ("", ["model.neck.type=mmdet.YOLOv8PAFPN"], "Did you mean mmyolo.YOLOv8PAFPN"),
        ("", ["param_scheduler.0.type=CosineAnealingLR"], "Did you mean CosineAnnealingLR"),
        ("", ["param_scheduler.0.begins=4"], "Did you mean begin"),
        ("", ["trainable=nek"], "Did you mean neck"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, shapes, refused, text, options, message):
    config = write_config(tmp_path, shapes, text)
    assert message in refused("train", config, "--work-dir", tmp_path, "--cfg-options", "log_level=ERROR", *options)


def test_helper_variables_are_legal_also_in_a_dumped_config(tmp_path, shapes):
    helpers = "max_epochs, notes, base_lr = 3, 'unused', 0.5\ntrain_cfg = dict(max_epochs=max_epochs)\n"
    config = jobs.read_config(
        write_config(tmp_path, shapes, helpers + "optim_wrapper = dict(optimizer=dict(lr=base_lr / 4))")
    )
    config.train_cfg.max_iters = 1
    jobs.train(config, tmp_path / "work")
    assert jobs.read_config(tmp_path / "work/tiny.py").optim_wrapper.optimizer.lr == 0.125
    for path in CONFIGS.glob("_base_/**/*.py"):  # tests/test_configs.py reads the others
        jobs.read_config(path)


def test_the_launcher_option_must_agree_with_the_environment(tmp_path, shapes, refused, monkeypatch):
    config = write_config(tmp_path, shapes)
    assert "torchrun" in refused("train", config, "--launcher", "pytorch", "--local-rank=0")
    assert "srun" in refused("test", config, "model", "--launcher", "slurm")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert choose_launcher("pytorch") == "pytorch"
    assert "one of several" in refused("train", config, "--launcher", "none")


def test_the_console_is_short_and_the_log_file_whole(tmp_path, shapes, cli):
    options = ["--cfg-options", "log_level=INFO", "model.masks=True"]
    status, output, errors = cli("train", write_config(tmp_path, shapes), "--work-dir", tmp_path, *options)
    assert (status, errors) == (0, "")
    lines = output.splitlines()
    steps = [at for at, line in enumerate(lines) if re.match(r"epoch \d/2  step \d+/12  eta: .* loss: ", line)]
    assert steps[0] <= 15
    assert "Total batch size 4 = batch size 2 × accumulation 2 × world size 1, in float32 on cpu" in lines
    assert max(len(lines[at]) for at in steps) <= 120
    assert "Metrics:  AP " in output
    assert lines[-2] == f"The model is {tmp_path / 'model.safetensors'}"
    assert "deprecated" not in output
    (log,) = tmp_path.glob("*/*.log")
    assert all(text in log.read_text() for text in ("System environment", "Config:", "Hooks will be", "Epoch(train)"))


def test_a_terminal_gets_a_progress_bar(tmp_path, shapes, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", terminal)
    jobs.train(jobs.read_config(write_config(tmp_path, shapes, NO_VALIDATION), ["log_level=INFO"]), tmp_path)
    assert re.search(r"\repoch 2/2: .*\d+/12 \[\d\d:\d\d<\d\d:\d\d.* loss: ", terminal.getvalue())
    assert "step 1/12" not in terminal.getvalue()


def test_ranks_share_the_shuffles_seed_even_with_diff_rank_seed(tmp_path, shapes, monkeypatch):
    runner = jobs.build_runner(jobs.read_config(write_config(tmp_path, shapes)), tmp_path)
    monkeypatch.setattr("mmengine.runner.utils.get_rank", lambda: 3)
    monkeypatch.setattr(runner, "_rank", 3)
    runner.set_randomness(seed=5, diff_rank_seed=True)
    assert (runner.seed, torch.initial_seed()) == (5, 8)
