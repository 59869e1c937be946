"""`LLM` on the executor. Each test is a script that holds the engine, with no `__main__` guard."""

import json
import textwrap

import pytest

import serving
from harness import python, run_command

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

START = """
import contextlib, json, os, pathlib, sys, time
import pytest, serving, torch, vllm
import safeproc.vllm

@contextlib.contextmanager
def engine(backend=safeproc.vllm.Executor, **options):
    options = serving.OPTIONS | {"distributed_executor_backend": backend} | options
    llm = vllm.LLM(serving.model_folder(), **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()

def answers(llm):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=serving.TOKENS, ignore_eos=True)
    return [list(each.outputs[0].token_ids) for each in llm.generate(serving.PROMPTS, greedy)]
"""


@pytest.fixture
def run(tmp_path):
    """Gives the script's variable `result`."""

    def run(source, prefix=(), start=START, **env):
        serving.model_folder()
        script, result = tmp_path / "script.py", tmp_path / "result"
        end = f"pathlib.Path({str(result)!r}).write_text(json.dumps(result))"
        script.write_text(f"{start}\n{textwrap.dedent(source)}\n{end}")
        env = serving.ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "FAULTS": str(tmp_path)} | env
        run_command([*prefix, python("")[0], script], env=env, timeout=580)
        return json.loads(result.read_text())

    return run


@pytest.mark.parametrize("backend", ["safeproc.vllm.Executor", "'mp'"])
def test_the_tokens_are_those_of_transformers(run, backend, expected):
    source = f"""
        result = []
        for layout in serving.LAYOUTS.values():
            with engine({backend}, **layout) as llm:
                result.append(answers(llm))
    """
    assert run(source) == [expected] * len(serving.LAYOUTS)


def test_collective_rpc_and_what_each_rank_is_given(run, tmp_path):
    source = """
        def look(worker, offset, *, scale):
            assert "RANK" not in os.environ
            place = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
            return (worker.rank + offset) * scale, place, str(safeproc.current_worker().device)

        def fail_on_one(worker):
            return 1 / (1 - worker.rank)

        cpus = sorted(os.sched_getaffinity(0))
        os.environ["VLLM_CPU_OMP_THREADS_BIND"] = f"{cpus[-1]}|{cpus[0]}"
        dumps = pathlib.Path(os.environ["FAULTS"], "dumps")
        watchdog = {"dump_dir": str(dumps), "timeout": 4, "check_interval": 1}
        with engine(serving.OURS, tensor_parallel_size=2, watchdog_config=watchdog) as llm:
            seen = llm.collective_rpc(look, args=(1,), kwargs={"scale": 10})
            assert seen == [(10, ([cpus[-1]], 1), "cpu"), (20, ([cpus[0]], 1), "cpu")]
            with pytest.raises(safeproc.RemoteError, match="rank 1 .* ZeroDivisionError"):
                llm.collective_rpc(fail_on_one)
            with pytest.raises(safeproc.RemoteError, match="no attribute 'misspelt'"):
                llm.collective_rpc("misspelt")
            executor = llm.llm_engine.engine_core.engine_core.model_executor
            executor.check_health()
            future = executor.collective_rpc(lambda worker: worker.rank, non_block=True)
            assert future.result() == [0, 1]

            dumped = lambda: "".join(each.read_text() for each in dumps.glob("**/*.*"))
            before = dumped()
            time.sleep(7)
            assert dumped() == before
            with pytest.raises(TimeoutError, match="in <lambda>"):
                llm.collective_rpc(lambda worker: time.sleep(8), timeout=7)
            assert "in <lambda>" in dumped()
            result = llm.collective_rpc("get_supported_tasks")
    """
    assert run(source) == [["generate"]] * 2


def test_a_start_that_fails_gives_its_first_cause(run):
    source = """
        import psutil

        def failure(**options):
            with pytest.raises(Exception) as caught, engine(tensor_parallel_size=2, **options):
                pass
            return f"{caught.type.__name__}: {caught.value}"

        result = []
        for fault in ("raise while loading", "die while loading"):
            (told := pathlib.Path(os.environ["FAULTS"], fault)).touch()
            result.append(failure(worker_cls="plain_cpu.worker.FaultyWorker"))
            told.unlink()
        result.append([each.name() for each in psutil.Process().children(recursive=True)])
    """
    raised, died, left = run(source)
    assert raised.startswith("RemoteError: rank 1 failed in start_worker: OSError: the checkpoint")
    assert "in load_model" in raised
    assert died.startswith("WorkerDiedError: rank 1 ") and "SIGKILL" in died
    assert not [name for name in left if "rank" in name]


