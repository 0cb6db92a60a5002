"""CUDA graphs: a function's kernels are recorded once for each shape of its inputs, and then launched by one call."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")

_GRAPHS_KEPT = 32


class _Capture(NamedTuple, Generic[Outputs]):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Outputs


class GraphedFunction(Generic[Inputs, Outputs]):
    """Calls a function through CUDA graphs. Every call has the function's effects exactly once.

    The outputs are overwritten by the next call, so use or copy them before that.

    function: takes one argument, a nest of tuples, lists and dicts. Its tensors are on `device`, and its other values
        are hashable and become part of a graph. The function must not wait for the device or read the host's tensors.
    """

    def __init__(self, function: Callable[[Inputs], Outputs], device: torch.device) -> None:
        self.function, self.device = function, device
        with torch.cuda.device(device):
            self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._captures: OrderedDict[Hashable, _Capture[Outputs]] = OrderedDict()
        self._warmed_up: set[Hashable] = set()

    def __call__(self, inputs: Inputs, image_shape: Hashable) -> Outputs:
        """image_shape: the first call with each runs without a graph, so that cuDNN can choose its algorithms."""
        with torch.cuda.device(self.device):
            if image_shape not in self._warmed_up:
                self._warmed_up.add(image_shape)
                return self.run_eagerly(inputs)
            leaves, structure = tree_flatten(inputs)
            key = structure, *((each.shape, each.dtype) if torch.is_tensor(each) else each for each in leaves)
            capture = self._captures.pop(key, None) or self._capture(inputs)
            self._captures[key] = capture
            if len(self._captures) > _GRAPHS_KEPT:
                self._captures.popitem(last=False)
            for static, given in zip(capture.inputs, filter(torch.is_tensor, leaves), strict=True):
                static.copy_(given)
            capture.graph.replay()
            return capture.outputs

    def run_eagerly(self, inputs: Inputs) -> Outputs:
        """Call the function without a graph, on the stream that captures use."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self.function(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def close(self) -> None:
        """Free the graphs now. NCCL cannot destroy a communicator while a graph holds one of its collectives."""
        torch.cuda.synchronize(self.device)
        self._captures.clear()

    def _capture(self, inputs: Inputs) -> _Capture[Outputs]:
        static, graph = tree_map_only(Tensor, Tensor.clone, inputs), torch.cuda.CUDAGraph()
        # Other threads, such as the one that pins batches, go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self.function(static)
        return _Capture(graph, list(filter(torch.is_tensor, tree_leaves(static))), outputs)
