"""vLLM's `Executor`, on the ranks of one `safeproc.launch`."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sized
from concurrent import futures
from typing import Any

import psutil
from vllm import envs
from vllm.utils.torch_utils import set_torch_threads_for_runtime
from vllm.v1.executor.abstract import Executor as BaseExecutor

import safeproc

from ._rank import WORKER, Rank
from ._settings import local_settings, ray_settings

_PARENT_CHECK_SECONDS = 0.25
_INPUT_CHECK_SECONDS = 0.001

_logger = logging.getLogger("safeproc")


class Executor(BaseExecutor):
    """Runs vLLM's workers on this machine."""

    supports_pp = True
    _on_ray = False

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        config, parallel = self.vllm_config, self.parallel_config
        settings = ray_settings(config) if self._on_ray else local_settings(config)
        if not logging.root.handlers:  # so that a death is a line of vLLM's log, with its level
            _logger.parent = logging.getLogger("vllm")
        _die_with_front_end()
        # The first rank of the last pipeline stage has the sampled tokens.
        stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        self._output_rank = parallel.world_size - stage
        self._failure: futures.Future[Any] = futures.Future()
        self._handles: dict[tuple[float | None, int | None], safeproc.EngineHandle] = {}
        self._forward: _Step | None = None
        self._engines = engines = safeproc.launch(
            Rank,
            (config, self._on_ray),
            world_size=parallel.world_size,
            name="vllm",
            process_group=False,
            on_failure=self._failure.set_result,
            **settings,
        )
        try:
            if self._on_ray:
                engines.call("see_gpus", engines.call("ray_gpus"))
            engines.call("start_worker", engines[0].call("listen"))
        except BaseException:
            engines.close(0)  # the other ranks may wait for the one that has failed
            raise
        set_torch_threads_for_runtime()

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        self._failure.add_done_callback(lambda _: callback())

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        unique_reply_rank: int | None = None,
    ) -> Any:
        reply = unique_reply_rank
        if (handle := self._handles.get((timeout, reply))) is None:
            handle = self._engines.options(timeout=timeout, reply=reply)
            if timeout in (None, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS):
                self._handles[timeout, reply] = handle
        send = handle.submit if non_block else handle.call
        if isinstance(method, str):
            return send(WORKER + method, args, kwargs or {}, reply)
        return send("run_function", method, args, kwargs or {}, reply)

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        self._forward = self._step("execute_model", scheduler_output, None)
        return self._forward if non_block else self._forward.result()

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        step = self._step("sample_tokens", grammar_output, self._forward)
        return step if non_block else step.result()

    def execute_dummy_batch(self) -> Any:
        return self._on_output_rank("execute_dummy_batch")

    def take_draft_token_ids(self) -> Any:
        return self._on_output_rank("take_draft_token_ids")

    def check_health(self) -> None:
        self.collective_rpc("check_health", timeout=10)

    def shutdown(self) -> None:
        try:
            self._engines.close(envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS)
        except safeproc.SafeprocError as error:  # the core has more to clean up after this
            _logger.error("%s", error)

    def _on_output_rank(self, method: str) -> Any:
        timeout = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        return self.collective_rpc(method, timeout, unique_reply_rank=self._output_rank)

    def _step(self, method: str, argument: Any, earlier: _Step | None) -> _Step:
        aggregators = [*filter(None, (self.kv_output_aggregator, self.ec_output_aggregator))]
        timeout, rank = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, self._output_rank
        reply = None if aggregators else rank
        future = self.collective_rpc(method, timeout, (argument,), None, True, reply)
        return _Step(future, earlier, aggregators, rank)


class RayExecutor(Executor):
    """Runs vLLM's workers as Ray actors, on as many hosts as they need."""

    _on_ray = True


class _Step:
    """What vLLM's engine core uses of a future. `aggregators` merge all ranks' connector output."""

    def __init__(
        self, future: futures.Future[Any], earlier: _Step | None, aggregators: list[Any], rank: int
    ) -> None:
        self._future, self._earlier = future, earlier
        self._aggregators, self._rank = aggregators, rank
        self._merged: list[Any] = []
        self.done = self.poll = future.done

    def result(self, timeout: float | None = None) -> Any:
        if self._earlier is not None:
            self._earlier.result(timeout)  # a failed forward pass is the real cause
        outputs = self._future.result(timeout)
        if not self._aggregators:
            return outputs
        if not self._merged:  # an aggregator counts, so it must see each step once
            self._merged = [each.aggregate(outputs, self._rank) for each in self._aggregators]
        return self._merged[-1]

    def wait_briefly(self, inputs: Sized, deadline: float) -> None:
        """The core takes in new requests between these waits."""
        with contextlib.suppress(futures.TimeoutError):
            self._future.exception(_INPUT_CHECK_SECONDS)


def _die_with_front_end() -> None:
    """An engine core outlives a front end that is killed. When the core ends, its ranks follow."""
    parent = multiprocessing.parent_process()
    if parent is None or not multiprocessing.current_process().name.startswith("EngineCore"):
        return  # the engine runs in the user's own process

    def watch() -> None:
        # The parent's sentinel would not do, since its other forks keep that open.
        with contextlib.suppress(psutil.NoSuchProcess):
            front_end = psutil.Process(parent.pid)
            while front_end.is_running() and front_end.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_CHECK_SECONDS)
        threading.Timer(_PARENT_CHECK_SECONDS, os.kill, (os.getpid(), signal.SIGKILL)).start()
        _logger.error("the front end is gone, so the engine core ends")  # which may block

    threading.Thread(target=watch, name="safeproc-front-end", daemon=True).start()
