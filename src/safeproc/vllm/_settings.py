"""From vLLM's configuration to the arguments of `launch`, or to a refusal."""

from __future__ import annotations

import os
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.utils.torch_utils import startup_omp_num_threads

# safeproc would set them, and vLLM's own executors do not.
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def local_settings(config: VllmConfig) -> dict[str, Any]:
    parallel = config.parallel_config
    _refuse(_unsupported(config))
    settings: dict[str, Any] = {
        "start_method": "template",
        "preload": ["safeproc.vllm._preload", parallel.worker_cls.rpartition(".")[0]],
        "env": {name: os.environ.get(name) for name in _TORCHRUN_VARIABLES},
        "device": "cpu",  # the workers of other accelerators choose for themselves
    }
    if current_platform.is_cuda_alike():
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        gpus = map(parallel.get_local_gpu_index, range(parallel.world_size))
        settings["device"] = [*map(current_platform.logical_device_id_to_visible_device_id, gpus)]
    if current_platform.is_cpu() and (cpus := OMPProcessManager(config).cpu_lists):
        cpus = cpus[: parallel.world_size]
        settings |= {"cpus": cpus, "threads": min(map(len, cpus))}
    elif "OMP_NUM_THREADS" not in os.environ:
        on_host = parallel.world_size * max(1, parallel.data_parallel_size_local)
        settings["threads"] = startup_omp_num_threads(on_host)
    return settings


def ray_settings(config: VllmConfig) -> dict[str, Any]:
    import ray
    from vllm.v1.executor.ray_utils import WORKER_SPECIFIC_ENV_VARS

    parallel, on_gpus = config.parallel_config, current_platform.is_cuda_alike()
    binding = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "auto")
    # Ray decides where a rank goes, so nothing can name a device or a CPU in advance.
    on_ray = {
        "data parallelism on Ray": parallel.data_parallel_index > 0,
        "--device-ids on Ray": parallel.assigned_physical_gpu_ids is not None,
        "CPU lists in VLLM_CPU_OMP_THREADS_BIND on Ray": binding not in ("auto", "nobind"),
        "--ray-workers-use-nsight": parallel.ray_workers_use_nsight,
        "VLLM_RAY_BUNDLE_INDICES": bool(envs.VLLM_RAY_BUNDLE_INDICES),
        "a placement group of your own": parallel.placement_group is not None,
        f"{current_platform.device_type} on Ray": not (on_gpus or current_platform.is_cpu()),
    }
    _refuse(_unsupported(config) | on_ray)
    names = get_env_vars_to_copy(
        WORKER_SPECIFIC_ENV_VARS, set(current_platform.additional_env_vars)
    )
    env: dict[str, str | None] = {name: os.environ[name] for name in names & os.environ.keys()}
    env |= dict.fromkeys(_TORCHRUN_VARIABLES)
    if not ray.is_initialized():  # a separate engine core joins with the front end's settings
        ray.init(runtime_env=parallel.ray_runtime_env)
    threads = os.environ.get("OMP_NUM_THREADS", "").strip()
    return {
        "runtime": "ray",
        "env": env,
        "device": "cpu",  # CUDA must not start before the rank can see its node's other GPUs
        "num_gpus": envs.VLLM_RAY_PER_WORKER_GPUS if on_gpus else 0,
        "threads": int(threads) if threads else None,
        "cpus": "auto" if current_platform.is_cpu() and binding == "auto" else None,
    }


def _unsupported(config: VllmConfig) -> dict[str, bool]:
    parallel, multimodal = config.parallel_config, config.model_config.multimodal_config
    encoder_cache = getattr(config.ec_transfer_config, "ec_connector", None)
    stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    return {
        # Unless the executor is `mp`, it frees an entry at the first rank's report.
        "ECCPUConnector on several ranks": encoder_cache == "ECCPUConnector" and stage > 1,
        "weight transfer by sharded_rdt": (
            getattr(config.weight_transfer_config, "backend", None) == "sharded_rdt"
        ),
        # vLLM has already made independent engines of a dense model's replicas.
        "data parallelism of a mixture of experts": parallel.data_parallel_size > 1,
        "--data-parallel-backend ray": parallel.data_parallel_backend == "ray",
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--numa-bind": bool(parallel.numa_bind),
        "--mm-processor-cache-type shm": (
            multimodal is not None and multimodal.mm_processor_cache_type == "shm"
        ),
    }


def _refuse(features: dict[str, bool]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise ValueError(
            f"safeproc's executor does not support {', '.join(used)}; "
            "leave that out, or use one of vLLM's own executors"
        )
