"""The device gives the CPU's losses, weight updates and detections, also with CUDA graphs and `compile`."""

from itertools import count

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from benchmarks.gpu.setup import save_model, short_run, small_models
from openvocab import Detector
from openvocab.engine import jobs
from openvocab.files import read_json
from tests.builders import assert_same_detections, random_image

# Adam would turn rounding errors in tiny gradients into whole steps.
_SMALL_STEPS = {"optim_wrapper.optimizer": {"type": "SGD", "lr": 1e-4, "weight_decay": 0}}
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 0.02, 0.05
_run_numbers = count()


def check_losses(setup):
    torch.backends.cudnn.allow_tf32 = False
    for name, model in small_models().items():
        graph_settings = (False,) if name == "EdaDet" else setup.graph_settings
        _compare_training(setup, name, model, [{"cuda_graphs": each} for each in graph_settings])


def check_compile(setup):
    torch.backends.cudnn.allow_tf32 = False
    if setup.small:
        torch.compiler.set_stance(force_backend="aot_eager")  # building CPU kernels takes minutes
    models = small_models()
    for name in ("YOLO-World v2", "EdaDet"):
        _compare_training(setup, name, models[name], [{"compile": True}])
        expected = _best_test_scores(setup, models[name], "cpu", {})
        found = _best_test_scores(setup, models[name], setup.device, {"compile": True})
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
        print(f"{name}: testing with compile=True gives each image the CPU's best score.")


def check_detections(setup):
    torch.backends.cudnn.allow_tf32 = False
    images = [random_image(300, 200, seed) for seed in range(3)]
    for name, config in small_models().items():
        model, shared = save_model(setup, config), {"engine": "torch", "score_thr": 0.01}
        expected = Detector(model, device="cpu", precision="fp32", **shared)(images)
        for graphs in setup.graph_settings:
            options = shared | {"device": setup.device} | ({"cuda_graphs": True} if graphs else {})
            exact, half = (Detector(model, precision=each, **options) for each in ("fp32", setup.precision))
            for _ in range(3):  # CUDA graphs warm up, record, and replay
                for found, rounded, reference in zip(exact(images), half(images), expected, strict=True):
                    # Rounding may move a detection across the limit of 300, so only the better half must match.
                    assert_same_detections(found[: len(found) // 2 + 1], reference, subset=True)
                    assert_same_detections(reference[: len(reference) // 2 + 1], found, subset=True)
                    assert abs(rounded.confidence[0] - reference.confidence[0]) < 0.05
            print(f"{name}, cuda_graphs={graphs}: the CPU's detections in fp32, and best score in {setup.precision}.")


def _compare_training(setup, name, model, variants):
    """variants: the changes to the config for each run on the device."""
    expected_losses, expected_update = _train(setup, model, "cpu", {})
    for changes in variants:
        with torch.backends.mkldnn.flags(
            enabled=False, allow_tf32=None
        ):  # a rehearsal too gets other kernels' rounding
            losses, update = _train(setup, model, setup.device, changes)
        loss_error = np.abs(losses / expected_losses - 1).max()
        update_error = (update - expected_update).norm() / expected_update.norm()
        print(f"{name}, {changes}: losses differ from the CPU's by {loss_error:.1e}, updates by {update_error:.1e}.")
        assert loss_error < _LOSS_TOLERANCE
        assert update_error < _UPDATE_TOLERANCE


def _train(setup, model, device, changes):
    """The logged losses of a short run, and what it added to the weights."""
    config = short_run(setup, model, _SMALL_STEPS | changes)
    runner = jobs.build_runner(config, setup.folder / f"run{next(_run_numbers)}", device)

    def weights():
        return parameters_to_vector(each.detach().cpu().contiguous() for each in runner.detector.parameters())

    initial = weights()
    runner.train()
    return runner.message_hub.get_scalar("train/loss").data[0], weights() - initial


def _best_test_scores(setup, model, device, changes):
    work = setup.folder / f"run{next(_run_numbers)}"
    config = short_run(setup, model, changes | {"test_evaluator.results_file": str(work / "results.json")})
    jobs.test(config, config.load_from, work, device)
    records = sorted(read_json(work / "results.json"), key=lambda record: record["score"])
    assert records
    return {record["image_id"]: record["score"] for record in records}
