"""A real `vllm serve` on the tests' CPU platform, and faults to give it. Benchmarks use it too."""

import concurrent.futures
import contextlib
import functools
import json
import os
import pathlib
import re
import signal
import socket
import sys
import tempfile
import time

import psutil

from harness import is_gone, run_script, started, wait_until

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "One, two, three,", "A process that forks", "Hello"]
TOKENS = 12
OURS = "safeproc.vllm.Executor"

ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or each process compiles vLLM again
}
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 256 << 20,
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "async": {"tensor_parallel_size": 2, "async_scheduling": True},
}


@functools.cache
def model_folder():
    """Another process downloads it, as the hub's client keeps its connections open."""
    return run_script(f"""
        from huggingface_hub import snapshot_download
        print(snapshot_download({MODEL!r}, allow_patterns=["*.safetensors", "*.json", "*.txt"]))
    """).splitlines()[-1]


def as_flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}", value if isinstance(value, str) else json.dumps(value))


@contextlib.contextmanager
def serve(backend, layout, fault=None, **env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = OPTIONS | layout | {"host": "127.0.0.1", "port": port, "served_model_name": "model"}
    options |= {
        "distributed_executor_backend": backend,
        "worker_cls": "plain_cpu.worker.FaultyWorker",
    }
    command = [pathlib.Path(sys.executable).with_name("vllm"), "serve", model_folder()]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        env = ENV | env | {"FAULTS": folder, "TMPDIR": folder}
        if fault:
            pathlib.Path(folder, fault).touch()
        with started([*command, *as_flags(options)], env=env, stdout=log, stderr=log) as process:
            server = Server(process, port, pathlib.Path(folder))
            try:
                server.wait_until_ready()
                yield server
            except AssertionError:
                print(server.log())
                raise
            finally:
                server.end()


class StartError(Exception):
    @property
    def log(self):
        return self.args[0]


class Server:
    def __init__(self, process, port, folder):
        import openai

        self.process, self.folder = process, folder
        self._port, self.family = port, []
        url = f"http://127.0.0.1:{port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=direct)
        self._clients = concurrent.futures.ThreadPoolExecutor(len(PROMPTS))

    def wait_until_ready(self):
        while not self.is_healthy():
            if self.process.poll() is not None:
                raise StartError(self.log())
            time.sleep(0.25)
        front_end = psutil.Process(self.process.pid)
        self.family = [front_end, *front_end.children(recursive=True)]
        maps = "".join(pathlib.Path(f"/proc/{each.pid}/maps").read_text() for each in self.family)
        self.shared_memory = set(re.findall(r"/dev/shm/\S+", maps))
        self.core = next(each for each in self.family if "EngineCor" in each.name())

    def end(self):
        for each in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if "resource_tracker" not in " ".join(each.cmdline()):  # it frees shared memory
                    each.kill()
        self._clients.shutdown()
        self.client.close()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def is_healthy(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as s:
            s.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return b" 200 " in s.recv(100)
        return False

    def stream(self, prompt, tokens=TOKENS):
        extra = {"return_token_ids": True, "ignore_eos": True}
        request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "extra_body": extra}
        with self.client.completions.create(model="model", stream=True, **request) as chunks:
            for chunk in chunks:
                yield from chunk.choices[0].token_ids

    def answers(self):
        """The tokens of all prompts, streamed to clients that run at once."""
        return [*self._clients.map(lambda prompt: [*self.stream(prompt)], PROMPTS)]

    def open_request(self):
        """A future for a long answer that has begun."""
        tokens = self.stream("Hello", 1000)
        next(tokens)
        return self._clients.submit(list, tokens)

    def worker(self, rank):
        return int((self.folder / f"pid{rank}").read_text())

    def hang(self):
        request = self.open_request()
        (self.folder / "hang").touch()
        wait_until((self.folder / "hanging").exists)
        return request

    def survivors(self, seconds, among=None):
        """The processes that are left after at most that long."""
        pids = [each.pid for each in self.family] if among is None else among
        seconds_until(lambda: all(map(is_gone, pids)), seconds)
        return [pid for pid in pids if not is_gone(pid)]

    def shared_memory_left(self):
        return [*filter(os.path.exists, self.shared_memory)]

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


def seconds_until(condition, limit):
    """None if it is still false at the limit."""
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start > limit:
            return None
        time.sleep(0.01)
    return time.monotonic() - start
