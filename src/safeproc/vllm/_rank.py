"""The engine of one rank: it holds vLLM's worker, and runs the executor's calls on it."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.logger import configure_logging, init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.tracing import maybe_init_worker_tracer
from vllm.utils.network_utils import get_loopback_ip, get_tcp_uri
from vllm.utils.watch_dog import get_watch_dog, start_watch_dog
from vllm.v1.executor.vllm_net_devices import set_worker_net_device
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

import safeproc

WORKER = "worker."  # before the name of a method that is the worker's


class Rank:
    def __init__(self, config: VllmConfig, on_ray: bool) -> None:
        self._config, self._on_ray, self._me = config, on_ray, safeproc.current_worker()
        self._worker: Any = None
        self._outputs = ThreadPoolExecutor(1, "vllm-output", self._select_device)
        self._turn = threading.Condition()  # held by whichever thread uses the worker
        self._idle = contextlib.ExitStack()  # keeps vLLM's watchdog off between calls
        if config.logging_config:
            configure_logging(config.logging_config)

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

    def start_worker(self, address: str) -> None:
        config, me = self._config, self._me
        parallel = config.parallel_config
        # vLLM takes the local rank for the GPU's index, which on Ray is Ray's choice.
        index = me.device.index if self._on_ray else None
        local_rank = me.local_rank if index is None else index
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        set_worker_net_device(local_rank, config)
        maybe_init_worker_tracer("vllm.worker", "worker", f"Worker_{me.rank}")
        arguments = {
            "vllm_config": config,
            "rank": me.rank,
            "local_rank": local_rank,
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
        start_watch_dog(f"worker_{me.rank}", config.watchdog_config, init_logger("vllm.safeproc"))
        self._idle.enter_context(get_watch_dog().disable())
        if config.kv_transfer_config is not None:
            threading.Thread(target=self._poll_transfers, name="vllm-kv-poll", daemon=True).start()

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

    def _poll_transfers(self) -> None:
        """Between calls, a KV connector collects finished transfers at the times that it names."""
        with self._turn:
            self._select_device()
            while self._worker is not None:
                due = self._worker.next_kv_transfer_poll_time()
                # Even when a poll is overdue, the wait lets a call have its turn.
                called = self._turn.wait(None if due is None else max(due - time.monotonic(), 1e-4))
                if not called and self._worker is not None:
                    self._worker.poll_kv_transfers()
