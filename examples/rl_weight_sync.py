"""A trainer actor teaches a model to write short words, and syncs two rollout engines each step.

One engine is killed midway. The loop recovers, and prints what it would have printed without that.
"""

import argparse
import os
import signal
import statistics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import safeproc
from safeproc import broadcast, rng

from loopback_ray import local_ray
from sampling import sample

MODEL, PROMPT, TOKENS, REPLICAS = "distilbert/distilgpt2", "The weather today is", 12, 2


class Trainer(safeproc.ray.SafeActorMixin):
    def __init__(self):
        device = safeproc.current_worker().device
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def send_weights(self):
        broadcast.broadcast_into(self.model, group=safeproc.ray.group("weights"))

    def update(self, prompt_ids, rollouts, rewards):
        """One step of REINFORCE, with the mean reward as the baseline."""
        self.optimizer.zero_grad()
        for tokens, reward in zip(rollouts, rewards, strict=True):
            ids = torch.tensor([prompt_ids + tokens], device=self.model.device)
            logits = self.model(ids).logits[0, len(prompt_ids) - 1 : -1]
            surprise = torch.nn.functional.cross_entropy(logits, ids[0, len(prompt_ids) :])
            ((reward - statistics.mean(rewards)) * surprise).backward()
        self.optimizer.step()


class Rollout:
    """Starts with random weights, so all that it knows has come from the trainer."""

    def __init__(self, config):
        device = safeproc.current_worker().device
        self.model = AutoModelForCausalLM.from_config(config).to(device).eval()

    def receive_weights(self):
        broadcast.broadcast_into(self.model, group=safeproc.ray.group("weights"))

    def generate(self, prompt_ids, seed, replica, step):
        # Keyed by the step too, so a restarted engine goes on where the old one was.
        stream = rng.generator(seed, "replica", replica, "step", step, device=self.model.device)
        return list(sample(self.model, prompt_ids, stream, TOKENS))


def reward_of(text):
    return -statistics.mean(map(len, text.split() or [text]))


def sync_and_sample(trainer, engines, prompt_ids, seed, step):
    sent = trainer.send_weights.remote().future()
    for part in [*(engine.submit("receive_weights") for engine in engines), sent]:
        part.result()
    futures = [e[0].submit("generate", prompt_ids, seed, n, step) for n, e in enumerate(engines)]
    return [future.result() for future in futures]


def train(ray, trainer, engines, options):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt_ids = tokenizer.encode(PROMPT)
    safeproc.ray.connect([trainer, *engines], name="weights")
    for step in range(options.steps):
        if step == options.kill_at:
            print("Killing engine 1.", flush=True)
            os.kill(engines[1].pids[0], signal.SIGKILL)  # this Ray has one node
        work = trainer, engines, prompt_ids, options.seed, step
        try:
            rollouts = sync_and_sample(*work)
        except safeproc.SafeprocError as error:
            print(f"Reconnecting after a {type(error).__name__}.", flush=True)
            safeproc.ray.connect([trainer, *engines], name="weights")  # waits for the restart
            rollouts = sync_and_sample(*work)
        texts = list(map(tokenizer.decode, rollouts))
        for replica, text in enumerate(texts):
            print(f"step {step}, replica {replica}: {PROMPT + text!r}", flush=True)
        ray.get(trainer.update.remote(prompt_ids, rollouts, list(map(reward_of, texts))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-at", type=int, default=2, help="a step, or -1 for never")
    options = parser.parse_args()
    config = AutoConfig.from_pretrained(MODEL)
    with local_ray(num_cpus=1 + REPLICAS, runtime_env=safeproc.ray.runtime_env()) as ray:
        trainer = ray.remote(num_cpus=1)(Trainer).remote()
        settings = {"args": (config,), "runtime": "ray", "max_restarts": 1}
        with (
            safeproc.launch(Rollout, **settings) as first,
            safeproc.launch(Rollout, **settings) as second,
        ):
            train(ray, trainer, [first, second], options)


if __name__ == "__main__":
    main()
