"""The costs of an architecture, measured with random weights so that none has to be fetched."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from openvocab.apis.info.speed import PROMPT_COUNT, Costs, time_backend
from openvocab.hardware import choose_device
from openvocab.inference.predictor import embed
from openvocab.loading.registries import nested_sections
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.building import build_detector, detector_class, storable
from openvocab.models.torch_backend import TorchBackend

_PROMPTS = [f"class {index}" for index in range(PROMPT_COUNT)]
_LARGEST_INITIAL_WEIGHT = 1e3


def measure_architecture(model: Mapping[str, Any]) -> Costs:
    """Count the parameters and operations of a config's `model`, and time it in fp32 on the default device."""
    device = choose_device()
    detector = _build_without_weights(model).to(device).eval()
    backend = TorchBackend(detector)
    costs = time_backend(backend, f"PyTorch in fp32 on {device}, with random weights")
    parameters = sum(parameter.numel() for parameter in detector.parameters())
    return costs._replace(parameters=parameters, gflops=_count_flops(backend) / 1e9)


def _build_without_weights(model: Mapping[str, Any]) -> OpenVocabularyDetector:
    """The text encoder gives way to one of the same width that has no tower: folding leaves none in the network."""
    detector_class(model)  # registers the text encoders of plugins
    config = storable(model)
    if encoder := config.get("text_encoder"):
        frozen = {"frozen": True} if "frozen" in encoder else {}  # then its tower is not loaded
        config["text_encoder"] = {"type": "NoTextEncoder", "dim": MODELS.build(encoder | frozen).dim}
    if config.get("learned") == "classes":
        config["learned"] = _PROMPTS
    for section in nested_sections(config):
        if isinstance(section.get("pretrained"), str):
            section["pretrained"] = None
    detector = build_detector(config)
    # `init_weights` would fetch pretrained weights, and without it some of MMDetection's are raw memory.
    for parameter in detector.parameters():
        if not (parameter.abs() < _LARGEST_INITIAL_WEIGHT).all():
            torch.nn.init.zeros_(parameter)
    return detector


@torch.no_grad()
def _count_flops(backend: TorchBackend) -> int:
    """Every branch is counted at every place, as papers do, although prediction skips places with low scores."""
    network, size = backend.network, backend.info.settings.input_size
    pixels = backend.from_numpy(np.zeros((1, size, size, 3), np.uint8))
    vocabulary = network.fold(backend.from_numpy(embed(backend, _PROMPTS, {})))
    with _unfused_attention(), FlopCounterMode(display=False) as counter:
        if network.has_dense_path:
            network.forward_dense(pixels, vocabulary, torch.zeros((), device=backend.device), 1)
        else:
            network(pixels, vocabulary, torch.zeros(()))
    return counter.get_total_flops()


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """The counter does not see into the CPU's fused kernels."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
