"""An HTTP server with continuous batching, for a GPT-2 model that is sharded over ranks.

    python examples/server.py            # add --ray to run the ranks as Ray actors
    curl -N 127.0.0.1:8000/generate -d '{"prompt": "The sea", "seed": 1, "max_tokens": 20}'
    curl -X POST 127.0.0.1:8000/reload   # reads --model again, between two steps
    curl 127.0.0.1:8000/health 127.0.0.1:8000/metrics

Each line of a response is JSON: a token, then "done" or an error. Kill a rank, and only the
requests in flight fail.
"""

import argparse
import contextlib
import dataclasses
import json
import socket
from types import SimpleNamespace
from typing import Annotated

import msgspec
from aiohttp import web
from prometheus_client import Counter, Gauge
from prometheus_client.aiohttp import make_aiohttp_handler
from transformers import AutoConfig, AutoTokenizer

import safeproc
from safeproc import rng

from loopback_ray import local_ray
from sampling import end_tokens, next_token
from sharded_gpt2 import ShardedGPT2

MAX_BATCH = 64
TOKEN_SECONDS = 300  # a request that waits for a restart or for its turn has this long too
TOKENS = Counter("tokens", "Tokens sent to clients")


class Request(msgspec.Struct, forbid_unknown_fields=True):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] = 32
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0


class Engine:
    """Runs in each rank, which has its device and process group already."""

    def __init__(self, name):
        self.name, self.gpt = name, ShardedGPT2(name)

    def load(self):
        self.loaded = ShardedGPT2(self.name)

    def swap(self):
        self.gpt = self.loaded

    @safeproc.batched
    def generate(self, requests):
        requests = [each for each in requests if not each.cancelled][:MAX_BATCH]
        for each in requests:
            if each.state is None:
                prompt_ids, settings = each.args
                # Its own stream, the same on all ranks, so no other request changes its tokens.
                stream = rng.generator(settings["seed"], "request", device=self.gpt.worker.device)
                each.state = SimpleNamespace(tokens=prompt_ids, cache={}, stream=stream, **settings)
        states = [each.state for each in requests]
        for row, logits in enumerate(self.gpt.next_logits(states) if states else ()):
            request, state = requests[row], states[row]
            state.tokens = [next_token(logits, state.stream, state.temperature)]
            state.max_tokens -= 1
            if not (ended := state.tokens[0] in end_tokens(self.gpt.model)):
                request.send(state.tokens[0])
            if ended or not state.max_tokens:
                request.finish()


class FrontEnd:
    def __init__(self, engines, tokenizer, context_size):
        self.engines = engines.options(timeout=TOKEN_SECONDS, reply=0)
        self.tokenizer, self.context_size = tokenizer, context_size
        for name in dataclasses.asdict(engines.stats()):
            gauge = Gauge(f"engine_{name}", f"The engines' {name.replace('_', ' ')}")
            gauge.set_function(lambda name=name: getattr(engines.stats(), name))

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
        # Leaving this block, as a disconnect does, cancels the request in every rank.
        async with contextlib.aclosing(self.events(prompt_ids, request)) as events:
            with contextlib.suppress(ConnectionResetError):
                async for event in events:
                    await response.write(json.dumps(event).encode() + b"\n")
        return response

    async def events(self, prompt_ids, request):
        steps = self.engines.astream("generate", prompt_ids, msgspec.structs.asdict(request))
        tokens, shown = [], ""
        try:
            async with contextlib.aclosing(steps):
                async for token in steps:
                    tokens.append(token)
                    TOKENS.inc()
                    # A token can end in the middle of a character.
                    text = self.tokenizer.decode(tokens).rstrip("\ufffd")
                    yield {"token": token, "text": text[len(shown) :]}
                    shown = text
            yield {"done": True}
        except safeproc.SafeprocError as error:
            if not isinstance(error, safeproc.WorkerDiedError):
                with contextlib.suppress(safeproc.SafeprocError):
                    self.engines.restart()  # a rank may be stuck in a collective
            yield {"error": str(error).partition("\n")[0]}

    async def reload(self, http):
        try:
            await self.engines.acall("load")
            await self.engines.acall("swap")  # only if every rank has the new weights
        except safeproc.SafeprocError as error:
            return web.json_response({"error": str(error).partition("\n")[0]}, status=500)
        return web.json_response({"done": True})

    async def health(self, http):
        ranks = self.engines.health()
        status = 200 if all(rank.state in ("idle", "busy") for rank in ranks) else 503
        return web.json_response({"ranks": [*map(dataclasses.asdict, ranks)]}, status=status)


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
            preload=["transformers.models.gpt2.modeling_gpt2"],
            runtime="ray" if options.ray else "local",
        ) as engines,
    ):
        front = FrontEnd(engines, AutoTokenizer.from_pretrained(options.model), config.n_positions)
        app = web.Application()
        app.add_routes([web.post("/generate", front.generate), web.post("/reload", front.reload)])
        app.add_routes(
            [web.get("/health", front.health), web.get("/metrics", make_aiohttp_handler())]
        )
        print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        web.run_app(app, sock=listener, handler_cancellation=True, print=None, shutdown_timeout=1)


if __name__ == "__main__":
    main()
