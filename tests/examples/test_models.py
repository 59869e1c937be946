"""The examples that run a real model, each beside the same work in one plain process."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import sys

import psutil
import pytest

from harness import EXAMPLES, is_gone, run_command, run_script, script_env, started, wait_until

pytestmark = [pytest.mark.model, pytest.mark.timeout(400)]

MODEL, PROMPT = "distilbert/distilgpt2", "The old lighthouse"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # so that sums round alike


def example(name, *arguments):
    return [sys.executable, os.path.join(EXAMPLES, name), *arguments]


@pytest.fixture(scope="module")
def expected():
    script = f"""
        import json, torch, safeproc
        from safeproc import rng
        from sampling import sample
        from transformers import AutoModelForCausalLM, AutoTokenizer

        safeproc.bootstrap()
        tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
        ids, result = tokenizer.encode({PROMPT!r}), {{}}
        half = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.bfloat16)
        result["demo"] = list(sample(half, ids, rng.generator(3, "request", 0), 12, 0.5))

        model = AutoModelForCausalLM.from_pretrained({MODEL!r})
        greedy = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)
        result["greedy"] = greedy[0, len(ids):].tolist()

        result["seed 1"] = list(sample(model, ids, rng.generator(1, "request"), 12))
        print(json.dumps(result))
    """
    return json.loads(run_script(script, env=ONE_THREAD, timeout=380).splitlines()[-1])


NOTE_READERS = """
import pathlib, sys
def note(event, args):
    if event == "open" and "distilgpt2" in str(args[0]):
        name = pathlib.Path("/proc/self/comm").read_text().strip()
        pathlib.Path(__file__).with_name(name).touch()
sys.addaudithook(note)
"""


def test_the_demo(expected, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NOTE_READERS)
    env = {**ONE_THREAD, "PYTHONPATH": f"{tmp_path}:{script_env()['PYTHONPATH']}"}
    options = "--model", MODEL, "--prompt", PROMPT, "--seed=3", "--world-size=3", "--max-tokens=12"
    command = example("demo.py", *options, "--show-tokens")
    output = run_command(command, env=env, timeout=300).stdout
    assert "Launched 3 ranks" in output and "of bf16 weights over shm" in output
    assert len(expected["demo"]) == 12 and output.count(f"tokens: {expected['demo']}") == 3
    assert [reader.name for reader in tmp_path.glob("safeproc-rank*")] == ["safeproc-rank0"]


@pytest.mark.parametrize("launcher", ["torchrun", "ray"])
def test_the_rl_loop_learns_and_its_engine_has_the_current_weights_after_a_death(launcher, request):
    command = example("rl_weight_sync.py", "--steps=5", "--kill-at=2")
    if launcher == "ray":
        request.getfixturevalue("ray_installed")
        command.append("--ray")
    else:
        torchrun = "torch.distributed.run", "--nproc-per-node=2", "--standalone"
        command[1:1] = ["-m", *torchrun, "--local-addr=127.0.0.1"]
    output = run_command(command, env=ONE_THREAD, timeout=380).stdout
    steps = re.findall(r"step (\d): weights (\d), gap (\S+), reward (\S+),", output)
    numbers, versions, gaps, rewards = ([*map(float, each)] for each in zip(*steps, strict=True))
    assert "has died" in output and numbers == versions == [0, 1, 2, 3, 4]
    assert max(gaps) < 0.01 and rewards[-1] > rewards[0] + 0.15


@contextlib.contextmanager
def fetch(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        link.request("POST" if body else "GET", path, body and json.dumps(body))
        with link.getresponse() as response:
            yield response


@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["local", "on_ray"])
def test_the_server(flags, expected, request, tmp_path):
    if flags:
        request.getfixturevalue("ray_installed")

    def generate(**options):
        with fetch(port, "/generate", {"prompt": PROMPT, "max_tokens": 12, **options}) as reply:
            *events, last = map(json.loads, reply)
        assert last == {"done": True}
        return [event["token"] for event in events]

    def ranks():
        with fetch(port, "/health") as reply:
            return json.load(reply)["ranks"]

    def metric(name):
        with fetch(port, "/metrics") as reply:
            return next(float(line.split()[1]) for line in reply if line.startswith(name.encode()))

    def reload():
        with fetch(port, "/reload", {"any": "body"}) as reply:
            return reply.status

    def save(last_layer_norm):
        script = f"""
            import transformers as t
            t.AutoTokenizer.from_pretrained({MODEL!r}).save_pretrained({str(tmp_path)!r})
            model = t.AutoModelForCausalLM.from_pretrained({MODEL!r})
            model.transformer.ln_f.weight.data *= {last_layer_norm}
            model.save_pretrained({str(tmp_path / "new")!r})
        """
        run_script(script)
        for file in (tmp_path / "new").iterdir():
            file.replace(tmp_path / file.name)

    save(last_layer_norm=1)
    command = example("server.py", "--port=0", f"--model={tmp_path}", *flags)
    with started(command, env=ONE_THREAD, stderr=None) as server:
        port = int(next(line for line in server.stdout if "Serving" in line).rpartition(":")[2])
        assert generate(temperature=0) == expected["greedy"]
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            together = list(pool.map(lambda seed: generate(seed=seed), (1, 2, 1, 3, 4, 5)))
        assert metric("engine_steps") < metric("tokens_total") * 0.7
        assert generate(seed=1) == together[0] == together[2] == expected["seed 1"] != together[1]
        for wrong in ({"prompt": ""}, {"prompt": "a", "seed": -1}, {"prompt": "a " * 2000}):
            with fetch(port, "/generate", wrong) as reply:
                assert reply.status == 400 and json.load(reply)["error"]

        endless = {"prompt": PROMPT, "max_tokens": 1000, "temperature": 0}
        before = metric("engine_steps")
        with fetch(port, "/generate", endless) as reply:
            reply.readline()
            assert metric("engine_calls_waiting") == 1
        wait_until(lambda: [rank["state"] for rank in ranks()] == ["idle"] * 2, 60)
        assert metric("engine_steps") - before < 500

        with fetch(port, "/generate", endless) as reply:
            reply.readline()
            os.kill(ranks()[1]["pid"], signal.SIGKILL)
            assert "rank 1" in json.loads(list(reply)[-1])["error"]
        assert generate(temperature=0) == expected["greedy"] and metric("engine_restarts") == 1

        (tmp_path / "model.safetensors").unlink()
        assert reload() == 500 and generate(temperature=0) == expected["greedy"]
        save(last_layer_norm=0)  # so that every position has the same likeliest token
        with fetch(port, "/generate", {**endless, "max_tokens": 300}) as reply:
            first = json.loads(reply.readline())
            assert reload() == 200
            *events, last = map(json.loads, reply)
        (constant,) = set(generate(temperature=0))
        assert (first["token"], events[-1]["token"]) == (expected["greedy"][0], constant)
        assert last == {"done": True}

        family = psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        assert server.wait(60) == 0
        wait_until(lambda: all(is_gone(process.pid) for process in family), 30)
