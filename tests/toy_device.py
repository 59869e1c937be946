"""A device type and a backend written in Python. Importing this registers both, for good.

It shows where safeproc puts tensors and how it sends them, and nothing about CUDA. Its memory is
the host's, but torch treats it as a device's: numpy refuses it, and so does an op on two devices.
"""

import ctypes
import os
import queue
import threading
import time
import types

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DLPACK_CPU, DLPACK_EXTENSION = 1, 12
COPIES = ("copy_", "_copy_from", "_copy_from_and_resize")
used = set()  # the indices on which memory was taken, as a GPU gets a context
to_host = [0]  # the largest copy
fault = []  # once it has an entry, every op fails


class Thread(threading.local):
    index = 0

    def __init__(self):
        self.awaited = []  # its stream


thread = Thread()


def synchronize(device=None):
    while thread.awaited:
        thread.awaited.pop().done.wait()
    if fault:
        raise RuntimeError("the toy device is lost")


def count():
    return int(os.environ.get("TOY_DEVICES", 2))


def index_of(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return thread.index if index is None else index


def seed_all(seed):
    for generator in module.default_generators:
        generator.manual_seed(seed)


module = types.ModuleType("toy")
vars(module).update(
    is_available=lambda: count() > 0,
    is_initialized=lambda: bool(used),
    device_count=count,
    current_device=lambda: thread.index,
    set_device=lambda device: setattr(thread, "index", index_of(device)),
    synchronize=synchronize,
    default_generators=(torch.Generator(), torch.Generator()),
    manual_seed_all=seed_all,
    _is_in_bad_fork=lambda: False,
    get_device_properties=lambda device: types.SimpleNamespace(
        uuid=f"{os.environ.get('TOY_VISIBLE_DEVICES', 'all')}/{index_of(device)}"
    ),
)
_setup_privateuseone_for_python_backend("toy", module)

pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]


