"""Other projects' private names: each is used in one module, and still does what it did."""

import ast
import concurrent.futures
import ctypes
import datetime
import functools
import inspect
import multiprocessing.spawn
import pathlib
import pickle
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import _private_cpython as cpython, _private_torch as private
from safeproc.ray import _private_ray

from harness import run_ranks, run_script

SOURCES = sorted(pathlib.Path(safeproc.__file__).parent.rglob("*.py"))
DOCUMENTED = {"_exit", "_fields"}  # of os and of named tuples


def names_in(path, defined):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            if defined == isinstance(node.ctx, ast.Store) and (not defined or is_self(node.value)):
                yield node.attr
        elif defined and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif defined and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif (
            not defined
            and isinstance(node, ast.Call)
            and getattr(node.func, "id", "")[3:] == "attr"
        ):
            yield getattr(node.args[1], "value", "")


def is_self(node):
    return getattr(node, "id", None) == "self"


def test_no_other_module_uses_a_private_name_that_is_not_safeprocs_own():
    ours = {name for path in SOURCES for name in names_in(path, defined=True)} | DOCUMENTED
    foreign = {
        path.name: sorted(names)
        for path in SOURCES
        if (
            names := {
                name
                for name in names_in(path, defined=False)
                if re.fullmatch(r"_[a-zA-Z]\w*|__ray\w*", str(name)) and name not in ours
            }
        )
    }
    assert foreign.keys() == {"_private_cpython.py", "_private_torch.py", "_private_ray.py"}, (
        foreign
    )


def test_each_function_of_those_modules_is_checked_here():
    here = pathlib.Path(__file__).read_text()
    for module in (cpython, private, _private_ray):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and name[0] != "_":
                assert f".{name}(" in here, name


def test_cpython():
    assert type(functools.cache(int)) is cpython.CachedFunction
    assert type(int.__add__) in cpython.multiprocessing_reducers()
    assert isinstance(cpython.resource_tracker_fd(), int)
    with cpython.inheriting():
        assert "_inheriting" in inspect.getsource(multiprocessing.spawn)
    memory = ctypes.create_string_buffer(64)
    ctypes.CDLL(None).sem_init(memory, 0, 1)
    semaphore = cpython.semaphore_at(ctypes.addressof(memory))
    assert [semaphore.acquire(False), semaphore.acquire(False)] == [True, False]
    for queue in (multiprocessing.Queue(), multiprocessing.SimpleQueue()):
        reader, writer = multiprocessing.Pipe()
        cpython.replace_pipe(queue, reader, writer)
        queue.put("through the new pipe")
        assert reader.poll(10) and not queue.empty() and queue.get() == "through the new pipe"
    future = concurrent.futures.Future()
    usual = set(vars(future))
    cpython.make_interruptible(future)
    assert set(vars(future)) == usual and future._condition._is_owned() is False


def test_cpythons_hooks_for_a_process():
    script = """
        import atexit, multiprocessing, multiprocessing.util, sys, threading
        from safeproc import _private_cpython as cpython
        sys.warnoptions.append("ignore")
        print("-Wignore" in cpython.interpreter_flags())
        cpython.use_resource_tracker(1)
        print(cpython.resource_tracker_fd())
        cpython.use_resource_tracker(None)
        multiprocessing.current_process().daemon = True
        cpython.forget_multiprocessing_parent()
        print(multiprocessing.current_process().daemon, multiprocessing.process._children)
        cpython.set_multiprocessing_logging((True, True))
        assert cpython.multiprocessing_logging() == (True, True)
        atexit.register(print, "forgotten")
        cpython.forget_exit_hooks()
        atexit.register(print, "hook")
        threading.Timer(0.05, print, ["thread"]).start()
        cpython.join_threads()
        cpython.run_exit_hooks()
        print(cpython.run_process(multiprocessing.Process(target=sys.exit, args=[3]), 0))
    """
    assert run_script(script).split() == ["True", "1", "False", "set()", "thread", "hook", "3"]


