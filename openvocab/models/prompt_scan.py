"""Going through a large vocabulary a part at a time, so that no tensor of places × prompts is ever whole.

A trace would unroll the loop for one vocabulary's length. So it records the step once, between two markers, which
`openvocab.export.loops` turns into an ONNX Loop.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from openvocab.inference.backend import LARGE_VOCABULARY

if TYPE_CHECKING:
    from torch._C import Value
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

MARKER_DOMAIN, BEGIN, END = "openvocab", "ScanBegin", "ScanEnd"
PROMPTS_PER_STEP = 512

State = tuple[Tensor, ...]

_unrolled = ContextVar("unrolled", default=False)


class ScansPrompts:
    """Marks a `FoldedDetector` that uses `scan_prompts` for a large vocabulary, and so has a second graph for one."""


def is_large(count: int) -> bool:
    """Tell whether so many prompts are scanned. A trace keeps the answer for its example."""
    return int(count) > LARGE_VOCABULARY


@contextmanager
def unrolled_scans() -> Iterator[None]:
    """Let traces record every step of a scan, for a graph of fixed shapes with one vocabulary."""
    token = _unrolled.set(True)
    try:
        yield
    finally:
        _unrolled.reset(token)


def scan_prompts(step: Callable[[State, slice], State], state: State, count: int) -> State:
    """Update a state with each part of the prompts in turn, and give the last one.

    step: from the state and a slice of the prompts to the next state, which has the same shapes and types.
    state: the first.
    count: the number of prompts, taken from a tensor's `shape` so that a trace holds for any.
    """
    if _unrolled.get() or not torch.jit.is_tracing():
        for start in range(0, count, PROMPTS_PER_STEP):
            state = step(state, slice(start, start + PROMPTS_PER_STEP))
        return state
    steps = (count + PROMPTS_PER_STEP - 1) // PROMPTS_PER_STEP
    index, *carried = _Marker.apply(BEGIN, steps, *state)
    start = index * PROMPTS_PER_STEP
    return _Marker.apply(END, index, *step(tuple(carried), slice(start, start + PROMPTS_PER_STEP)))[1:]


class _Marker(torch.autograd.Function):
    """Passes a state on. Its first tensor is the number of steps before `BEGIN`, and the step's index after it."""

    @staticmethod
    def forward(context: object, name: str, counter: Tensor, *state: Tensor) -> State:
        return torch.zeros_like(counter), *(each.clone() for each in state)

    @staticmethod
    def symbolic(graph: "GraphContext", name: str, *inputs: "Value") -> tuple["Value", ...]:
        outputs = graph.op(f"{MARKER_DOMAIN}::{name}", *inputs, outputs=len(inputs))
        for output, given in zip(outputs, inputs, strict=True):
            output.setType(given.type())
        return outputs
