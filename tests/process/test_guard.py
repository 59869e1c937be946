import shutil
import subprocess
import textwrap

import pytest

from harness import run_script

PRELUDE = """
import os, signal, sys, threading, warnings
import torch, safeproc

def parallel_work():
    return torch.ones(1 << 21).to(torch.bfloat16)

def in_fork(work, seconds=20):
    pid = os.fork()
    if pid == 0:
        signal.alarm(seconds)
        os._exit(work())
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return "hung" if code == -signal.SIGALRM else code

def threads_after_work():
    parallel_work()
    return torch.get_num_threads()

torch.set_num_threads(2)
parallel_work()
"""


def run(source, **options):
    return run_script(PRELUDE + textwrap.dedent(source), **options).split()


@pytest.mark.slow
def test_a_plain_fork_hangs_and_a_guarded_one_keeps_its_threads():
    assert run("""
        print(in_fork(threads_after_work, seconds=1))
        with safeproc.fork_guard():
            print(torch.get_num_threads(), in_fork(threads_after_work))
            parallel_work()  # builds the pool again, inside the block
            with safeproc.fork_guard():
                print(in_fork(threads_after_work))
            parallel_work()
            print(in_fork(threads_after_work))
        print(threads_after_work())

        try:
            with safeproc.fork_guard():
                raise KeyError
        except KeyError:
            print(threads_after_work(), in_fork(threads_after_work, seconds=1))

        safeproc.install_fork_guard()
        safeproc.install_fork_guard()
        def grandchild():
            parallel_work()
            return in_fork(threads_after_work)
        print(in_fork(grandchild), threads_after_work())
    """) == ["hung", "2", "2", "2", "2", "2", "2", "hung", "2", "2"]


@pytest.mark.slow
def test_two_threads_fork_at_once():
    assert run("""
        together, seen = threading.Barrier(2), []
        def forks():
            for _ in range(10):
                parallel_work()
                with safeproc.fork_guard():
                    together.wait()
                    seen.append(in_fork(threads_after_work))
                seen.append(torch.get_num_threads())
        threads = [threading.Thread(target=forks) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(len(seen), *set(seen), torch.get_num_threads())
    """) == ["40", "2", "2"]


@pytest.mark.slow
def test_every_loaded_runtime_is_released(tmp_path):
    assert run(f"""
        import ctypes, shutil, threadpoolctl
        first, = (p for p in threadpoolctl.threadpool_info() if p["user_api"] == "openmp")
        # Wheels such as scikit-learn's carry a renamed copy.
        second = ctypes.CDLL(shutil.copy(first["filepath"], "{tmp_path}/libgomp-copy.so.1"),
                             os.RTLD_DEEPBIND)
        def region():
            second.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
            return second.omp_get_max_threads()
        second.omp_set_num_threads(3)
        region()
        print(in_fork(region, seconds=1))
        with safeproc.fork_guard():
            print(in_fork(region), in_fork(threads_after_work))
        print(region())
    """) == ["hung", "3", "2", "3"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_child_stays_pinned_and_says_so_where_a_runtime_is_too_old(tmp_path):
    source = (
        "int n = 4; int omp_get_max_threads() {return n;} void omp_set_num_threads(int m) {n=m;}"
    )
    library = tmp_path / "libgomp-old.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    assert run(f"""
        import ctypes
        old = ctypes.CDLL("{library}")
        print(*sorted(hazard.severity for hazard in safeproc.fork_hazards()))
        with safeproc.fork_guard(), warnings.catch_warnings(record=True) as caught:
            print(in_fork(old.omp_get_max_threads))
            print(in_fork(lambda: sum("keeps to one thread" in str(w.message) for w in caught)))
        print(old.omp_get_max_threads())
    """) == ["guarded", "risky", "1", "1", "4"]


def test_one_line_cures_a_hanging_pool():
    assert run("""
        import multiprocessing
        def pool_works(seconds):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                result = pool.apply_async(threads_after_work)
                result.wait(seconds)
                return result.ready() and result.get()
        print(pool_works(1))
        safeproc.install_fork_guard()
        print(pool_works(20))
    """) == ["False", "2"]


@pytest.mark.slow
def test_tokenizers_parallelism_is_turned_off_in_the_child_only():
    assert run(
        """
        import tokenizers
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        def encode():
            return len(tokenizer.encode_batch(["a b c"] * 100))
        encode()
        print("tokenizers" in {hazard.kind for hazard in safeproc.fork_hazards()})
        print(in_fork(encode, seconds=1))
        with safeproc.fork_guard():
            print(in_fork(encode), os.environ["TOKENIZERS_PARALLELISM"])
        """,
        env={"TOKENIZERS_PARALLELISM": "true"},
    ) == ["True", "hung", "100", "true"]