def test_what_is_not_supported_is_refused_by_name(run):
    source = """
        from vllm.config import MultiModalConfig

        def refusal(kind, part, **changes):
            arguments = vllm.EngineArgs(serving.model_folder(), **serving.OPTIONS)
            config = arguments.create_engine_config()
            vars(getattr(config, part)).update(changes)
            with pytest.raises(ValueError, match="does not support") as caught:
                kind(config)
            return str(caught.value).partition("support ")[2].partition(";")[0]

        local, ray = safeproc.vllm.Executor, safeproc.vllm.RayExecutor
        shm = MultiModalConfig(mm_processor_cache_type="shm")
        result = [
            refusal(local, "parallel_config", numa_bind=True, enable_elastic_ep=True),
            refusal(local, "parallel_config", enable_fault_tolerance=True),
            refusal(local, "parallel_config", data_parallel_size=2),
            refusal(local, "model_config", multimodal_config=shm),
            refusal(ray, "parallel_config", assigned_physical_gpu_ids=[1]),
        ]
    """
    assert run(source) == [
        "--enable-elastic-ep, --numa-bind",
        "--enable-fault-tolerance",
        "data parallelism of a mixture of experts",
        "--mm-processor-cache-type shm",
        "--device-ids on Ray",
    ]


def test_a_kv_connector_is_polled_while_idle_and_heard_from_every_rank(run, expected):
    source = """
        transfer = {
            "kv_connector": "SlowSender",
            "kv_connector_module_path": "plain_cpu.connector",
            "kv_role": "kv_both",
        }
        with engine(tensor_parallel_size=2, kv_transfer_config=transfer) as llm:
            result = answers(llm)
            core = llm.llm_engine.engine_core.engine_core
            # The scheduler keeps a request until all ranks have said that it is sent.
            while core.scheduler.requests:
                core.step()

            def ask_for_polls(worker):
                worker.worker.polls = polls = []
                worker.worker.next_kv_transfer_poll_time = lambda: 0 if len(polls) < 3 else None
                worker.worker.poll_kv_transfers = lambda: polls.append(None)

            llm.collective_rpc(ask_for_polls)
            time.sleep(2)
            assert llm.collective_rpc(lambda worker: len(worker.polls)) == [3, 3]

            def break_polls(worker):
                worker.worker.poll_kv_transfers = lambda: 1 / 0
                worker.polls.clear()

            with pytest.raises(safeproc.WorkerDiedError):
                for _ in range(100):
                    llm.collective_rpc(break_polls)
                    time.sleep(0.1)
    """
    assert run(source) == expected


def test_on_two_ray_nodes(run, isolated, expected):
    source = """
        from probes import two_ray_nodes

        def node(worker):
            return sys.modules["ray"].get_runtime_context().get_node_id()

        with two_ray_nodes(), engine("safeproc.vllm.RayExecutor", tensor_parallel_size=2) as llm:
            result = answers(llm), len(set(llm.collective_rpc(node)))
    """
    start = f"import loopback_ray\n(kept := loopback_ray.loopback_environment()).__enter__(){START}"
    assert run(source, isolated, start) == [expected, 2]


def test_vllm_serve_on_two_ray_nodes(run, isolated, expected):
    source = """
        import loopback_ray, probes

        with loopback_ray.loopback_environment(), probes.two_ray_nodes() as (cluster, _):
            env = {"RAY_ADDRESS": cluster.address, "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": "FAULTS"}
            layout = serving.LAYOUTS["pipeline"]
            with serving.serve("safeproc.vllm.RayExecutor", layout, **env) as server:
                result = server.answers()
                workers = [server.worker(0), server.worker(1)]
                server.process.kill()
                assert not server.survivors(10, [server.core.pid, *workers])
    """
    assert run(source, isolated, "import json, pathlib, serving") == expected


def test_a_sharded_trainers_weights_arrive_through_load_weights(run, expected, tmp_path):
    source = f"""
        ADDRESS = "file://{tmp_path}/weights"

        class Trainer:
            def __init__(self):
                import transformers
                from torch.distributed.device_mesh import init_device_mesh
                from torch.distributed.fsdp import fully_shard

                folder = serving.model_folder()
                self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
                torch.manual_seed(0)
                for weight in self.model.parameters():
                    weight.data += 0.02 * torch.randn_like(weight)
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
                self.tokens = [self.greedy(tokenizer.encode(each)) for each in serving.PROMPTS]
                fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))

            def greedy(self, ids):
                for _ in range(serving.TOKENS):
                    ids.append(int(self.model(torch.tensor([ids])).logits[0, -1].argmax()))
                return ids[-serving.TOKENS :]

            def send(self):
                group = safeproc.join(ADDRESS, safeproc.current_worker().rank, 4)
                safeproc.broadcast.send_weights(self.model, group, version=1)
                return self.tokens

        def join(worker, address, first_rank, world_size):
            worker.weights = safeproc.join(address, first_rank + worker.rank, world_size)

        def receive(worker):
            load = worker.get_model().load_weights
            return safeproc.broadcast.receive_weights(load, worker.weights).version

        trainer = safeproc.launch(Trainer, world_size=2)
        with trainer, engine(tensor_parallel_size=2) as llm:
            before, sent = answers(llm), trainer.options(reply=0).submit("send")
            llm.collective_rpc(join, args=(ADDRESS, 2, 4))
            result = before, llm.collective_rpc(receive), answers(llm), sent.result()
    """
    before, versions, after, trainers = run(source)
    assert before == expected and versions == [1, 1] and after == trainers != before
