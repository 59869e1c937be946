"""`send_weights` and `receive_weights`. In most cases ranks 0 and 1 send, and 2 and 3 receive."""

import contextlib
import os
import signal
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from broadcast.routes import run_cases
from codec.kinds import UNQUANTIZED, all_bytes, assert_same

import safeproc
from safeproc import BroadcastError, DeadlineError, RemoteError, broadcast
from safeproc.broadcast import Shard
from safeproc.broadcast._weights import _roles, _session

from harness import run_ranks
from probes import Probe

SHAPES = {
    "wide": (5, 70_001),
    "tall": (1031, 9),
    "one row": (1, 4),
    "cube": (3, 4, 5),
    "no": (0, 3),
}


def weights(seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(shape, generator=generator).to(dtype) for k, shape in SHAPES.items()}


def half(tensor, dim, index):
    cut = -(-tensor.size(dim) // 2)
    offset = [index * cut * (each == dim) for each in range(tensor.ndim)]
    return Shard(tensor.tensor_split([cut], dim)[index].clone(), tensor.shape, offset)


def halves(tensors, dim, on):
    return {name: half(tensor, dim, on.rank % 2) for name, tensor in tensors.items()}


def local(shards):
    return {name: shard.tensor for name, shard in shards.items()}


def update(on, source, target, sending=None, **receiving):
    if on.rank < 2:
        return on.send(source, **sending or {})
    return on.receive(target, **receiving)


def rows_to_columns_with_a_cast(on):
    pairs = [(torch.float32, torch.bfloat16), (torch.float16, torch.float64), (torch.float32,) * 2]
    for bucket, (sent, kept) in zip([16 << 20, 100_003, 64 << 10], pairs, strict=True):
        source, target = halves(weights(1, sent), 0, on), halves(weights(2, kept), 1, on)
        got = update(on, source, target, {"version": ("step", 7), "bucket_bytes": bucket})
        if got:
            cast = {name: tensor.to(kept) for name, tensor in weights(1, sent).items()}
            assert_same(local(target), local(halves(cast, 1, on)))
            assert (got.version, got.names) == (("step", 7), [*SHAPES])


def replicas_on_both_sides(on):
    # Ranks 1 and 2 receive here, so that on two hosts each has a sender of its own.
    target = weights(on.rank)
    on.receive(target) if on.rank in (1, 2) else on.send(weights(9), bucket_bytes=200_000)
    assert_same(target, weights(9 if on.rank in (1, 2) else on.rank))


def several_boxes_of_one_tensor(on):
    fused = torch.arange(24.0).view(2, 12)
    target = torch.zeros(2, 6)
    boxes = [
        Shard(p, (2, 12), (0, 4 * n + 2 * (on.rank % 2))) for n, p in enumerate(target.chunk(3, 1))
    ]
    if update(on, {"qkv": half(fused, 1, on.rank % 2)}, {"qkv": boxes}):
        assert target.equal(fused.view(2, 3, 2, 2)[:, :, on.rank % 2].flatten(1))


def every_dtype_takes_its_own_bytes(on):
    def tree(factor):
        wide = {d: all_bytes(torch.uint8).repeat_interleave(d.itemsize) for d in UNQUANTIZED}
        return {str(d): (raw * factor).view(d).view(16, -1) for d, raw in wide.items()}

    target = {k: Shard(t[:, 3:9], t.shape, (0, 3)) for k, t in tree(0).items()}
    if update(on, tree(1), target):
        assert_same(local(target), {k: t[:, 3:9] for k, t in tree(1).items()})


def an_adapter_alone(on):
    target = weights(2)
    if got := update(on, {"cube": weights()["cube"], "other": torch.ones(1)}, target, strict=False):
        assert got.names == ["cube"]
        assert_same(target, weights(2) | {"cube": weights()["cube"]})


def ties(on):
    def tied(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        model[1].weight = model[0].weight
        return model

    for source in (tied(1), tied(1).named_parameters(), iter(tied(1).state_dict().items())):
        if update(on, source, target := tied(2), {"bucket_bytes": 100}):
            assert target[1].weight is target[0].weight
            assert_same(target.state_dict(), tied(1).state_dict())
    update(on, tied(1), dict(tied(2).named_parameters()))
    apart = tied(1).state_dict() | {"1.weight": torch.ones(9, 4)}
    for source in (apart, iter(apart.items())):
        with pytest.raises(BroadcastError, match=r"0\.weight and 1\.weight differ"):
            update(on, source, tied(2), {"bucket_bytes": 100})


def names_that_differ_only_by_ddps_word(on):
    both = {"w": torch.ones(1), "module.w": torch.full((1,), 2.0)}
    if update(on, both, target := {name: torch.zeros(1) for name in both}):
        assert_same(target, both)
    with pytest.raises(BroadcastError, match="w differs from another name only by"):
        update(on, both, {"module.w": torch.zeros(1)}, strict=False)


def any_version_and_tied_tensors_of_its_own_for_a_function(on):
    def load(pairs):
        assert [tensor.add_(1).item() for _, tensor in pairs] == [2, 2]

    source = dict.fromkeys("ab", torch.ones(1))
    if got := update(on, source, load, {"version": torch.tensor([1, 2])}):
        assert got.version.tolist() == [1, 2]
    with pytest.raises(BroadcastError, match="before it returns"):
        update(on, source, lambda pairs: (yield from pairs))
    target = dict.fromkeys("ab", torch.zeros(1))
    update(on, source, target)
    with pytest.raises(BroadcastError, match="sends version 1") as caught:
        update(on, source, target, {"version": on.rank})
    assert not caught.value.incomplete


def a_generator_that_uses_one_buffer(on):
    def source():
        buffer = torch.empty(10, 50)
        for n in range(40):
            yield f"w{n}", Shard(buffer.fill_(n), (20, 50), (10 * on.rank, 0))

    target = {f"w{n}": torch.zeros(20, 50) for n in range(40)}
    if update(on, source(), target, {"bucket_bytes": 10_000}):
        assert all((tensor == n).all() for n, tensor in enumerate(target.values()))


def a_generator_and_a_function_hold_only_a_few_tensors(on):
    alive, most = weakref.WeakSet(), 0

    def watch(tensor):
        nonlocal most
        alive.add(tensor)
        most = max(most, len(alive))
        return tensor

    def load(pairs):
        for n, (name, tensor) in enumerate(pairs):
            assert name == f"w{n}" and tensor.dtype == torch.bfloat16 and (tensor == n).all()

    lazy = ((f"module.w{n}", watch(torch.full((1000,), float(n)))) for n in range(60))
    empty = torch.empty
    for source in (lazy, {f"w{n}": torch.full((1000,), float(n)) for n in range(60)}):
        with mock.patch("torch.empty", lambda *a, **k: watch(empty(*a, **k))):
            got = update(on, source, load, {"bucket_bytes": 10_000}, dtype=torch.bfloat16)
        assert 0 < most < 10 and (got is None or len(got.names) == 60)


def a_function_beside_a_module(on):
    target, taken = halves(weights(2), 1, on), {}
    update(on, halves(weights(), 0, on), target if on.rank == 2 else taken.update)
    if on.rank == 2:
        assert_same(local(target), local(halves(weights(), 1, on)))
    assert_same(taken, weights() if on.rank == 3 else {})


def the_plan_is_kept_until_something_changes(on):
    with mock.patch.object(_session, "make_plan", wraps=_session.make_plan) as planner:
        for step, size in enumerate([3, 3, 4, 3]):
            target = {"kept": torch.zeros(size)}
            if update(on, {"kept": torch.full((size,), step + 1.0)}, target):
                assert (target["kept"] == step + 1).all()
    assert planner.call_count == 2


def a_mismatch_is_named_before_any_write(on):
    def fp8(size):
        return torch.zeros(size).to(torch.float8_e4m3fn)

    row = torch.zeros(1, 4)
    for text, sent, kept in [
        (r"b is torch.float32 \[5\], but torch.float32 \[4\]", torch.ones(4), torch.ones(5)),
        ("b is torch.int32", torch.ones(4).long(), torch.ones(4).int()),
        ("b is torch.int64", torch.ones(4), torch.ones(4).long()),
        ("b is torch.float8_e4m3fn", torch.ones(4), fp8(4)),
        ("b is torch.float32.*float8", fp8(4), torch.ones(4)),
        ("b is missing, but", torch.ones(4), {}),
        ("b is torch.float32.*but missing", {}, torch.ones(4)),
        (r"\[1, 4\] at \[1, 0\] of b", Shard(row, (2, 4), (0, 0)), torch.ones(2, 4)),
        ("Shards of b overlap", torch.ones(1, 4), [Shard(row, (1, 4), (0, 0))] * 2),
        ("b is torch.float32.*other senders|other senders: b", torch.ones(1 + on.rank), {}),
        ("b is a str", "text", {}),
    ]:
        target = {"a": torch.zeros(3), "b": kept}
        with pytest.raises(BroadcastError, match=text) as caught:
            update(on, {"a": torch.ones(3), "b": sent}, target)
        assert not target["a"].any() and not caught.value.incomplete
    for text, call in [
        ("no rank of the group has called receive_weights", lambda: on.send({})),
        ("no rank of the group has called send_weights", lambda: on.receive({})),
        ("the target must be a module", lambda: update(on, {}, 3)),
        ("the source must be a module", lambda: update(on, torch.ones(1), {})),
        ("pairs of name and tensor", lambda: update(on, torch.nn.Linear(1, 1).parameters(), {})),
    ]:
        with pytest.raises(BroadcastError, match=text):
            call()


def a_failure_half_way_is_known_to_all_and_the_group_goes_on(on):
    def source(count, error=None):
        yield from ((f"w{n}", torch.ones(100)) for n in range(count))
        if error and on.rank == 1:
            raise error

    def swallow(pairs):
        with pytest.raises(Exception, match="torn"):
            list(pairs)

    def fail(pairs):
        next(pairs)
        raise KeyError("unknown weight")

    target = {f"w{n}": torch.zeros(100) for n in range(6)}
    for text, sent, kept in [
        ("rank 1 .*torn", source(3, OSError("torn")), target),
        ("rank 1 .*torn", source(3, OSError("torn")), swallow),
        ("ended without w4; w5", source(4), target),
        ("w6 is missing", source(7), target),
        ("rank 2 .*unknown weight", source(6), fail),
    ]:
        with pytest.raises(BroadcastError, match=text) as caught:
            update(on, sent, kept, {"bucket_bytes": 400})
        assert caught.value.incomplete == ("incomplete" in str(caught.value)) == (on.rank > 1)
    if got := update(on, source(6), next, {"bucket_bytes": 400}):
        assert got.names == ["w0"]


CASES = [
    rows_to_columns_with_a_cast,
    replicas_on_both_sides,
    several_boxes_of_one_tensor,
    every_dtype_takes_its_own_bytes,
    an_adapter_alone,
    ties,
    names_that_differ_only_by_ddps_word,
    any_version_and_tied_tensors_of_its_own_for_a_function,
    a_generator_that_uses_one_buffer,
    a_generator_and_a_function_hold_only_a_few_tensors,
    a_function_beside_a_module,
    the_plan_is_kept_until_something_changes,
    a_mismatch_is_named_before_any_write,
    a_failure_half_way_is_known_to_all_and_the_group_goes_on,
]


def test_weight_updates(route):
    assert run_cases(route, [*CASES, lambda on: "done"]) == ["done"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("route", ["gloo", "hosts"])
def test_a_box_for_several_hosts_passes_through_ranks_that_do_not_want_it(route):
    def case(on):
        for sender in (0, 5):
            target = half(torch.zeros(6, 50_000), 1, on.rank % 2)
            if on.rank == sender:
                on.send({"w": torch.arange(300_000.0).view(6, -1)})
            else:
                on.receive({"w": target} if on.rank != 2 else {}, strict=False)
                wanted = half(torch.arange(300_000.0).view(6, -1), 1, on.rank % 2).tensor
                assert target.tensor.equal(wanted * (on.rank != 2))
        return "done"

    assert run_cases(route, [case], world_size=8) == ["done"] * 8


@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
@pytest.mark.parametrize("victim", [1, 2])
def test_after_a_death_every_receiver_knows_that_it_is_incomplete(route, victim):
    def case(on):
        def move(*args):
            moves.append(usual(*args))
            if len(moves) == 2 and on.rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)

        moves, usual, _roles.move = [], _roles.move, move
        with pytest.raises(BroadcastError) as caught:
            update(on, halves(weights(), 0, on), weights(2), {"bucket_bytes": 64 << 10})
        return caught.value.rank, caught.value.incomplete

    outcomes = [None if rank == victim else (victim, rank > 1) for rank in range(4)]
    assert run_cases(route, [case]) == outcomes


def test_a_rank_that_never_reaches_the_call_is_named_at_the_timeout():
    def case(on):
        if on.rank == 1:
            return time.sleep(1)
        with pytest.raises(DeadlineError) as caught:
            update(on, {}, {}, {"timeout": 0.5}, timeout=0.5)
        return caught.value.ranks, caught.value.incomplete

    assert run_cases("shm", [case]) == [([1], False), None, ([1], False), ([1], False)]


def test_an_engines_owner_learns_that_its_target_is_incomplete():
    def work():
        def source():
            yield "a", torch.ones(9)
            raise OSError("torn")

        if dist.get_rank() == 0:
            return broadcast.receive_weights({"a": torch.zeros(9)})
        with contextlib.suppress(BroadcastError):
            return broadcast.send_weights(source(), bucket_bytes=4)

    with safeproc.launch(Probe, world_size=2) as engines, pytest.raises(RemoteError) as caught:
        engines.call("run", work)
    assert caught.value.incomplete


def mlp(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(7, 8), torch.nn.Linear(8, 12), torch.nn.Linear(12, 1)
    return torch.nn.Sequential(*layers).to(dtype)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_real_meshes():
    def work(rank):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Partial, parallel

        def split(model, mesh):
            styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            return parallel.parallelize_module(model, mesh, styles)

        def checkpointed(model):
            model[1] = checkpoint_wrapper(model[1])
            return model

        def sharded(model, mesh):
            fully_shard(model, mesh=mesh)
            return model

        line, pair = DeviceMesh("cpu", [0, 1, 2, 3]), DeviceMesh("cpu", [4, 5])
        square = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        everyone = DeviceMesh("cpu", [[0, 1, 2], [3, 4, 5]])
        trainers = [
            lambda model: torch.compile(sharded(checkpointed(model), line), backend="eager"),
            lambda model: sharded(model, square),
            lambda model: sharded(split(model, square["tp"]), square["dp"]),
        ]
        for seed, parallelize in enumerate(trainers):
            if rank < 4:
                broadcast.send_weights(parallelize(mlp(seed)), everyone)
            else:
                engine = split(mlp(9, torch.bfloat16), pair)
                broadcast.receive_weights(engine, everyone)
                whole = {
                    k: getattr(v, "full_tensor", v.detach)() for k, v in engine.state_dict().items()
                }
                assert_same(whole, dict(mlp(seed, torch.bfloat16).state_dict()))
        with pytest.raises(BroadcastError, match=r"w has the placements .*partial sum"):
            if rank < 4:
                broadcast.send_weights({"w": DTensor.from_local(torch.ones(2), line, [Partial()])})
            broadcast.receive_weights({"w": torch.ones(2)})
        if rank < 3:
            with pytest.raises(DeadlineError, match=r"ranks \[3\]"):
                broadcast.all_gather_object(rank, square, timeout=3)
        dist.barrier()
        if rank >= 4:
            with pytest.raises(ValueError, match="not a member of the mesh"):
                broadcast.all_gather_object(rank, square)
            return broadcast.all_gather_object(rank, pair), broadcast.broadcast_object(
                rank, 5, pair
            )
        return broadcast.all_gather_object(rank, square), broadcast.broadcast_object(
            rank, 3, square
        )

    assert run_ranks(work, 6, timeout=280) == [([0, 1, 2, 3], 3)] * 4 + [([4, 5], 5)] * 2


def test_wrong_arguments_raise_before_any_traffic():
    for shape, offset in [((3, 2), (2, 0)), ((3, 2), (-1, 0)), ((3,), (0,)), ((3, 2), (0,))]:
        with pytest.raises(ValueError, match="does not fit"):
            Shard(torch.ones(2, 2), shape, offset)
    with pytest.raises(TypeError, match="an integer for each dimension"):
        Shard(torch.ones(2), (4,), 2)

    def work(rank):
        with pytest.raises(ValueError, match="dtype is for a function"):
            broadcast.receive_weights({}, dtype=torch.bfloat16)
        with pytest.raises(ValueError, match="bucket_bytes"):
            broadcast.send_weights({}, bucket_bytes=0)
        with pytest.raises(BroadcastError, match="needs a group of senders and receivers"):
            broadcast.send_weights({}, [dist.new_group([each]) for each in (0, 1)][rank])
        return broadcast.broadcast_object(rank)

    assert run_ranks(work) == [0, 0]
