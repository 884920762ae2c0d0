"""A strict stand-in for a CUDA device, on machines that have none.

Its tensors report the device `cuda:0`, so the product takes all of its CUDA branches, but their data is in
host memory and CPU kernels compute it. As CUDA does, it refuses operands on different devices, `.numpy()` and integer
matrix products. It counts operations, transfers and synchronisations, and runs each launch's items in a random order.
"""

import math
import random
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import torch
import warp as wp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
BACKEND = torch.device("privateuseone", 0)
"""What PyTorch's C++ core sees. For CUDA tensors, autograd would call the driver."""
RANGES_PER_LAUNCH = 4
TRANSFERS = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
"""These accept indices on the host, and upload them."""
ACCEPTS_HOST_SCALAR = INDEXING | {"fill_", "masked_fill", "masked_fill_", "floor_divide"}
"""Besides pointwise operations."""
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "mv", "addmv", "dot"}
SYNCHRONISING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
ORDER_DEPENDENT = {
    *("index_add", "scatter_add", "scatter_reduce", "index_reduce", "put", "bincount", "histc"),
    *("upsample_bilinear2d_backward", "upsample_bicubic2d_backward", "upsample_trilinear3d_backward"),
    *("_upsample_bilinear2d_aa_backward", "_adaptive_avg_pool2d_backward", "grid_sampler_2d_backward"),
    *("reflection_pad2d_backward", "replication_pad2d_backward"),
}
"""Operations that sum floats with atomics on CUDA, by the documentation of `torch.use_deterministic_algorithms`."""


@dataclass
class DeviceLog:
    rng: random.Random
    events: list[tuple[str, str]] = field(default_factory=list)
    """The kind and the description of each event."""

    byte_counts: Counter = field(default_factory=Counter)
    """The total size of each upload or download, by its kind and description."""

    def record_event(self, kind, name, tensor=None):
        if kind not in ("operation", "launch"):
            frames = (frame for frame, _ in traceback.walk_stack(None) if "vfx_stylize" in frame.f_code.co_filename)
            if frame := next(frames, None):
                name += f" at {frame.f_code.co_filename.rpartition('vfx_stylize')[2]}:{frame.f_lineno}"
        self.events.append((kind, name))
        if tensor is not None:
            self.byte_counts[kind, name] += tensor.numel() * tensor.element_size()

    def count_events(self, *kinds, start=0, stop=None):
        return Counter(f"{kind}: {name}" for kind, name in self.events[start:stop] if kind in kinds)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = CUDA, True

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=BACKEND, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        """Reached only on threads other than the one that `emulate_cuda` was entered on."""
        return run_operation(function, arguments, keywords or {}, DeviceLog(random.Random()))

    def __repr__(self):
        return f"DeviceTensor({self.host!r})"

    def data_ptr(self):
        return self.host.data_ptr()

    def to(self, *arguments, **keywords):
        return super().to(
            *(BACKEND if isinstance(each, torch.device) and each == CUDA else each for each in arguments), **keywords
        )

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()


def check_devices(function, arguments, tensors, log):
    name = function.overloadpacket.__name__
    accepts_scalar = torch.Tag.pointwise in function.tags or name in ACCEPTS_HOST_SCALAR
    for tensor in tensors:
        is_first = tensor is arguments[0]
        if isinstance(tensor, DeviceTensor):
            continue
        if name in INDEXING and any(tensor is index for index in arguments[1]):
            log.record_event("upload", name)
        elif tensor.ndim or not accepts_scalar or (is_first and (function._schema.is_mutable or name in INDEXING)):
            raise RuntimeError(f"{function} expected all tensors on one device, but found cuda:0 and {tensor.device}")


def map_values(function, value):
    """Map over nested lists and tuples. PyTorch's `tree_map` would take most of the emulator's time."""
    if isinstance(value, list | tuple):
        return type(value)([map_values(function, each) for each in value])
    return function(value)


