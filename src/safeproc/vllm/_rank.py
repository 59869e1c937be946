"""The engine of one rank: it holds vLLM's worker, and runs the executor's calls on it."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.logger import configure_logging, init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.tracing import maybe_init_worker_tracer
from vllm.utils.network_utils import get_loopback_ip, get_tcp_uri
from vllm.utils.system_utils import decorate_logs
from vllm.utils.torch_utils import current_stream
from vllm.utils.watch_dog import get_watch_dog, start_watch_dog
from vllm.v1.executor.vllm_net_devices import set_worker_net_device
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

import safeproc

WORKER = "worker."  # before the name of a method that is the worker's

_logger = init_logger("vllm.safeproc")


class Rank:
    def __init__(self, config: VllmConfig, on_ray: bool) -> None:
        self._config, self._on_ray, self._me = config, on_ray, safeproc.current_worker()
        self._local_rank = self._me.local_rank
        self._worker: Any = None
        self._outputs = ThreadPoolExecutor(1, "vllm-output", self._select_device)
        self._turn = threading.Condition()  # held by whichever thread uses the worker
        self._idle = contextlib.ExitStack()  # keeps vLLM's watchdog off between calls
        if config.logging_config:
            configure_logging(config.logging_config)
        decorate_logs("Worker")

    def listen(self) -> str:
        """On rank 0: host the store at which vLLM's process group meets, and give its address.

        torch finds this store by its port. Its own would listen on every interface.
        """
        host = get_loopback_ip()
        if self._on_ray:
            import ray

            host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
        return str(get_tcp_uri(host, port))

    def ray_gpus(self) -> tuple[str, list[str]]:
        import ray

        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_accelerator_ids()["GPU"]

    def see_gpus(self, all_ranks: list[tuple[str, list[str]]]) -> None:
        """Ray shows a rank its own GPU alone, and vLLM expects those of all ranks on the node."""
        node, own = all_ranks[self._me.rank]
        visible = [
            *dict.fromkeys(gpu for there, gpus in all_ranks if there == node for gpu in gpus)
        ]
        if own:
            os.environ[current_platform.device_control_env_var] = ",".join(visible)
            self._local_rank = visible.index(own[0])
            current_platform.set_device(torch.device("cuda", self._local_rank))

    def start_worker(self, address: str) -> None:
        config, me = self._config, self._me
        parallel = config.parallel_config
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        set_worker_net_device(self._local_rank, config)
        maybe_init_worker_tracer("vllm.worker", "worker", f"Worker_{me.rank}")
        arguments = {
            "vllm_config": config,
            "rank": me.rank,
            "local_rank": self._local_rank,
            "distributed_init_method": address,
            "is_driver_worker": me.rank % parallel.tensor_parallel_size == 0,
        }
        worker = WorkerWrapperBase(rpc_rank=me.rank)
        worker.init_worker([arguments] * me.world_size)
        worker.init_device()
        worker.load_model()
        current_platform.update_block_size_for_backend(config)
        envs.enable_envs_cache()
        self._worker = worker
        start_watch_dog(f"worker_{me.rank}", config.watchdog_config, _logger)
        self._idle.enter_context(get_watch_dog().disable())
        if config.kv_transfer_config is not None:
            stream = current_stream() if current_platform.is_cuda_alike() else None
            threading.Thread(None, self._poll_transfers, "vllm-poll", [stream], daemon=True).start()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Each of the worker's methods is a call of its own, so that errors name it."""
        if not name.startswith(WORKER):
            raise AttributeError(name)
        return functools.partial(self._run, getattr(self._worker, name.removeprefix(WORKER)))

    def run_function(self, function: Callable[..., Any], *call: Any) -> Any:
        return self._run(functools.partial(function, self._worker), *call)

    def close(self) -> None:
        self._outputs.shutdown()
        with self._turn:
            worker, self._worker = self._worker, None
            self._turn.notify()
        if worker is not None:
            worker.shutdown()
            destroy_model_parallel()
            destroy_distributed_environment()

    def _run(self, method: Callable[..., Any], args: Any, kwargs: Any, reply: int | None) -> Any:
        with self._turn:
            watchdog = get_watch_dog()
            watchdog.feed()
            self._idle.close()
            try:
                output = method(*args, **kwargs)
            finally:
                self._idle.enter_context(watchdog.disable())
                self._turn.notify()
        if not isinstance(output, AsyncModelRunnerOutput) or reply not in (None, self._me.rank):
            return output
        if self._config.scheduler_config.async_scheduling:
            # The next step begins while this one's tokens come off the device.
            return self._outputs.submit(output.get_output)
        return output.get_output()

    def _select_device(self) -> None:
        """A new thread begins on device 0."""
        if (device := getattr(self._worker, "device", None)) is not None:
            current_platform.set_device(device)

    def _poll_transfers(self, stream: Any) -> None:
        """Between calls, a KV connector collects finished transfers at the times that it names."""
        try:
            with self._turn:
                self._select_device()
                if stream is not None:  # the model's, which a new thread does not have
                    torch.cuda.set_stream(stream)
                while self._worker is not None:
                    due = self._worker.next_kv_transfer_poll_time()
                    # Even when a poll is overdue, the wait lets a call have its turn.
                    seconds = None if due is None else max(due - time.monotonic(), 1e-4)
                    if not self._turn.wait(seconds) and self._worker is not None:
                        self._run(self._worker.poll_kv_transfers, (), {}, None)
        except Exception:
            _logger.exception("The worker ends, since it could not poll its KV transfers.")
            os._exit(1)
