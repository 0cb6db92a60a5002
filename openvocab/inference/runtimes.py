"""ONNX Runtime and OpenVINO behind one call: named arrays in, and named arrays out."""

import io
import logging
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from openvocab.errors import UserError
from openvocab.extras import import_quietly
from openvocab.threads import core_count

if TYPE_CHECKING:
    from openvino import Core, InferRequest, Model

logger = logging.getLogger(__name__)

METADATA_KEY = "openvocab"
FP32_KEY = "openvocab_fp32"  # marks a graph for which "auto" never means bf16
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SHAPES_KEPT = 8
_LARGE_VOCABULARY_BYTES = 8 << 20  # about 2,000 prompts


class UnusableDevice(UserError):
    """The backend can't run on the device that was asked for, whatever the model."""


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or is not a model that `openvocab export` wrote. Export it again.")


class OnnxGraph:
    """One graph in ONNX Runtime.

    precision: "auto" or "fp32", since a graph runs as it was written.
    device: a GPU that is named is used, or refused. Without a name, a GPU is used if it works.
    """

    def __init__(self, path: Path, precision: str = "fp32", device: str | None = None) -> None:
        runtime = import_quietly("onnxruntime")
        if precision not in ("auto", "fp32"):
            raise UserError(f"ONNX Runtime runs an export as it was written, and not in {precision}. Use fp32.")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device or "cpu"):
            raise UnusableDevice(f"ONNX Runtime can't use {device}. Use cpu, cuda or cuda:N.")
        providers: list[str | tuple[str, dict[str, Any]]] = [_CPU]
        if _CUDA in runtime.get_available_providers() and device != "cpu":
            providers.insert(0, (_CUDA, {"device_id": (device or "").partition(":")[2] or 0}))
        elif device not in (None, "cpu"):
            raise UnusableDevice(f"This ONNX Runtime can't use {device}. Install onnxruntime-gpu in its place.")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = core_count(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, decoding needs the cores
        try:
            # It prints why a GPU failed, and standard output is for detections.
            with redirect_stdout(sys.stderr) if len(providers) > 1 else nullcontext():
                self.session = runtime.InferenceSession(path, options, providers)
            self.metadata: str = self.session.get_modelmeta().custom_metadata_map[METADATA_KEY]
        except Exception as error:  # its errors have no common base
            raise _damaged(path) from error
        self.session.disable_fallback()  # or a run that fails on the GPU would move the session to the CPU
        if len(providers) > 1 and _CUDA not in self.session.get_providers():
            problem = f"ONNX Runtime could not start on {device or 'the GPU'}"
            advice = "Check that the GPU exists and that onnxruntime-gpu finds its versions of CUDA and cuDNN"
            if device:
                raise UnusableDevice(f"{problem}. {advice}, or use --device cpu.")
            logger.warning("%s, and runs on the CPU. %s.", problem, advice)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self.session.run(None, {each.name: inputs[each.name] for each in self.session.get_inputs()})
        return {each.name: value for each, value in zip(self.session.get_outputs(), outputs, strict=True)}


@cache
def _openvino_core() -> "Core":
    return import_quietly("openvino").Core()


def has_native_bf16() -> bool:
    """Ask OpenVINO whether this CPU computes in bf16."""
    return "BF16" in _openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _read_for_openvino(path: Path) -> "Model":
    """Read a graph, in a form without signed INT8 activations, which OpenVINO computes wrongly."""
    model = _openvino_core().read_model(path)
    if not _has_signed_activations(model):
        return model
    if path.suffix.lower() != ".onnx":
        raise UserError(
            f"{path} has signed INT8 activations, which OpenVINO computes wrongly. "
            "Write the .xml with `openvocab export`, and do not convert it from ONNX."
        )
    import onnx

    from openvocab.inference.int8 import make_activations_unsigned

    graph = onnx.load(path)
    make_activations_unsigned(graph)
    return _openvino_core().read_model(io.BytesIO(graph.SerializeToString()))


def _has_signed_activations(model: "Model") -> bool:
    quantisers = (op for op in model.get_ops() if op.get_type_name() == "FakeQuantize")
    readers = (port.get_node() for op in quantisers for port in op.output(0).get_target_inputs())
    return any(each.get_output_element_type(0).get_type_name() == "i8" for each in readers)


class OpenVinoGraph:
    """One graph in OpenVINO, compiled for each shape of `pixels` that it meets, since fixed shapes run faster."""

    def __init__(self, path: Path, precision: str = "fp32", device: str | None = None) -> None:
        if device not in (None, "cpu"):
            raise UnusableDevice(
                f"OpenVINO runs on the CPU here, and not on {device}. Use an ONNX export or the model file."
            )
        try:
            self.model = _read_for_openvino(path)
            self.metadata: str = self.model.get_rt_info(["framework", METADATA_KEY]).astype(str)
        except RuntimeError as error:
            raise _damaged(path) from error
        if any(op.get_type_name() in ("FakeQuantize", "DequantizeLinear") for op in self.model.get_ops()):
            precision = "fp32"  # for what is not INT8: OpenVINO lacks kernels for some mixtures with bf16
        elif precision == "auto":
            precision = "bf16" if has_native_bf16() and not self.model.has_rt_info(["framework", FP32_KEY]) else "fp32"
        self.settings = {
            "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
            "INFERENCE_NUM_THREADS": core_count(),
        }
        self.names = [each.any_name for each in self.model.inputs]
        self._request = lru_cache(_SHAPES_KEPT)(self._compile)
        self._last: InferRequest | None = None
        self._running = threading.Lock()  # a request holds one call's arrays, and one call uses all cores

    def _compile(self, shape: tuple[int, ...] | None) -> "InferRequest":
        model = self.model.clone()
        if shape:
            model.reshape({"pixels": list(shape)})
        return _openvino_core().compile_model(model, "CPU", self.settings).create_infer_request()

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._running:
            return self._infer(inputs)

    def _infer(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        request = self._request(inputs["pixels"].shape if "pixels" in inputs else None)
        vocabulary_bytes = sum(inputs[name].nbytes for name in self.names if name != "pixels")
        if request is not self._last and vocabulary_bytes > _LARGE_VOCABULARY_BYTES:
            if self._last is not None:  # or every shape would keep its own buffers for all the logits
                self._last.get_compiled_model().release_memory()
            self._last = request
        outputs = request.infer({name: inputs[name] for name in self.names}, share_inputs=True)
        return {name: value for port, value in outputs.items() for name in port.names}


Graph = OnnxGraph | OpenVinoGraph
