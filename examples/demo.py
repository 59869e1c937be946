"""Launch engine ranks, broadcast a model's weights to them, and sample the same answer on each."""

import argparse
import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import safeproc
from safeproc import broadcast, rng

from sampling import sample

TEMPERATURE = 0.5


class Engine:
    def __init__(self):
        self.worker = safeproc.current_worker()
        self.model = None

    def load(self, name):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        self.model = model.to(self.worker.device)
        return sum(weight.nbytes for weight in model.parameters())

    def share(self):
        """Rank 0's model goes to the others, which never read the checkpoint."""
        transport = broadcast.auto_transport()
        # First the class alone, so that importing it does not count as the transfer's time.
        broadcast.broadcast_object(type(self.model))
        if self.worker.world_size > 1:
            dist.barrier()
        start = time.perf_counter()
        self.model = broadcast.broadcast_object(self.model)
        return transport, time.perf_counter() - start

    def generate(self, prompt_ids, request, max_tokens):
        stream = rng.generator(self.worker.seed, "request", request, device=self.worker.device)
        return sample(self.model, prompt_ids, stream, max_tokens, TEMPERATURE)


def encode(tokenizer, prompt):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(prompt, add_special_tokens=not tokenizer.chat_template)


def say(text, end="\n"):
    print(text, end=end, flush=True)


def run(options):
    torch.ones(1 << 22).to(torch.bfloat16)
    say(f"The parent has run torch on {torch.get_num_threads()} threads, which hangs a plain fork.")

    start = time.perf_counter()
    with safeproc.launch(Engine, world_size=options.world_size, seed=options.seed) as engines:
        say(f"Launched {len(engines)} ranks in {(time.perf_counter() - start) * 1000:.0f} ms.")
        say(f"Rank 0 loads {options.model} (the first run downloads it).")
        size = engines[0].call("load", options.model)
        transports, seconds = zip(*engines.call("share"), strict=True)
        how = f"over {transports[0]} in {max(seconds) * 1000:.0f} ms"
        say(f"Broadcast {size / 2**20:.0f} MiB of bf16 weights {how}.")

        tokenizer = AutoTokenizer.from_pretrained(options.model)
        steps = []
        say("Sampling ", end="")
        prompt_ids = encode(tokenizer, options.prompt)
        for step in engines.stream("generate", prompt_ids, 0, options.max_tokens):
            steps.append(step)
            say(".", end="")
        say(f"\n\n{options.prompt}")
        answers = [[step[rank] for step in steps] for rank in range(len(engines))]

    for rank, tokens in enumerate(answers):
        say(f"\nrank {rank}: {tokenizer.decode(tokens)}")
        if options.show_tokens:
            say(f"tokens: {tokens}")
    if any(tokens != answers[0] for tokens in answers):
        sys.exit("\nThe ranks disagree.")
    say("\nAll ranks gave the same answer.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--show-tokens", action="store_true", help="print the token ids too")
    options = parser.parse_args()
    if not options.prompt.strip():
        parser.error("the prompt is empty")
    try:
        run(options)
    except (ValueError, safeproc.SafeprocError) as error:
        sys.exit(f"demo: {error.__cause__ or error}")


if __name__ == "__main__":
    main()
