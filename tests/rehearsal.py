"""A stand-in for a GPU: tensors that claim a second device, keep real values, and count the host's waits for them.

    with Rehearsal() as gpu:
        model.to(gpu.device)
        with gpu.counting() as waits:
            model(batch)

As on a GPU, mixing devices and `.numpy()` raise, and CUDA graphs replay the operators that they captured and nothing
else. It cannot show what is wrong with a kernel, a stream or NCCL.
"""

import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.distributed.utils import _to_kwargs
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COPIES = (aten._to_copy, aten.copy_)
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_WAITING_NAMES = ("torchvision::nms", "aten::_linalg_check_errors", "aten::masked_scatter_backward")


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        tensor.host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError(f"{func} got a tensor of a rehearsal that is over, or that is on another thread.")

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()


class Graph:
    """For `torch.cuda.CUDAGraph`."""

    def __init__(self, rehearsal):
        self.rehearsal, self.calls, self.earlier_contents = rehearsal, [], {}

    def remember(self, tensors):
        for storage in (each.untyped_storage() for each in tensors):
            if storage.data_ptr() not in self.earlier_contents:
                self.earlier_contents[storage.data_ptr()] = storage, storage.clone()

    def replay(self):
        self.rehearsal.replays += 1
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            for func, args, kwargs, outputs in self.calls:
                for kept, new in zip(tree_leaves(outputs), tree_leaves(_run(func, args, kwargs)), strict=True):
                    if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


