import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import safeproc

from harness import is_gone, python, run_command, run_script, started, wait_until

SCRIPT = """
import dataclasses, os, sys, threading
from concurrent.futures import ProcessPoolExecutor
import torch, safeproc

print("main ran", flush=True)
context = safeproc.get_context(sys.argv[1])
torch.set_num_threads(2)
torch.ones(1 << 21).bfloat16()
offset, weights, lock, queue = None, torch.zeros(2), threading.Lock(), context.Queue()

@dataclasses.dataclass
class Result:
    value: int

class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, i): return torch.tensor(i * i)

def set_offset(value):
    global offset
    offset = value

def task(x):
    torch.ones(1 << 21).bfloat16()
    weights.add_(1)
    return Result(x + offset)

def cannot_travel():
    return lock.locked()

def report(pipe):
    queue.put(os.environ["LATE"])
    pipe.send(os.getcwd())

os.environ["LATE"] = "set late"
os.chdir("/usr")
ours, theirs = context.Pipe()
process = context.Process(target=report, args=(theirs,))
process.start()
assert (queue.get(), ours.recv()) == ("set late", "/usr")
process.join()
assert process.exitcode == 0

with context.Pool(2, set_offset, (10,)) as pool:
    assert pool.map(task, [1, 2]) == [Result(11), Result(12)]
    try:
        assert pool.apply(cannot_travel) is False
    except Exception as error:
        assert "cannot_travel uses a global" in str(error) and sys.argv[1] != "fork"
with ProcessPoolExecutor(2, context, set_offset, (20,)) as executor:
    assert list(executor.map(task, [1, 2])) == [Result(21), Result(22)]
loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context=context)
assert torch.cat(list(loader)).tolist() == [0, 1, 4, 9]
assert weights.tolist() == [0, 0]
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "fork", "template", "spawn"])
def test_process_pool_executor_and_loader_from_an_unguarded_script(method, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run_command([python("")[0], tmp_path / "script.py", method])
    assert (result.stdout, result.stderr) == ("main ran\n", "")


@pytest.mark.parametrize("method", ["fork", "template"])
def test_exit_codes_and_signals(method):
    context = safeproc.get_context(method)
    exits, sleeps = (
        context.Process(target=os._exit, args=(3,)),
        context.Process(target=signal.pause),
    )
    exits.start()
    sleeps.start()
    sleeps.join(0.05)
    assert sleeps.is_alive()
    sleeps.terminate()
    for process, code in ((exits, 3), (sleeps, -signal.SIGTERM)):
        process.join()
        assert process.exitcode == code
        assert is_gone(process.pid)
        process.close()


def test_an_executor_sees_its_worker_die():
    executor = ProcessPoolExecutor(1, safeproc.get_context("template"))
    with executor, pytest.raises(BrokenProcessPool):
        executor.submit(os._exit, 1).result()


def test_a_manager_works():
    context = safeproc.get_context("template")
    with context.Manager() as manager:
        shared = manager.list()
        process = context.Process(target=shared.append, args=(1,))
        process.start()
        process.join()
        assert list(shared) == [1]
    process.close()


@pytest.mark.parametrize("method", ["fork", "template"])
def test_pool_workers_die_with_their_owner(method):
    source = f"""
        import safeproc, time
        pool = safeproc.get_context("{method}").Pool(2)
        pool.map_async(time.sleep, [600, 600])
        print(*(worker.pid for worker in pool._pool), flush=True)
        time.sleep(600)
    """
    with started(python(source)) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        assert len(pids) == 2
        time.sleep(0.2)
        owner.kill()
        wait_until(lambda: all(map(is_gone, pids)))


def test_the_method_is_checked():
    assert safeproc.get_context(" Template ") is safeproc.get_context("template")
    with pytest.raises(ValueError, match="auto, fork, template, spawn, not 'forkserver'"):
        safeproc.get_context("forkserver")


@pytest.mark.parametrize("method", ["fork", "template"])
def test_what_a_child_puts_in_a_queue_last_arrives(method):
    script = f"""
        import time, safeproc
        class Slow:
            def __reduce__(self):
                time.sleep(0.2)
                return int, (7,)
        context = safeproc.get_context({method!r})
        queue = context.Queue()
        context.Process(target=lambda: queue.put(Slow())).start()
        print(queue.get(timeout=60))
    """
    assert run_script(script) == "7\n"


def test_all_workers_of_an_executor_start_the_same_way():
    script = """
        import concurrent.futures, os, threading, time, safeproc
        only_in_a_fork = threading.Lock()
        def task(_):
            with only_in_a_fork:
                time.sleep(0.02)
        with concurrent.futures.ProcessPoolExecutor(3, safeproc.get_context()) as executor:
            print(len(list(executor.map(task, range(30)))))
    """
    assert run_script(script) == "30\n"
