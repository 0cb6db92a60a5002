"""Training on a second device, which `Rehearsal` stands in for."""

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook

from openvocab.engine import jobs
from openvocab.engine.step import TrainStep
from openvocab.errors import UserError
from openvocab.loading.batch import size_class
from openvocab.models.loading import load_model
from tests.builders import edadet_config, lively, make_batch, random_image, write_config, yolo_config
from tests.rehearsal import Rehearsal

TARGETS = [[0, 1, 10, 10, 60, 70], [1, 0, 30, 5, 120, 90], [1, -1, 0, 100, 20, 120]]
TRAINED_TOWER = {"type": "ClipTextEncoder", "frozen": False}
DETECTORS = {
    "v1 with masks": yolo_config("v1", masks=True),
    "v2 with learned prompts": yolo_config(learned=["dog"], extensions=[8]),
    "a trained text tower": yolo_config(text_encoder=TRAINED_TOWER),
}


def batch_for(model):
    changes = {
        "ignore_mask": torch.tensor([[[True, False]]] * 2),
        "tile_boxes": torch.tensor([[[0.0, 0, 64, 128]]] * 2),
    }
    if model.predicts_masks:
        changes |= {"masks": torch.randint(256, (3, 32, 32), dtype=torch.uint8), "has_mask": torch.ones(3, dtype=bool)}
    return make_batch(np.stack([random_image(128, 128, seed) for seed in range(2)]), TARGETS, 2, **changes)


@pytest.mark.parametrize("name", DETECTORS)
def test_yolo_world_gives_the_cpus_gradient_without_waiting(name):
    def gradient(model, batch):
        sum(model(batch).values()).backward()
        flat = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        model.zero_grad()
        return flat

    model = lively(DETECTORS[name]).train()
    model.prepare_training(["cat", "dog"], model.device)
    batch = batch_for(model)
    expected = gradient(model, batch)
    with Rehearsal() as gpu:
        model.to(gpu.device).prepare_training(["cat", "dog"], gpu.device)
        with gpu.counting() as waits:
            found = gradient(model, gpu.as_ddp_passes(model.to_device(batch)))
        assert waits == []
        assert (found.cpu() - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", list(DETECTORS)[:2])
def test_the_losses_hold_under_cudas_fp16_autocast_when_ddp_alone_moves_the_batch(name):
    model = lively(DETECTORS[name]).train()
    model.prepare_training(["cat", "dog"], model.device)
    batch = batch_for(model)
    expected = model(batch)
    with Rehearsal("cuda") as gpu, torch.no_grad():
        model.to(gpu.device).prepare_training(["cat", "dog"], gpu.device)
        with torch.autocast("cuda", torch.float16):
            found = {name: loss.cpu() for name, loss in model(gpu.as_ddp_passes(batch)).items()}
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)


def test_size_classes_are_few_and_waste_little():
    sizes = {count: size_class(count) for count in range(5000)}
    assert sorted(set(sizes.values()))[:6] == [8, 12, 16, 24, 32, 48]
    assert len(set(sizes.values())) == 20
    assert all(count <= size <= max(8, 1.5 * count) for count, size in sizes.items())


class WaitsOfSteps(Hook):
    """Counts from before a step to after its last hook. It spoils the fourth step, which must then be skipped."""

    priority = "LOWEST"

    def __init__(self, gpu=None):
        self.gpu, self.waits = gpu, []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.start = len(self.gpu.waits) if self.gpu else 0
        if runner.iter == 3:
            data_batch[0].colour.fill_(torch.nan)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.waits.append(self.gpu.waits[self.start :] if self.gpu else [])


def train(folder, shapes, gpu=None, *options, model=None):
    # Adam would turn rounding errors in tiny gradients into whole steps.
    sgd = [
        "optim_wrapper.optimizer.type=SGD",
        "optim_wrapper.optimizer.momentum=0.9",
        "optim_wrapper.optimizer.lr=1e-4",
    ]
    config = jobs.read_config(write_config(folder.parent, shapes), ["train_cfg.max_epochs=1", *sgd, *options])
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    config.model = model or config.model
    with pytest.MonkeyPatch.context() as patch:
        if gpu:
            patch.setattr("openvocab.engine.runner.get_device", lambda: gpu.device)
        runner, hook = jobs.build_runner(config, folder), WaitsOfSteps(gpu)
        runner.register_hook(hook)
        runner.train()
    return load_model(folder / "model.safetensors").state, hook.waits


@pytest.fixture(scope="module")
def cpu_weights(tmp_path_factory, shapes):
    return train(tmp_path_factory.mktemp("on_cpu") / "cpu", shapes, None, "model.masks=True")[0]


@pytest.mark.parametrize("graphs", [False, True])
def test_whole_steps_never_wait_after_the_first_and_end_in_the_cpus_weights(tmp_path, shapes, cpu_weights, graphs):
    with Rehearsal() as gpu:
        found, waits = train(tmp_path / "gpu", shapes, gpu, "model.masks=True", f"cuda_graphs={graphs}")
    assert waits[1:] == [[]] * 5
    assert gpu.replays == (11 if graphs else 0)
    assert all(value.isfinite().all() for value in found.values())
    torch.testing.assert_close(found, cpu_weights, rtol=1e-3, atol=1e-4)


def test_hooks_get_every_steps_loss_one_step_late(tmp_path, shapes, monkeypatch):
    computed, logged, step = [], [], TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda *a, **k: computed.append(step(*a, **k)) or computed[-1])
    monkeypatch.setattr(WaitsOfSteps, "after_train_iter", lambda *_, outputs, **__: logged.append(outputs["loss"]))
    train(tmp_path / "cpu", shapes, None, "train_cfg.max_epochs=2")
    losses = [sum(each.losses.values()) for each in computed]
    torch.testing.assert_close(logged, [losses[0], *losses[:-1]], equal_nan=True)


def test_edadets_whole_steps_wait_at_most_twice_a_batch(tmp_path, shapes):
    with Rehearsal() as gpu:
        found, waits = train(tmp_path / "gpu", shapes, gpu, model=edadet_config(masks=True, input_size=64))
    assert max(map(len, waits[1:])) <= 2 * 2
    assert all(value.isfinite().all() for value in found.values())


def test_cuda_graphs_are_refused_where_they_cannot_run(tmp_path, shapes):
    with pytest.raises(UserError, match="needs a GPU"):
        train(tmp_path / "cpu", shapes, None, "cuda_graphs=True")
    with Rehearsal() as gpu, pytest.raises(UserError, match="training step of EdaDet"):
        train(tmp_path / "gpu", shapes, gpu, "cuda_graphs=True", model=edadet_config())