def relabelled(tensor, dlpack_device):
    """The same memory on another device. DLPack's record has the device behind the address."""
    raw = torch.empty(0, dtype=torch.uint8, device="cpu")
    storage = tensor.untyped_storage()
    if storage.nbytes():
        buffer = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
        buffer.owner = storage
        raw = torch.frombuffer(buffer, dtype=torch.uint8)
    capsule = torch.utils.dlpack.to_dlpack(raw)
    (ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor") + 8)[:] = dlpack_device
    result = torch.from_dlpack(capsule)
    result = result[: len(result) // tensor.itemsize * tensor.itemsize]
    view = torch.ops.aten.as_strided.default.redispatch
    typed = view(HOST, result, [len(result)], [1]).view(tensor.dtype)
    return view(HOST, typed, tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def on_host(tensor):
    return relabelled(tensor, (DLPACK_CPU, 0)) if tensor.device.type == "toy" else tensor


def on_device(tensor, index):
    assert index < count()
    used.add(index)
    return relabelled(tensor, (DLPACK_EXTENSION, index))


def kernel(op, *args, **kwargs):
    """Run the CPU's kernel on the same memory."""
    name = op.__name__.partition(".")[0]
    if op.is_view or name in ("_reshape_alias", "set_"):
        return op.redispatch(HOST, *args, **kwargs)
    synchronize()
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    devices = {each.device for each in tensors if each.dim() or not each.is_cpu}
    if name in COPIES:
        target, source = args[:2] if name == "copy_" else args[1::-1]
        to_host[0] = max(to_host[0], target.nbytes * target.is_cpu)
        on_host(target).copy_(on_host(source))
        return target
    if len(devices) > 1:
        raise RuntimeError(f"{op} has tensors on {devices}")
    device = kwargs.get("device") or devices.pop()
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    twins = {id(each): on_host(each) for each in tensors}
    originals = {id(twins[id(each)]): each for each in tensors}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: twins[id(t)], (args, kwargs))
    if name in ("rand", "uniform_", "random_") and kwargs.get("generator") is None:
        kwargs["generator"] = module.default_generators[index_of(device)]

    def back(result):
        return (
            originals[id(result)]
            if id(result) in originals
            else on_device(result, index_of(device))
        )

    return pytree.tree_map_only(torch.Tensor, back, op.overloadpacket(*args, **kwargs))


def takes_out(name):
    """torch would run these into an empty tensor, which the host's twin cannot resize."""
    op = getattr(torch.ops.aten, name.partition(".")[0])
    op = getattr(op, name.partition(".")[2] or "default")
    return lambda *args, **kwargs: kernel(op, *args, **kwargs)


fallback, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
fallback.fallback(kernel, "PrivateUse1")
for name in (
    "arange",
    "arange.start",
    "arange.start_step",
    "abs",
    "isinf",
    "eq.Scalar",
    "eq.Tensor",
):
    own.impl(name, takes_out(name), "PrivateUse1")


class Work(dist.Work):
    """As NCCL's: `wait` only makes later ops wait, and raises an error that is known by then."""

    def __init__(self):
        super().__init__()
        self.done, self.error = threading.Event(), None

    def wait(self, timeout=None):
        if self.error:
            raise RuntimeError(self.error)
        thread.awaited.append(self)
        return True

    def is_completed(self):
        return self.done.is_set()


class Group(dist.ProcessGroup):
    """It fails as NCCL does over NVLink: it never notices a death, and only an abort frees it.

    Its first operation blocks until all ranks have come, and nothing can call that off.
    """

    def __init__(self, options, _):
        super().__init__(rank := options.group_rank, size := options.group_size)
        self.store, self.sizes, self.before_each = options.store, [], lambda: None
        self.host, self.wire = (
            dist.ProcessGroupGloo(dist.PrefixStore(name, self.store), rank, size, options.timeout)
            for name in ("host", "wire")
        )
        self.device = types.SimpleNamespace(name=lambda: "nccl", options=self.wire.options)
        self.has_gloo = "TOY_WITHOUT_GLOO" not in os.environ
        self.works, self.is_aborted, self.is_connected = [], False, False
        self.queue = queue.SimpleQueue()
        threading.Thread(target=self.run, daemon=True).start()

    @property
    def _device_types(self):
        return [torch.device("cpu")] * self.has_gloo + [torch.device("toy")]

    def _get_backend(self, device):
        if device.type == "cuda":
            raise RuntimeError("there is no such backend")
        return self.host if device.type == "cpu" else self.device

    def get_group_store(self):
        return self.store

    def getBackendName(self):
        return "toyccl"

    @torch.inference_mode()
    def run(self):
        while True:
            work, operation = self.queue.get()
            try:
                self.before_each()
                operation().wait()
            except RuntimeError:
                time.sleep(1e6)
            work.done.set()

    def launch(self, tensors, operation, connects=True):
        assert {each.device for each in tensors} == {torch.device("toy", thread.index)}
        if self.is_aborted:
            raise RuntimeError("the communicator was aborted")
        if connects and not self.is_connected:
            self.store.set(f"connected {self.rank()}", "")
            while not self.store.check([f"connected {rank}" for rank in range(self.size())]):
                time.sleep(0.005)
            self.is_connected = True
        self.sizes.append(tensors[0].nbytes)
        self.works.append(work := Work())
        twins = [*map(on_host, tensors)]
        self.queue.put((work, lambda: operation(twins)))
        return work

    def broadcast(self, tensors, options):
        return self.launch(tensors, lambda twins: self.wire.broadcast(twins, options))

    def allgather(self, outputs, inputs, options=None):
        return self.launch([*inputs, *outputs[0]], lambda t: self.wire.allgather([t[1:]], t[:1]))

    def send(self, tensors, peer, tag):
        return self.launch(tensors, lambda twins: self.wire.send(twins, peer, tag), False)

    def recv(self, tensors, peer, tag):
        return self.launch(tensors, lambda twins: self.wire.recv(twins, peer, tag), False)

    def abort(self):
        self.is_aborted = True
        for work in self.works:
            work.done.set()

    def shutdown(self):
        for work in self.works:
            work.done.wait()


dist.Backend.register_backend("toyccl", Group, extended_api=True, devices=["toy"])
