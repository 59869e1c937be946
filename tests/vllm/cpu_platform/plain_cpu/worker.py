"""vLLM's CPU worker on the plain kernels, and one that can be told to fail."""

import os
import pathlib
import signal
import time

import torch
from vllm.v1.worker import cpu_worker

from . import kernels


def _install_kernels():
    from vllm import _cpu_ops

    for name in kernels.__all__:
        getattr(_cpu_ops, name)  # so that a kernel that vLLM has renamed is noticed
        setattr(_cpu_ops, name, getattr(kernels, name))
    # vLLM looks these two up, and needs nothing of them.
    torch.ops._C.init_cpu_memory_env = torch.ops._C.gelu_new = lambda *_: None
    nodes = cpu_worker.get_worker_memory_nodes
    cpu_worker.get_worker_memory_nodes = lambda _: nodes(None)  # replicas may share a NUMA node
    torch._dynamo.config.disable = True  # a test should need no C++ compiler


_install_kernels()
Worker = cpu_worker.CPUWorker


class FaultyWorker(Worker):
    """Its last rank obeys the files in the folder that the variable FAULTS names."""

    def load_model(self, **options):
        if self._is_told("raise while loading"):
            raise OSError("the checkpoint is torn")
        if self._is_told("die while loading"):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.barrier()  # where the others wait, and then fail too
        super().load_model(**options)
        pathlib.Path(os.environ["FAULTS"], f"pid{self.rank}").write_text(str(os.getpid()))

    def execute_model(self, *args):
        if self._is_told("hang"):
            self.stuck_in_a_kernel()
        return super().execute_model(*args)

    def stuck_in_a_kernel(self):
        pathlib.Path(os.environ["FAULTS"], "hanging").touch()
        time.sleep(3600)

    def _is_told(self, fault):
        is_last = self.rank == self.parallel_config.world_size - 1
        return is_last and pathlib.Path(os.environ["FAULTS"], fault).exists()
