"""vLLM's CPU platform without its compiled kernels, and with the choices that CUDA leaves open."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # for which vLLM asks for neither Triton nor oneDNN

    @classmethod
    def check_and_update_config(cls, config):
        overlaps = config.scheduler_config.async_scheduling
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "plain_cpu.worker.Worker"
        super().check_and_update_config(config)
        # The CPU platform overrules both, and the tests need to choose.
        config.scheduler_config.async_scheduling = overlaps
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
