"""No child repeats its parent's numbers or another child's, and a seeded run repeats."""

import json
import textwrap

import pytest

from harness import run_script

PRELUDE = """
import contextlib, json, os, random, signal, threading
import numpy, torch
import safeproc
from safeproc import rng

def draw():
    return [torch.randint(2**62, ()).item(), numpy.random.random(), random.random()]

def forked(work, guard=safeproc.fork_guard):
    reader, writer = os.pipe()
    with guard():
        pid = os.fork()
    if not pid:
        signal.alarm(30)
        os.write(writer, json.dumps(work()).encode())
        os._exit(0)
    os.close(writer)
    assert os.waitpid(pid, 0)[1] == 0
    with open(reader) as pipe:
        return json.load(pipe)
"""


def run(source):
    printed = run_script(PRELUDE + textwrap.dedent(source))
    return json.loads(printed.splitlines()[-1])  # torch 2.8's gloo prints a greeting first


def all_differ(rows):
    numbers = [number for row in rows for number in row]
    return len(set(numbers)) == len(numbers)


@pytest.fixture(scope="module")
def forks():
    """Each scenario runs in a fork of one interpreter, as a run of its own would."""
    return run("""
        def scenario(work):
            def unseeded():
                numpy.random.seed(), random.seed(), torch.seed()
                numpy.random.set_bit_generator(numpy.random.MT19937())
                return work()
            return [forked(unseeded, contextlib.nullcontext) for _ in range(2)]

        def plain():
            rng.seed_all(0)
            return [forked(draw, contextlib.nullcontext) for _ in range(2)]

        def guarded():
            torch.manual_seed(0)
            held = rng.default_generator("cpu")
            def child():
                return [torch.randint(2**62, (), generator=held).item(), *draw()]
            before = torch.get_rng_state(), numpy.random.get_state()[1], random.getstate()
            children = [forked(child), forked(child)]
            assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
            assert (before[1] == numpy.random.get_state()[1]).all()
            return [*children, draw()[:1]]

        def family():
            def child():
                torch.manual_seed(0), numpy.random.seed(0)  # the same line in each worker
                return forked(draw)
            rng.seed_all(0)
            return [forked(child), forked(child), forked(draw), draw()]

        def only_numpy():
            numpy.random.seed(0)
            return [forked(lambda: draw()[1:2]) for _ in range(2)]

        def reseeded():
            return [rng.seed_all(0) or forked(draw) for _ in range(2)]

        def while_lent():
            rng.seed_all(0)
            block = rng.using(rng.generator(1))
            block.__enter__()
            child = forked(lambda: block.__exit__(None, None, None) or draw())
            block.__exit__(None, None, None)
            return [child, draw()]

        def while_locked():
            from safeproc.rng import _philox, _using
            for lock in _philox._lock, _using._lock:
                thread = threading.Thread(target=lock.acquire)
                thread.start(), thread.join()
            def child():
                with rng.using(rng.generator(0)):
                    return rng.seed_and_offset(4, device="cpu")
            return forked(child)

        works = plain, guarded, family, only_numpy, reseeded, while_lent, while_locked
        print(json.dumps({work.__name__: scenario(work) for work in works}))
    """)


@pytest.mark.slow
def test_plain_forks_repeat_each_other(forks):
    (first, second), _ = forks["plain"]
    assert first[:2] == second[:2]


@pytest.mark.parametrize("name", ["guarded", "family", "only_numpy", "while_lent"])
def test_guarded_forks_differ_repeatably(forks, name):
    one_run, another = forks[name]
    assert all_differ(one_run)
    assert one_run == another


def test_seed_all_restarts_the_sequence_of_children(forks):
    (first, second), _ = forks["reseeded"]
    assert first == second


def test_a_child_does_not_inherit_a_held_lock(forks):
    assert forks["while_locked"][0][1] == 0


@pytest.mark.slow
def test_children_of_each_start_method_differ():
    results = run("""
        def report(pipe):
            pipe.send(draw())

        def child_of(method):
            context = safeproc.get_context(method)
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=report, args=(writer,))
            process.start()
            numbers = reader.recv()
            process.join()
            return numbers

        results = {}
        for method, children in ("fork", 2), ("template", 2), ("spawn", 1):
            rng.seed_all(0)
            numbers = [child_of(method) for _ in range(children)]
            results[method] = [draw(), *numbers]
        print(json.dumps(results))
    """)
    assert all_differ(results["fork"])
    assert results["fork"] == results["template"]
    assert results["fork"][:2] == results["spawn"]


@pytest.mark.slow
def test_engines_of_each_start_method_differ():
    results = run("""
        class Sampler:
            def draw(self):
                return draw()

        def ranks(method, seed):
            with safeproc.launch(Sampler, world_size=2, seed=seed, start_method=method) as engines:
                return engines.call("draw")

        rng.seed_all(0)
        results = {method: ranks(method, 0) for method in ("fork", "template", "spawn")}
        others = [*ranks("fork", 1), *ranks("fork", None), *ranks("template", None), draw()]
        print(json.dumps({**results, "others": others}))
    """)
    assert results["fork"] == results["template"] == results["spawn"]
    assert all_differ(results["fork"] + results["others"])
