"""What `vllm serve` does after each fault, on safeproc's executor and on `mp`."""

import os
import re
import signal
import sys

from report import duration, table

from serving import LAYOUTS, OURS, StartError, seconds_until, serve

LIMIT = 20


def after(condition):
    seconds = seconds_until(condition, LIMIT)
    return f"not in {LIMIT} s" if seconds is None else duration(seconds)


def first_line(log, pattern):
    return found[0][:150] if (found := re.search(pattern, log)) else "nothing"


def left(server, among=None):
    return f"{len(server.survivors(2, among))} processes left after 2 s"


def kill_a_worker(server, request=None):
    os.kill(server.worker(1), signal.SIGKILL)
    failed = after(lambda: not server.is_healthy() and (request is None or request.done()))
    return f"fails after {failed}; {first_line(server.log(), r'rank 1 .pid.*|Worker proc .*')}"


def kill_a_busy_worker(server):
    return kill_a_worker(server, server.open_request())


def hang_a_worker(server):
    server.hang().exception(60)
    log = server.log()
    return f"{first_line(log, r'[A-Za-z]*Error: .+timed out.*')}; stack: {'stuck_in_a' in log}"


def kill_the_front_end(server):
    server.process.kill()
    return left(server)


def kill_the_core_while_a_worker_hangs(server):
    server.hang()
    workers = [server.worker(0), server.worker(1)]
    server.core.kill()
    return left(server, workers)


def sigterm(server):
    server.process.terminate()
    code = server.process.wait(60)
    return f"exit {code}, {left(server)}, {len(server.shared_memory_left())} in /dev/shm"


def ctrl_c(server):
    server.ctrl_c()
    code = server.process.wait(60)
    return f"exit {code}, {left(server)}, {len(server.shared_memory_left())} in /dev/shm"


def outcome(backend, fault):
    told = fault if isinstance(fault, str) else None
    try:
        with serve(backend, LAYOUTS["tensor"], told, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="10") as s:
            return fault(s)
    except StartError as error:
        # The error that ends the engine core, which is where a reader of the log looks first.
        core = error.log.partition("EngineCore failed to start")[2]
        return first_line(core, r"\w*(Error|Exception): .*")


FAULTS = [
    *(kill_a_worker, kill_a_busy_worker, hang_a_worker, "raise while loading", "die while loading"),
    *(kill_the_front_end, kill_the_core_while_a_worker_hangs, sigterm, ctrl_c),
]

if __name__ == "__main__":
    backends = sys.argv[1:] or [OURS, "mp"]
    rows = ([getattr(f, "__name__", f), *(outcome(b, f) for b in backends)] for f in FAULTS)
    table("vLLM's faults", ["fault", *backends], rows)