def test_torchs_tensors(tmp_path):
    class Loud(torch.Tensor):
        pass

    tensor = private.make_subclass(Loud, torch.ones(2), False)
    with private.without_subclasses():
        assert type(tensor + 1) is torch.Tensor
    with torch.device("meta"):
        with private.without_modes():
            assert torch.ones(1).is_cpu
        with private.without_function_modes():
            assert torch.ones(1).is_cpu
    private.set_object_state(tensor, {"mark": 1})
    assert type(tensor) is Loud and private.get_object_state(tensor) == {"mark": 1}
    assert "requires_grad" in inspect.signature(private.wrapper_subclass_rebuilder()).parameters
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(sparse)] == [[[0, 0]], [1, 2]]
    assert type(private.untyped(torch.ones(1)._typed_storage())) is torch.UntypedStorage
    assert private.is_zero_tensor(torch._efficientzerotensor(1)) > private.is_zero_tensor(tensor)
    with pytest.raises(RuntimeError, match="words"):
        private.assert_on_device(torch.tensor(False), "words")
    assert private.negative_view(torch.ones(1)).is_neg()
    mapped = torch.UntypedStorage.from_file(str(tmp_path / "file"), True, 8)
    assert private.is_mapped_file(mapped) > private.is_mapped_file(mapped.clone().share_memory_())
    private.copy_each([target := torch.zeros(1)], [torch.ones(1)])
    assert target.item() == 1
    assert private.mask_and_fill_value(np.ma.array([1], mask=[True], fill_value=7)) == (True, 7)


def test_torchs_generators_and_devices():
    """These fall back in silence where a name is missing, so the names themselves are checked."""
    assert private.generator_identity(torch.default_generator) == torch.default_generator._cdata
    assert private.backward_task() == -1
    np.random.rand()
    assert private.global_numpy_state().get_state()[2] == np.random.get_state()[2]
    assert private.is_in_bad_fork(torch.cuda) is torch.cuda._is_in_bad_fork()
    assert callable(torch.mps._get_default_mps_generator)
    if torch.backends.mps.is_available():
        assert private.default_mps_generator().device.type == "mps"
    script = """
        import torch
        from safeproc import _private_torch as private
        private.queue_seeding(torch.cuda, print)
        assert private.queued_seeding(torch.cuda) is print
    """
    run_script(script)


def test_torchs_process_groups():
    def work(rank):
        group = private.default_group()
        assert group is dist.group.WORLD and group in private.registry().pg_map
        assert list(private.registry().pg_group_ranks[group]) == [0, 1]
        limit = private.backend_timeout(private.backends_of(group)["cpu"], None)
        assert limit == datetime.timedelta(seconds=60)
        private.store_of(group).set(f"from {rank}", "here")
        assert private.store_of(group).clone().get(f"from {1 - rank}") == b"here"
        second = dist.ProcessGroup(dist.HashStore(), 0, 1)
        gloo = private.new_gloo(dist.HashStore(), 0, 1, "127.0.0.1", limit)
        assert private.backend_timeout(gloo, None) == limit
        private.set_backend_timeout(gloo, 2 * limit)
        assert private.backend_timeout(gloo, None) == 2 * limit
        private.register_backends(second, {"cpu": (dist.ProcessGroup.BackendType.GLOO, gloo)})
        assert private.backends_of(second)["cpu"].name() == "gloo"
        with (
            private.gloo_made_at("::1%nowhere"),
            pytest.raises(RuntimeError, match="nowhere"),
        ):
            dist.new_group()
        with private.gloo_made_at("127.0.0.1"):  # a later torch may pass more settings
            make = dist.distributed_c10d.ProcessGroupGloo
            assert make(dist.HashStore(), 0, 1, timeout=limit, _threads=3).options._threads == 3
        if rank:
            return dist.send(torch.ones(1), 0)
        (received := dist.irecv(torch.ones(1))).wait()
        return private.source_rank(received)

    assert run_ranks(work) == [1, None]


def test_ray(ray_cluster):
    import cloudpickle.cloudpickle

    ray, seen = ray_cluster, []

    class Base:
        def __init_subclass__(cls):
            seen.append(_private_ray.is_actor_class(cls))

    actor = ray.remote(type("Actor", (Base,), {}))
    assert seen[:2] == [False, True] and _private_ray.session()
    assert _private_ray.CALL_METHOD in actor.__ray_metadata__.method_meta.methods
    _private_ray.share_class_tables()
    tables = (
        module._DYNAMIC_CLASS_TRACKER_BY_ID
        for module in (cloudpickle.cloudpickle, ray.cloudpickle.cloudpickle)
    )
    assert next(tables) is next(tables)

    reference = ray.put("stored")
    pickled, id = _private_ray.dump_reference(reference), reference.hex()
    assert ray.get(pickle.loads(pickled)) == "stored"
    del reference
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    assert id not in counts, "the object is kept for good"