def run_operation(function, arguments, keywords, log):
    name, target = function.overloadpacket.__name__, keywords.get("device")
    values = []
    map_values(values.append, (*arguments, *keywords.values()))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    wrappers = {id(each.host): each for each in tensors if isinstance(each, DeviceTensor)}
    is_result_on_device = target.type in (CUDA.type, BACKEND.type) if target else bool(wrappers)
    if not wrappers and not is_result_on_device:
        return function(*arguments, **keywords)

    if name in TRANSFERS:
        is_result_on_device = isinstance(arguments[0], DeviceTensor) if name == "copy_" else is_result_on_device
        if not is_result_on_device:
            log.record_event("download", name, tensors[-1])
        elif not isinstance(tensors[-1], DeviceTensor) and (tensors[-1].ndim or name != "copy_"):
            log.record_event("upload", name, tensors[-1])
    elif not target:
        check_devices(function, arguments, tensors, log)
    if name in MATRIX_PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented on CUDA for {tensors[0].dtype}")
    if is_result_on_device and keywords.get("generator"):
        raise RuntimeError(f"{name} on cuda:0 was given a generator on {keywords['generator'].device}")
    if name in INDEXING:
        synchronises = any(index is not None and index.dtype == torch.bool for index in arguments[1])
    else:
        synchronises = SYNCHRONISING_TAGS.intersection(function.tags) or name == "_linalg_check_errors"
    if synchronises:
        log.record_event("synchronisation", name)
    if name.removesuffix("_") in ORDER_DEPENDENT and tensors[-1].is_floating_point():
        log.record_event("order-dependent sum", name)
    if not function.is_view and name not in ALLOCATIONS and name != "_unsafe_view":
        log.record_event("operation", name)

    def unwrap_value(value):
        return value.host if isinstance(value, DeviceTensor) else value

    def wrap_value(value):
        if not isinstance(value, torch.Tensor) or not is_result_on_device:
            return value
        return wrappers[id(value)] if function._schema.is_mutable and id(value) in wrappers else DeviceTensor(value)

    keywords = {key: unwrap_value(value) for key, value in keywords.items()} | ({"device": CPU} if target else {})
    result = function(*map_values(unwrap_value, arguments), **keywords)
    if name in ALLOCATIONS and result.is_floating_point():
        result.fill_(math.nan)  # Fresh host pages are zero, which would hide a read of uninitialised memory.
    if torch.Tag.inplace_view in function.tags:
        wrappers[id(result)].data = DeviceTensor(result)
    return map_values(wrap_value, result)


class DeviceMode(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # The default imports the compiler, which takes seconds.

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return run_operation(function, arguments, keywords or {}, self.log)


@cache
def register_backend():
    """This lasts for the process, and has no effect on CPU tensors."""
    _setup_privateuseone_for_python_backend("emulated")
    torch._C._ensureCUDADeviceGuardSet()  # Without a driver, installs a device guard that does nothing.


@contextmanager
def emulate_cuda(seed=0):
    """Make `cuda:0` available on this thread, and yield its log. `seed` decides the order of each launch's items."""
    log, launch_on_host, load_on_host = DeviceLog(random.Random(seed)), wp.launch, wp.load_module

    def launch_kernel(kernel, count, inputs, stream=None, **options):
        tensors = [each._ref for each in inputs if hasattr(each, "_ref")]
        if any(isinstance(tensor, DeviceTensor) != (stream is not None) for tensor in tensors):
            raise RuntimeError(f"{kernel.key} was given a pointer to another device's memory")
        if stream is None:
            launch_on_host(kernel, count, inputs, **options)
            return
        log.record_event("launch", kernel.key)
        size = -(-count // RANGES_PER_LAUNCH)
        starts = range(0, count, size)
        for first in log.rng.sample(starts, len(starts)):
            launch_on_host(kernel, min(size, count - first), [first, *inputs[1:]], device="cpu", **options)

    register_backend()
    with ExitStack() as stack:
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)  # Makes the transfer in `torch.tensor` visible.
        cuda_functions = {
            "_lazy_init": lambda: None,
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device_count": lambda: 1,
            "get_device_name": lambda device: "emulated",
            "is_bf16_supported": lambda including_emulation: False,
            "mem_get_info": lambda device: (2**30, 2**30),
        }
        warp_functions = {
            "launch": launch_kernel,
            "load_module": lambda module, device, **options: load_on_host(module, device="cpu"),
            "stream_from_torch": lambda stream: stream,
        }
        stack.enter_context(patch.multiple(torch.cuda, **cuda_functions))
        stack.enter_context(patch.multiple(wp, **warp_functions))
        # Autograd has no thread for this backend, and `inference_mode(False)` enables its threads again.
        run_backward = torch.autograd.set_multithreading_enabled(False)(torch.autograd._engine_run_backward)
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", run_backward))
        stack.enter_context(DeviceMode(log))
        yield log
