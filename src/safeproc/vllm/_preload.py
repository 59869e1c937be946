"""What the template imports, once for all ranks, before the module of vLLM's worker."""

from vllm.plugins import load_general_plugins

# A plugin may replace what the worker's module imports, so it has to come first, as in vLLM.
load_general_plugins()
