"""A real vLLM on safeproc's executor and on its own `mp`, with the tests' CPU platform."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

import psutil
from report import duration, faster, in_turns, table

import serving

BACKENDS = {"ours": serving.OURS, "peer": "mp"}
STEP_SECONDS, TOKENS = 0.005, 32


def engine_args(backend, ranks):
    import vllm

    options = serving.OPTIONS | {"distributed_executor_backend": backend}
    return vllm.EngineArgs(serving.model_folder(), tensor_parallel_size=ranks, **options)


def start_to_ready(backend, ranks):
    """The first start in this process, so the template's imports count."""
    from vllm.v1.executor import Executor

    config = engine_args(backend, ranks).create_engine_config()
    start = time.perf_counter()
    executor = Executor.get_class(config)(config)
    seconds = time.perf_counter() - start
    executor.shutdown()
    yield seconds


def steady(backend, ranks):
    """Runs the measurements that it is asked for on stdin."""
    import vllm
    from vllm.v1.core.sched.output import SchedulerOutput

    options = serving.OPTIONS | {"distributed_executor_backend": backend}
    llm = vllm.LLM(serving.model_folder(), tensor_parallel_size=ranks, **options)
    executor = llm.llm_engine.engine_core.engine_core.model_executor

    def empty_step():
        times = []
        for _ in range(150):
            time.sleep(STEP_SECONDS)
            start = time.perf_counter()
            executor.execute_model(SchedulerOutput.make_empty(), non_block=True).result()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def generate(batch):
        greedy = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(["Hello"] * batch, greedy, use_tqdm=False)
        return (time.perf_counter() - start) / (batch * TOKENS)

    def idle():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = [sum(each.cpu_times()[:2]) for each in family]
        time.sleep(10)
        return max(sum(p.cpu_times()[:2]) - b for p, b in zip(family, before, strict=True)) / 10

    cases = {"step": empty_step, "1": lambda: generate(1), "8": lambda: generate(8), "idle": idle}
    yield generate(8)
    for line in sys.stdin:
        result = cases[line.strip()]()
        time.sleep(1.5)  # mp's workers spin for a second, which would slow the next measurement
        yield result
    executor.shutdown()


@contextlib.contextmanager
def in_new_process(measure, backend, ranks):
    """Gives a function that reads the next result, after it has asked for a case."""
    results, theirs = os.pipe()
    env = os.environ | serving.ENV | {"VLLM_LOGGING_LEVEL": "ERROR"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    command = [sys.executable, __file__, measure.__name__, backend, str(ranks), str(theirs)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=env, pass_fds=[theirs], **options) as process:
        os.close(theirs)

        def ask(case=None):
            if case:
                print(case, file=process.stdin, flush=True)
            return json.loads(lines.readline())

        with open(results) as lines:
            yield ask


def starts(ranks):
    def once(backend):
        with in_new_process(start_to_ready, backend, ranks) as ask:
            return ask()

    return in_turns({name: lambda b=b: once(b) for name, b in BACKENDS.items()}, rounds=2)


def steady_cases():
    with contextlib.ExitStack() as stack:
        asks = {n: stack.enter_context(in_new_process(steady, b, 2)) for n, b in BACKENDS.items()}
        for ask in asks.values():
            ask()
        return [
            in_turns({name: lambda a=ask, c=case: a(c) for name, ask in asks.items()}, rounds=n)
            for case, n in (("step", 7), ("1", 7), ("8", 7), ("idle", 1))
        ]


def main():
    serving.model_folder()
    step, one, eight, idle = steady_cases()
    cases = [
        ("empty step, 5 ms apart", step, 1.2),
        ("a token, batch 1", one, 1),
        ("a token, batch 8", eight, 1),
        ("executor to ready, 2 ranks", starts(2), 1),
        ("executor to ready, 4 ranks", starts(4), 1),
    ]
    rows = [
        [what, *map(duration, times.values()), faster(*times.values(), target)]
        for what, times, target in cases
    ]
    rows.append(["busiest idle process", *(f"{n:.1%}" for n in idle.values()), "(target 1%)"])
    table("vLLM", ["what", "safeproc", "mp", "ratio"], rows)


if __name__ == "__main__" and sys.argv[1:]:
    with open(int(sys.argv[4]), "w", 1) as out:
        for result in globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3])):
            print(json.dumps(result), file=out)
elif __name__ == "__main__":
    main()
