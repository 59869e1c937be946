"""Lets vLLM's CUDA wheel decode greedily on a CPU, for tests. It has run only GPT-2 models.

It replaces private names of vLLM, so the Makefile pins that version.
"""


def platform_name():
    return "plain_cpu.platform.PlainCpuPlatform"