class Rehearsal(TorchDispatchMode):
    """kind: "cuda" has CUDA's autocast and `is_cuda`, but no backward pass. "lazy" has one, and no autocast.

    waits: where the host waited for all of the device's work. Waiting for an event is not among them.
    replays: the number of times that a CUDA graph ran.
    """

    def __init__(self, kind="lazy"):
        super().__init__()
        self.device, self.waits, self.replays = torch.device(kind, 0), [], 0
        self._graph = None

    @contextmanager
    def counting(self):
        """Gives a list that holds the block's waits once it has ended."""
        start, waits = len(self.waits), []
        yield waits
        waits += self.waits[start:]

    def as_ddp_passes(self, batch):
        return _to_kwargs((batch,), {}, self.device, False)[0][0][0]

    def __enter__(self):
        self._stack = stack = ExitStack()
        if self.device.type == "cuda":
            torch._C._ensureCUDADeviceGuardSet()
        for target, stand_in in self._stand_ins().items():
            stack.enter_context(mock.patch(target, stand_in))
        stack.enter_context(mock.patch.object(torch, "lazy", torch.cpu, create=True))  # for activation checkpoints
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        for switch in (torch._C._set_only_lift_cpu_tensors, torch.__future__.set_overwrite_module_params_on_conversion):
            switch(True)
            stack.callback(switch, False)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stack.close()

    def _stand_ins(self):
        autocast, kind = torch.autocast.__init__, self.device.type

        def start_autocast(context, device_type, dtype=None, enabled=True, cache_enabled=None):
            autocast(context, "cpu", dtype, enabled and device_type != "lazy", cache_enabled)
            context.device = "cpu" if device_type == "lazy" else device_type

        def enter_without_gradients(context):  # views of these tensors can't be made in inference mode
            context.had_gradients = torch.is_grad_enabled()
            torch.set_grad_enabled(False)

        return {
            "torch.autocast.__init__": start_autocast,
            "torch.inference_mode.__enter__": enter_without_gradients,
            "torch.inference_mode.__exit__": lambda context, *_: torch.set_grad_enabled(context.had_gradients) and None,
            "torch.Tensor.pin_memory": lambda tensor: tensor,
            "torch.optim.optimizer._get_fused_kernels_supported_devices": lambda: ["cpu", kind],
            "torch.Event": mock.Mock(),
            "torch.accelerator.current_stream": mock.Mock(),
            "torch.cuda._lazy_init": lambda: None,
            "torch.cuda.synchronize": mock.Mock(),
            "torch.cuda.Stream": mock.Mock(),
            "torch.cuda.current_stream": mock.Mock(),
            "torch.cuda.stream": lambda _: nullcontext(),
            "torch.cuda.device": lambda _: nullcontext(),
            "torch.cuda.graph_pool_handle": mock.Mock(),
            "torch.cuda.CUDAGraph": lambda: Graph(self),
            "torch.cuda.graph": self._capturing,
        }

    @contextmanager
    def _capturing(self, graph, **options):
        """A real capture computes nothing, so all that this one wrote is undone."""
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None
            with torch._C._DisableTorchDispatch():
                for storage, contents in graph.earlier_contents.values():
                    storage.copy_(contents)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        own = [each for each in tensors if isinstance(each, DeviceTensor)]
        target = args[0].device if func.overloadpacket is aten.copy_ else kwargs.get("device")
        on_device = bool(own) if target is None else target.type == self.device.type
        if not own and not on_device:
            return func(*args, **kwargs)
        self._check(func, args, kwargs, tensors, on_device)

        host_args, host_kwargs = tree_map_only(DeviceTensor, lambda each: each.host, (args, kwargs))
        host_kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        if self._graph:
            self._graph.remember(each.host for each in own)
        outputs = _run(func, host_args, host_kwargs)
        if self._graph and not func.is_view and torch.Tag.inplace_view not in func.tags:
            # Detached, so that a later change of a tensor's shape in place leaves the record alone.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (host_args, host_kwargs, outputs))
            self._graph.calls.append((func, *call))
        if not on_device:
            return args[0] if func.overloadpacket is aten.copy_ else outputs
        outputs = tree_map_only(torch.Tensor, lambda each: DeviceTensor(each, self.device), outputs)
        if outputs is None or func.namespace != "aten":
            return outputs
        return return_and_correct_aliasing(func, args, kwargs, outputs)

    def _check(self, func, args, kwargs, tensors, on_device):
        operator = func.overloadpacket
        on_host = [each for each in tensors if not isinstance(each, DeviceTensor)]
        if operator in _COPIES:
            crosses = bool(on_host) or not on_device
            is_async = kwargs.get("non_blocking") or args[2:] == (True,)
            waits = crosses and not is_async
            if crosses and self._graph:
                raise RuntimeError(f"A CUDA graph would keep the address of a tensor on the host, at {_caller()}")
        elif operator in _INDEXING:
            if not isinstance(args[0], DeviceTensor):
                raise RuntimeError("A tensor on the host was indexed by one on the device.")
            waits = bool(on_host) or any(each is not None and each.dtype == torch.bool for each in args[1])
        elif any(each.ndim for each in on_host) and "device" not in kwargs:
            raise RuntimeError(f"{func} expected all tensors to be on the same device.")
        else:
            waits = (_WAITING_TAGS & set(func.tags) and "output_size" not in kwargs) or func.name() in _WAITING_NAMES
        if waits and self._graph:
            raise RuntimeError(f"{func} waits for the device while a CUDA graph is captured, at {_caller()}")
        if waits:
            self.waits.append(f"{func} at {_caller()}")


def replayed_dense_path(folded, pixels, vocabulary, score_thr, count):
    """Capture `forward_dense` on blank frames, replay it on `pixels`, and bring its candidates to the host."""
    with Rehearsal() as gpu:
        folded.to(gpu.device)
        frames, graph = torch.zeros_like(pixels).to(gpu.device), torch.cuda.CUDAGraph()
        constants = {key: each.to(gpu.device) for key, each in vocabulary.items()}, score_thr.to(gpu.device)
        with torch.cuda.graph(graph):
            dense = folded.forward_dense(frames, *constants, count)
        frames.copy_(pixels)
        graph.replay()
        return dense._make(None if each is None else each.cpu() for each in dense)


def _run(func, args, kwargs):
    if func.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]:  # only CUDA's kernel widens its input
        args = args[0].float(), args[1], False
    outputs = func(*args, **kwargs)
    if func.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(outputs)[-1]).wait()
    return outputs


def _caller():
    frames = [
        each for each in traceback.extract_stack() if "/torch/" not in each.filename and each.filename != __file__
    ]
    return f"{frames[-1].filename}:{frames[-1].lineno}"
