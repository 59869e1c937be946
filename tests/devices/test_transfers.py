"""Device tensors in groups with a device's backend, with gloo, and with both."""

import sys

import pytest
import torch
import torch.distributed as dist
from codec.kinds import UNQUANTIZED, Box, Wrapper, all_bytes, assert_same, ramp
from devices.groups import GROUPS, all_finish

import safeproc
from safeproc import BroadcastError, broadcast, rng

LARGE = 40 << 20  # more than one bucket


@pytest.mark.parametrize(
    ("group", "transport"), [("device", "group"), *((group, "auto") for group in GROUPS)]
)
def test_a_mixed_payload_lands_on_the_receivers_device(kind, group, transport):
    def work(rank, device):
        options = {"transport": transport}
        raw = all_bytes(torch.complex128).view(torch.uint8)
        for src in (0, 1):
            sent = {
                "dtypes": [Box(raw.to(device).view(dtype)[::3]) for dtype in UNQUANTIZED],
                "views": [ramp(3, 4).to(device).T, ramp(3).to(device).expand(2, 3)],
                "odd": [torch.empty(0, 2, device=device), Wrapper(ramp(2).to(device))],
                "large": torch.full((LARGE,), rank, dtype=torch.uint8, device=device),
                "host": ramp(100_000),
            }
            got = broadcast.broadcast_object(sent, src, **options)
            for dtype, box in zip(UNQUANTIZED, got["dtypes"], strict=True):
                assert box.content.device == device and box.content.dtype == dtype
                if rank != src:
                    on_host = box.content.view(torch.uint8).cpu().view(dtype)
                    assert_same(on_host, raw.view(dtype)[::3])
            assert {t.device for t in [*got["views"], *got["odd"], got["large"]]} == {device}
            assert_same([t.cpu() for t in got["views"]], [ramp(3, 4).T, ramp(3).expand(2, 3)])
            assert (got["large"] == src).all()
            assert_same(got["host"], ramp(100_000))

        ours = torch.full((3,), rank, device=device)
        assert [t.tolist() for t in broadcast.all_gather_object(ours, **options)] == [
            [0] * 3,
            [1] * 3,
        ]
        gathered = broadcast.gather_object(ours, 1, **options)
        assert rank == 0 or gathered[0].tolist() == [0] * 3
        assert broadcast.scatter_object([ours, ours + 7], **options).tolist() == [7 * rank] * 3
        assert broadcast.broadcast_object(ours, device="cpu", **options).is_cpu == bool(rank)
        assert broadcast.broadcast_object(ramp(2), device=kind, **options).is_cpu != bool(rank)
        with pytest.raises(BroadcastError, match="disagree"):
            broadcast.broadcast_object(ours, rank, **options)

        objects = [ours + 5, "text"]
        (broadcast.recv_object_list if rank else broadcast.send_object_list)(objects, 1 - rank)
        assert objects[0].device == device and objects[0].tolist() == [5] * 3
        rng.assert_in_sync(rng.generator(0))

        matrix = torch.full((5, 3), float(rank), device=device)
        tree = [matrix[:, 1], sent["large"], ramp(3) + rank, ours.cpu() if rank else ours]
        broadcast.broadcast_into(tree, **options)
        assert matrix.tolist() == [[rank, 0, rank]] * 5 and not tree[1].any()
        assert tree[2].tolist() == [1, 2, 3] and tree[3].tolist() == [0] * 3

    all_finish(kind, group, work)


@pytest.mark.gpu
@pytest.mark.parametrize("group", GROUPS[1:])
def test_transfers_are_ordered_with_the_callers_stream(group):
    def work(rank, device):
        broadcast.broadcast_object(torch.ones(1, device=device))  # connecting would synchronize
        with torch.cuda.stream(torch.cuda.Stream()):
            for call in (broadcast.broadcast_object, broadcast.broadcast_into):
                tensors = [torch.zeros(size, device=device) for size in (10, 20, LARGE // 4)]
                torch.cuda._sleep(500_000_000 >> rank)
                for tensor in tensors:
                    tensor.fill_(1 + rank)  # still queued when the call starts
                got = call(tensors)
                if rank == 0:
                    for tensor in tensors:
                        tensor.fill_(3)  # queued before the transfer has ended
                else:
                    assert all((tensor == 1).all() for tensor in got)

    all_finish("cuda", group, work)


@pytest.mark.parametrize("group", GROUPS)
def test_buckets_and_what_passes_through_the_host(toy, group):
    def work(rank, device):
        broadcast.auto_transport()
        seen, sizes = sys.modules["toy_device"], getattr(dist.group.WORLD, "sizes", [])
        tensors = [torch.ones(size, device=device) for size in (100_000, 100_000, LARGE // 4)]
        sizes.clear()
        broadcast.broadcast_object(tensors)
        assert seen.used == {device.index}
        if group == "gloo":
            assert rank == 1 or seen.to_host == [LARGE]
        else:
            assert sorted(sizes) == [1, 800_000, LARGE]  # the first makes the communicator
            broadcast.broadcast_into(tensors)
            assert seen.to_host[0] < 100_000

    all_finish(toy, group, work)


@pytest.mark.gpu
def test_no_context_is_made_on_another_ranks_gpu(gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two CUDA devices")

    def work(rank, device):
        model = torch.nn.Linear(4, 4, device=device)
        for src in (0, 1):
            got, stream = broadcast.broadcast_object((model, torch.Generator(device)), src)
            assert got.weight.device == device and stream.device.index in (None, device.index)
            broadcast.broadcast_into(model, src)
        assert [*filter(torch._C._cuda_hasPrimaryContext, range(gpu_count))] == [device.index]

    all_finish("cuda", "mixed", work)


@pytest.mark.parametrize("group", GROUPS[1:])
def test_sharded_weights_go_from_device_to_device(kind, group):
    def work(rank, device):
        whole = torch.arange(3_000_000.0, device=device).remainder(251).view(1000, -1)
        index, taken = rank % 2, {}
        if rank < 2:
            rows = broadcast.Shard(whole.chunk(2)[index], whole.shape, (500 * index, 0))
            for _ in range(2):
                broadcast.send_weights({"w": rows, "b": whole[0]}, bucket_bytes=1 << 20)
            return
        columns = torch.zeros(1000, 1500, dtype=torch.bfloat16, device=device)
        bias = torch.zeros(3000, device=device if index else "cpu")
        shard = broadcast.Shard(columns, whole.shape, (0, 1500 * index))
        broadcast.receive_weights({"w": shard, "b": bias})
        assert columns.float().equal(whole.chunk(2, 1)[index]) and bias.to(device).equal(whole[0])
        broadcast.receive_weights(taken.update)
        assert taken["w"].is_cpu == (group == "gloo") and taken["w"].to(device).equal(whole)

    all_finish(kind, group, work, size=4)


@pytest.mark.gpu
def test_a_joined_group_has_nccl_if_each_member_has_its_own_gpu(tmp_path):
    def work(rank, device):
        weight = torch.full((1 << 20,), float(rank), device=device)
        group = safeproc.join(f"file://{tmp_path}/weights", rank, 2)
        assert broadcast._channel_of(group).device_type == "cuda"
        (broadcast.receive_weights if rank else broadcast.send_weights)({"w": weight}, group)
        assert not weight.any()

    all_finish("cuda", "gloo", work)
