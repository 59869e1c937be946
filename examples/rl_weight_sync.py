"""An RL loop: an FSDP2 trainer teaches GPT-2 to use short words, and a sharded engine samples.

    torchrun --nproc-per-node 2 examples/rl_weight_sync.py
    python examples/rl_weight_sync.py --ray    # all ranks are Ray actors

An engine rank is killed midway. The engine restarts, joins again and gets the current weights
before it serves. The gap is how far its log probabilities are from the trainer's own.
"""

import argparse
import contextlib
import os
import signal
import socket
from types import SimpleNamespace

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import safeproc
from safeproc import broadcast, rng

from loopback_ray import local_ray
from sampling import next_token
from sharded_gpt2 import ShardedGPT2

MODEL, PROMPT = "distilbert/distilgpt2", "The weather today is"
SAMPLES, TOKENS, ENGINE_RANKS = 16, 10, 2


class Engine:
    def __init__(self, address, trainers):
        self.gpt, self.version = ShardedGPT2(MODEL), None
        self.place = address, trainers + self.gpt.worker.rank, trainers + ENGINE_RANKS

    def join(self):
        self.group = safeproc.join(*self.place)

    def receive(self, version=None):
        """A restarted engine may have this version already, from `catch_up`."""
        if version is None or version != self.version:
            self.version = broadcast.receive_weights(self.gpt.shards, self.group).version

    @safeproc.batched
    def generate(self, requests):
        requests = [each for each in requests if not each.cancelled]
        for each in requests:
            if each.state is None:
                prompt_ids, *key = each.args
                stream = rng.generator(*key, device=self.gpt.worker.device)
                each.state = SimpleNamespace(tokens=prompt_ids, cache={}, stream=stream, drawn=[])
        states = [each.state for each in requests]
        for row, logits in enumerate(self.gpt.next_logits(states) if states else ()):
            state = states[row]
            state.tokens = [token := next_token(logits, state.stream, temperature=1)]
            state.drawn.append((token, logits.log_softmax(-1)[token].item()))
            if len(state.drawn) == TOKENS:
                requests[row].finish((self.version, *zip(*state.drawn, strict=True)))

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)


def catch_up(engines):
    """After a restart. These calls reach the new ranks before any that waited."""
    engines.call("join")
    engines.call("receive")


class Trainer:
    """Every rank trains. Rank 0 also owns the engine."""

    def __init__(self, options):
        self.options, self.me = options, safeproc.current_worker()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.prompt_ids = self.tokenizer.encode(PROMPT)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL)
        mesh = init_device_mesh(self.me.device.type, (self.me.world_size,))
        for part in (*self.model.transformer.h, self.model):
            fully_shard(part, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-4)
        self.address = broadcast.broadcast_object(
            free_address(options) if self.me.rank == 0 else None
        )
        self.engines = self.group = None

    def train(self):
        """Rank 0's items are lines to print."""
        with contextlib.ExitStack() as stack:
            if self.me.rank == 0:
                settings = {"runtime": "ray"} if self.options.ray else {"threads": self.me.threads}
                settings |= {"world_size": ENGINE_RANKS, "max_restarts": 1, "on_restart": catch_up}
                place = self.address, self.me.world_size
                engines = safeproc.launch(Engine, place, preload="sharded_gpt2", **settings)
                self.engines = stack.enter_context(engines)
                engines.submit("join")
            for step in range(self.options.steps):
                if (samples := self.collect(step)) is None:
                    yield "The engine has died, and is joining again."
                    self.group = None
                    samples = self.collect(step, is_retry=True)
                yield f"step {step}: {self.learn(*zip(*samples, strict=True))}"

    def collect(self, step, is_retry=False):
        """Samples from the current weights, or None on all ranks if the engine dies meanwhile."""
        rank, size, futures = self.me.rank, self.me.world_size + ENGINE_RANKS, []
        if self.group is None:
            self.group = safeproc.join(self.address, rank, size)
        try:
            if rank == 0:
                one = self.engines.options(reply=0)
                one.submit("receive", step)
                keys = [(self.options.seed, step, number) for number in range(SAMPLES)]
                futures = [one.submit("generate", self.prompt_ids, *key) for key in keys]
            broadcast.send_weights(self.model, self.group, version=step)
            if rank == 0 and step == self.options.kill_at and not is_retry:
                self.engines[1].submit("crash")
            samples = [future.result() for future in futures]
        except (safeproc.WorkerDiedError, safeproc.BroadcastError) as error:
            if is_retry or "does not match" in str(error):
                raise
            samples = None
            for future in futures:
                future.cancel()
        return broadcast.broadcast_object(samples)

    def learn(self, versions, tokens, engine_log_probs):
        """One step of REINFORCE, in which each rank takes its share of the samples."""
        device, ours = self.me.device, slice(self.me.rank, None, self.me.world_size)
        words = [[self.tokenizer.decode(token).strip() for token in each] for each in tokens]
        rewards = torch.tensor(
            [[w.isalpha() and len(w) < 4 for w in each] for each in words]
        ).float()
        advantages = (rewards - rewards.mean())[ours].to(device)
        ids = torch.tensor([[*self.prompt_ids, *each] for each in tokens[ours]], device=device)
        logits = self.model(ids[:, :-1], logits_to_keep=TOKENS).logits
        log_probs = logits.log_softmax(-1).gather(-1, ids[:, -TOKENS:, None])[..., 0]
        (-advantages * log_probs).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        gap = (log_probs.cpu() - torch.tensor(engine_log_probs[ours])).abs().max()
        text = PROMPT + self.tokenizer.decode(tokens[0])
        return f"weights {min(versions)}, gap {gap:.4f}, reward {rewards.mean():.2f}, {text!r}"


def free_address(options):
    host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    if options.ray:
        import ray

        host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-at", type=int, default=2, help="a step, or -1 for never")
    parser.add_argument("--ray", action="store_true")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if "RANK" in os.environ:
            rank, lines = safeproc.bootstrap().rank, Trainer(options).train()
            stack.callback(torch.distributed.destroy_process_group)
        else:  # with no torchrun, safeproc starts the trainer too
            if options.ray:
                stack.enter_context(local_ray(num_cpus=2 + ENGINE_RANKS))
            runtime = "ray" if options.ray else "local"
            trainer = safeproc.launch(Trainer, (options,), world_size=2, runtime=runtime)
            rank, lines = 0, stack.enter_context(trainer).options(reply=0).stream("train")
        for line in lines:
            if rank == 0:
                print(line, flush=True)


if __name__ == "__main__":
    main()
