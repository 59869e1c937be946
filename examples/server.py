"""An HTTP server that streams tokens from a GPT-2 model, sharded over ranks.

    python examples/server.py            # add --ray to run the ranks as Ray actors
    curl -N 127.0.0.1:8000/generate -d '{"prompt": "The sea", "seed": 1, "max_tokens": 20}'
    curl 127.0.0.1:8000/health

Each line of a response is JSON: a token, then "done" or an error. Kill a rank, and only the
requests in flight fail.
"""

import argparse
import contextlib
import dataclasses
import json
import socket
from typing import Annotated

import msgspec
import torch
from aiohttp import web
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import safeproc
from safeproc import rng

from loopback_ray import local_ray
from sampling import sample

TOKEN_SECONDS = 300  # a request that arrives during a restart waits this long too


class Request(msgspec.Struct, forbid_unknown_fields=True):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 32
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0


def as_linear(conv, order=slice(None)):
    """GPT-2 keeps its matrices transposed, in a class that torch cannot shard."""
    linear = torch.nn.Linear(*conv.weight.shape, device="meta")
    state = {"weight": conv.weight.T[order].contiguous(), "bias": conv.bias[order]}
    linear.load_state_dict(state, assign=True)
    return linear


def shard(model, mesh):
    """Each rank keeps its share of the attention heads and of the MLP."""
    ranks, width = mesh.size(), model.config.n_embd
    # The fused matrix has all queries, then keys, then values. A shard needs some of each.
    by_rank = torch.arange(3 * width).view(3, ranks, -1).transpose(0, 1).flatten()
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        attention.c_attn = as_linear(attention.c_attn, by_rank)
        attention.c_proj = as_linear(attention.c_proj)
        attention.split_size = width // ranks
        mlp.c_fc, mlp.c_proj = as_linear(mlp.c_fc), as_linear(mlp.c_proj)
        plan = {
            "attn.c_attn": ColwiseParallel(),
            "attn.c_proj": RowwiseParallel(),
            "mlp.c_fc": ColwiseParallel(),
            "mlp.c_proj": RowwiseParallel(),
        }
        parallelize_module(block, mesh, plan)


class Engine:
    """Runs in each rank, which has its device and process group already."""

    def __init__(self, name):
        worker = safeproc.current_worker()
        self.model = AutoModelForCausalLM.from_pretrained(name).to(worker.device)
        if worker.world_size > 1:
            shard(self.model, init_device_mesh(worker.device.type, (worker.world_size,)))
        self.running = self.generated = 0

    def generate(self, prompt_ids, seed, max_tokens, temperature):
        # The same stream on all ranks, so they agree on every token, whatever else is running.
        stream = rng.generator(seed, "request", device=self.model.device)
        self.running += 1
        try:
            for token in sample(self.model, prompt_ids, stream, max_tokens, temperature):
                self.generated += 1
                yield token
        finally:
            self.running -= 1

    def counts(self):
        return {"running": self.running, "generated": self.generated}


class FrontEnd:
    def __init__(self, engines, tokenizer, context_size):
        self.engines = engines.options(timeout=TOKEN_SECONDS)
        self.tokenizer, self.context_size = tokenizer, context_size

    async def generate(self, http):
        try:
            request = msgspec.json.decode(await http.read(), type=Request)
        except (ValueError, msgspec.DecodeError) as error:
            return web.json_response({"error": str(error)}, status=400)
        prompt_ids = self.tokenizer.encode(request.prompt, verbose=False)
        if len(prompt_ids) + request.max_tokens > self.context_size:
            error = f"the prompt and max_tokens are more than {self.context_size} tokens"
            return web.json_response({"error": error}, status=400)

        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(http)
        # Leaving this block, as a disconnect does, closes the generator in every rank.
        async with contextlib.aclosing(self.events(prompt_ids, request)) as events:
            with contextlib.suppress(ConnectionResetError):
                async for event in events:
                    await response.write(json.dumps(event).encode() + b"\n")
        return response

    async def events(self, prompt_ids, request):
        settings = request.seed, request.max_tokens, request.temperature
        steps = self.engines.astream("generate", prompt_ids, *settings)
        tokens, shown = [], ""
        try:
            async with contextlib.aclosing(steps):
                async for each_ranks_token in steps:
                    tokens.append(each_ranks_token[0])
                    # A token can end in the middle of a character.
                    text = self.tokenizer.decode(tokens).rstrip("\ufffd")
                    yield {"token": tokens[-1], "text": text[len(shown) :]}
                    shown = text
            yield {"done": True}
        except safeproc.SafeprocError as error:
            if not isinstance(error, safeproc.WorkerDiedError):
                with contextlib.suppress(safeproc.SafeprocError):
                    self.engines.restart()  # a rank may be stuck in a collective
            yield {"error": str(error).partition("\n")[0]}

    async def health(self, http):
        ranks = self.engines.health()
        report = {"ranks": list(map(dataclasses.asdict, ranks))}
        if all(rank.state in ("idle", "busy") for rank in ranks):
            with contextlib.suppress(safeproc.SafeprocError):
                return web.json_response(report | await self.engines[0].acall("counts"))
        return web.json_response(report, status=503)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="of the GPT-2 family")
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--ray", action="store_true", help="run the ranks on a local Ray")
    options = parser.parse_args()
    config, ranks = AutoConfig.from_pretrained(options.model), options.world_size
    if config.model_type != "gpt2" or ranks < 1 or config.n_head % ranks:
        parser.error("this needs a GPT-2 model, and a world size that divides its heads")

    with (
        socket.create_server(("127.0.0.1", options.port)) as listener,
        local_ray(num_cpus=ranks) if options.ray else contextlib.nullcontext(),
        safeproc.launch(
            Engine,
            (options.model,),
            world_size=ranks,
            max_restarts=10,
            runtime="ray" if options.ray else "local",
        ) as engines,
    ):
        front = FrontEnd(engines, AutoTokenizer.from_pretrained(options.model), config.n_positions)
        app = web.Application()
        app.add_routes([web.post("/generate", front.generate), web.get("/health", front.health)])
        print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        web.run_app(app, sock=listener, handler_cancellation=True, print=None, shutdown_timeout=1)


if __name__ == "__main__":
    main()
