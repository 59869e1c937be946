"""The executor on vLLM's own CUDA path. The model has random weights, so nothing is downloaded."""

import importlib.metadata

import pytest

from harness import run_script

SCRIPT = """
    import sys, torch, transformers, vllm

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=1024)
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder := %r)
    torch.ones(1, device="cuda")  # which rules out a fork

    def answer(backend):
        options = {"skip_tokenizer_init": True, "max_model_len": 128}
        options |= {"gpu_memory_utilization": 0.2, **%r}
        llm = vllm.LLM(folder, distributed_executor_backend=backend, **options)
        greedy = vllm.SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
        tokens = llm.generate({"prompt_token_ids": [1, 2, 3]}, greedy)[0].outputs[0].token_ids
        devices = llm.collective_rpc(lambda worker: torch.cuda.current_device())
        llm.llm_engine.engine_core.shutdown()
        return list(tokens), devices

    ours = answer("safeproc.vllm.Executor")
    print("RESULT", ours == answer("mp"), len(ours[0]), ours[1])
"""


@pytest.mark.gpu
@pytest.mark.timeout(400)
@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_the_tokens_are_those_of_mp(layout, gpu_count, tmp_path):
    if not any(importlib.metadata.distributions(name="vllm")):
        pytest.skip("needs the extra: vllm")
    ranks = min(gpu_count, 2)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_PLUGINS": ""}  # not the tests' CPU platform
    options = {f"{layout}_parallel_size": ranks, "enforce_eager": layout == "pipeline"}
    printed = run_script(SCRIPT % (str(tmp_path), options), env=env, timeout=380)
    assert f"RESULT True 16 {[*range(ranks)]}" in printed
