"""examples/server.py with 16 clients, beside its version with a forward pass for each token."""

import asyncio
import contextlib
import io
import os
import pathlib
import subprocess
import sys
import tarfile
import tempfile
import time

import aiohttp
from report import faster, in_turns, table

ROOT = pathlib.Path(__file__).parent.parent
UNBATCHED = "499b910"  # the commit with that version, which runs on its own release of safeproc
CLIENTS, TOKENS = 16, 24


@contextlib.contextmanager
def serving(root):
    command = [sys.executable, root / "examples/server.py", "--port=0"]
    env = {**os.environ, "PYTHONPATH": str(root / "src")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield next(line for line in server.stdout if "Serving" in line).split()[-1]
        finally:
            server.terminate()


async def seconds_for_each_token(url):
    async def client(seed):
        body = {"prompt": "The old lighthouse", "seed": seed, "max_tokens": TOKENS}
        async with session.post(f"{url}/generate", json=body) as response:
            return sum([line.startswith(b'{"token"') async for line in response.content])

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        tokens = sum(await asyncio.gather(*map(client, range(CLIENTS))))
        return (time.perf_counter() - start) / tokens


def main():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", UNBATCHED], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        with serving(ROOT) as ours, serving(pathlib.Path(folder)) as peer:
            ways = {
                url: lambda url=url: asyncio.run(seconds_for_each_token(url))
                for url in (ours, peer)
            }
            batched, unbatched = in_turns(ways, rounds=3).values()
    row = [f"{1 / batched:.0f}", f"{1 / unbatched:.0f}", faster(batched, unbatched, 5)]
    table("The server, in tokens a second", ["batched", "a pass for each token", "ratio"], [row])


if __name__ == "__main__":
    main()
