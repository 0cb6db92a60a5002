"""From a decoded image to final boxes, beside Ultralytics on the same weights: defaults, fp32, exports and INT8."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks import rivals
from benchmarks.timing import describe_machine, median_times, report
from openvocab import Detector
from openvocab.cli import main as openvocab
from openvocab.extras import import_quietly
from openvocab.files import write_json
from openvocab.media.images import write_image

NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()
DEFAULT_TARGETS = {80: 2, 1203: 4} if NATIVE_BF16 else {80: 1.5, 1203: 2.5}
FP32_TARGETS, EXPORT_TARGETS = {3: 1, 1203: 1.8}, {80: 1.2, 1203: 1.5}


def peer_exports(peer, folder, image):
    """Its predictor on its ONNX export in fp32, and on its OpenVINO export in fp32 and as OpenVINO chooses."""
    ultralytics, openvino = rivals.import_ultralytics(), import_quietly("openvino")
    peer.model.pt_path = str(folder / "peer.pt")
    paths = {"onnx": peer.export(format="onnx"), "openvino": peer.export(format="openvino")}
    calls, compile_model = {}, openvino.Core.compile_model
    for name, kind, hint in (
        ("onnx fp32", "onnx", None),
        ("openvino fp32", "openvino", "f32"),
        ("openvino auto", "openvino", None),
    ):
        # It has no option for the precision.
        settings = {"INFERENCE_PRECISION_HINT": hint} if hint else {}
        openvino.Core.compile_model = lambda *a, config, own=settings, **k: compile_model(*a, config=config | own, **k)
        calls[f"peer {name}"] = partial(ultralytics.YOLO(paths[kind], task="detect").predict, image, verbose=False)
        calls[f"peer {name}"]()
    openvino.Core.compile_model = compile_model
    return calls


def our_exports(model, prompts, folder, image):
    write_image(folder / "images/0.png", image)
    images = [{"id": 0, "file_name": "0.png", "width": 640, "height": 640}]
    write_json(folder / "calibration.json", {"images": images, "categories": [{"id": 1, "name": "unrelated"}]})
    baked = ["export", str(model), "--prompts", *prompts, "--out"]
    openvocab([*baked, str(folder / "a.onnx")])
    openvocab([*baked, str(folder / "int8.xml"), "--int8", str(folder / "calibration.json")])
    return {
        "export onnx fp32": Detector(folder / "a.onnx"),
        "export openvino fp32": Detector(folder / "a.onnx", engine="openvino", precision="fp32"),
        "export openvino auto": Detector(folder / "a.onnx", engine="openvino"),
        "export int8": Detector(folder / "int8.xml"),
    }


def compare(size, count, folder, exports, rounds):
    """Gives our default detector."""
    image, prompts, model = rivals.scene(), rivals.PROMPTS[:count], folder / "model-worldv2.pt"
    peer = rivals.save_peer(model, size, prompts, image)
    ours = {
        "default": Detector(model, device="cpu"),
        "fp32": Detector(model, device="cpu", precision="fp32"),
        "torch fp32": Detector(model, device="cpu", precision="fp32", engine="torch"),
    }
    calls = {}
    if exports and count > 3:
        calls, ours = peer_exports(peer, folder, image), ours | our_exports(model, prompts, folder, image)
    calls["peer"] = partial(peer.predict, image, verbose=False, device="cpu")
    times = median_times(calls | {name: partial(detector, image) for name, detector in ours.items()}, rounds)

    label = f"v2-{size.upper()}, {count} prompts"
    # Ultralytics gives a box only its best class, and we give it each that passes.
    print(f"{label}: {len(ours['fp32'](image))} detections against {len(calls['peer']()[0])}")
    report("  defaults", times["default"], times["peer"], DEFAULT_TARGETS.get(count))
    report("  fp32", times["fp32"], times["peer"], FP32_TARGETS.get(count))
    report("  fp32 in PyTorch", times["torch fp32"], times["peer"], FP32_TARGETS.get(count))
    if "export int8" in times:
        own, theirs = (
            min(times[f"{side} {name} fp32"] for name in ("onnx", "openvino")) for side in ("export", "peer")
        )
        report("  fastest fp32 exports", own, theirs, EXPORT_TARGETS[count])
        report(
            "  OpenVINO exports, at its own precision",
            times["export openvino auto"],
            times["peer openvino auto"],
            EXPORT_TARGETS[count],
        )
        report("  INT8 against its fastest fp32 export", times["export int8"], theirs, 2)
    return partial(ours["default"], image)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="s")
    parser.add_argument("--prompts", type=int, nargs="+", default=[3, 80, 1203])
    parser.add_argument("--exports", action="store_true")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as root:
        defaults = {
            n: compare(options.size, n, Path(root, str(n)), options.exports, options.rounds) for n in options.prompts
        }
        times = median_times(defaults, 2 * options.rounds)
    few, many = min(times), max(times)
    print(f"Our time at {many} prompts is {times[many] / times[few]:.2f} times that at {few} (target 1.3)")
