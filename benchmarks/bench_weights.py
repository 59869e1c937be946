"""Two FSDP2 ranks in fp32 update two tensor-parallel ranks in bf16, on one host and on two."""

import argparse
import contextlib
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from report import duration, faster, in_turns, table
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from safeproc.broadcast import Shard, receive_weights, send_weights

MIB, PAUSE_SECONDS = 1 << 20, 4
MATRIX, COUNT = (1024, 2048), 64  # 256 MiB in bf16


class Job:
    """Ranks 0 and 1 train. Ranks 2 and 3 hold half of each matrix, by rows and columns in turn."""

    def __init__(self, count=COUNT, shape=MATRIX):
        self.rank, self.shape, self.names = dist.get_rank(), shape, [*map(str, range(count))]
        mesh, self.from_first = DeviceMesh("cpu", [0, 1]), dist.new_group([0, 2, 3])
        if self.rank < 2:
            with torch.device("meta"):
                self.model = torch.nn.ParameterList(torch.empty(shape) for _ in self.names)
            fully_shard(Holder(self.model), mesh=mesh).to_empty(device="cpu")
            for number, weight in enumerate(self.model):
                weight.detach().fill_(number % 100 + 1)
        else:
            self.shards = {name: self.shard(int(name) % 2) for name in self.names}

    def shard(self, dim):
        size, offset = [*self.shape], [0, 0]
        size[dim] //= 2
        offset[dim] = size[dim] * (self.rank - 2)
        return Shard(torch.zeros(size, dtype=torch.bfloat16), self.shape, offset)

    def ours(self):
        send_weights(self.model) if self.rank < 2 else receive_weights(self.shards)

    @torch.no_grad()
    def baseline(self):
        """Cast, gather, broadcast, and keep a slice."""
        whole = torch.empty(self.shape, dtype=torch.bfloat16)
        for number, name in enumerate(self.names):
            if self.rank < 2:
                whole = self.model[number].bfloat16().full_tensor()
            if self.rank != 1:
                dist.broadcast(whole, 0, self.from_first)
            if self.rank > 1:
                self.shards[name].tensor.copy_(whole.chunk(2, number % 2)[self.rank - 2])

    def floor(self):
        """Each trainer makes one casting copy of its shards."""
        if self.rank < 2:
            sources = [weight.detach().to_local() for weight in self.model]
            if not hasattr(self, "copies"):
                self.copies = [each.bfloat16() for each in sources]
            for copy, source in zip(self.copies, sources, strict=True):
                copy.copy_(source)

    def timed(self, way, pause=PAUSE_SECONDS):
        """Until the slowest rank is done."""
        last = None if self.rank < 2 or way == self.floor else self.shards[self.names[-1]].tensor
        if last is not None:
            last.zero_()
        time.sleep(pause)
        dist.barrier()
        start = time.perf_counter()
        way()
        seconds = largest(time.perf_counter() - start)
        assert last is None or (last == (len(self.names) - 1) % 100 + 1).all()
        return seconds


class Holder(torch.nn.Module):
    """FSDP2 takes no bare container."""

    def __init__(self, weights):
        super().__init__()
        self.weights = weights


def largest(value):
    dist.all_reduce(result := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return result.item()


def compare(job, *ways):
    first = job.timed(job.ours, 0)
    return first, *in_turns({way: lambda w=way: job.timed(w) for way in ways}).values()


def extra_memory(job):
    """The highest rise of any rank's resident memory during an update."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    seconds = job.timed(job.ours)
    peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return seconds, largest(int(peak) * 1024 - before) / MIB


def one_host():
    job = Job()
    job.floor()
    first, ours, baseline, floor = compare(job, job.ours, job.baseline, job.floor)
    yield "one host", duration(ours), f"baseline, {duration(baseline)}", faster(ours, baseline, 6)
    yield "", "", f"one casting copy, {duration(floor)}", f"{ours / floor:.1f}x its time"
    yield "the first update", duration(first), "", ""
    memory = extra_memory(job)[1]
    del job
    job = Job(10 * COUNT)
    tenfold = [extra_memory(job) for _ in range(3)]
    seconds, peak = sorted(each[0] for each in tenfold)[1], max(each[1] for each in tenfold)
    yield (
        "ten times the weights",
        duration(seconds),
        "one update",
        f"{seconds / ours:.1f}x its time",
    )
    yield "its extra memory", f"{peak:.0f} MiB", f"one update, {memory:.0f} MiB", ""
    del job
    job = Job(10_000, (8, 16))
    first, later, baseline = job.timed(job.ours, 0), job.timed(job.ours), job.timed(job.baseline)
    yield "10,000 small tensors", duration(later), f"the first update, {duration(first)}", ""
    yield "", "", f"baseline, {duration(baseline)}", f"{baseline / later:.3g}x faster"


def two_hosts():
    def on_link():
        dist.barrier()
        counters = psutil.net_io_counters(pernic=True)["link"]
        return counters.bytes_recv + counters.bytes_sent

    job = Job()
    _, ours, baseline = compare(job, job.ours, job.baseline)
    yield (
        "two hosts",
        duration(ours),
        f"baseline, {duration(baseline)}",
        faster(ours, baseline, 1.5),
    )
    before = on_link()
    job.ours()
    share = (on_link() - before) / (256 * MIB)
    yield "bytes on the link", f"{share:.3f} of what the receivers hold", "", "(target 1.05)"


@contextlib.contextmanager
def second_host():
    """A command prefix for another network namespace, which is linked to this one."""
    hold = ["unshare", "--net", "sh", "-c", "echo; read line"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        prefix = ["nsenter", "--net", "--target", str(holder.pid)]
        link = f"ip link add name link type veth peer name link netns {holder.pid}"
        subprocess.run(link.split(), check=True)
        for number, there in enumerate([[], prefix], 1):
            steps = f"ip addr add 10.0.0.{number}/24 dev link; ip link set dev link up"
            subprocess.run([*there, "sh", "-ec", f"{steps}; ip link set lo up"], check=True)
        yield prefix


def start_ranks(case, interface, far=()):
    env = os.environ | {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--only", case, "--store", f"file://{folder}/store"]
        commands = ([*far * (rank > 1), *command, f"--rank={rank}"] for rank in range(4))
        ranks = [subprocess.Popen(each, env=env) for each in commands]
        if any([rank.wait() for rank in ranks]):  # noqa: C419  (all are waited for)
            sys.exit("a rank has failed")


def main():
    cases = {"one_host": one_host, "two_hosts": two_hosts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    for name in ("--store", "--rank", "--isolated"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        dist.init_process_group("gloo", options.store, rank=int(options.rank), world_size=4)
        rows = [*cases[options.only]()]
        if options.rank == "0":
            table("Weight updates, 256 MiB", ["what", "safeproc", "beside", "ratio"], rows)
        dist.destroy_process_group()
    elif options.isolated:
        with second_host() as far:
            start_ranks("two_hosts", "link", far)
    else:
        if options.only != "two_hosts":
            start_ranks("one_host", "lo")
        if options.only != "one_host":
            isolated = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
            subprocess.run([*isolated, "--isolated=yes"], check=True)


if __name__ == "__main__":
    main()
