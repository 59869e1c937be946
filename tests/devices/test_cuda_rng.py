"""The CUDA paths, against torch's own kernels and a Triton kernel."""

import sys

import pytest
import torch

from safeproc import rng

from harness import in_child, run_command, run_script

pytestmark = pytest.mark.gpu


@in_child
def test_a_range_is_the_one_that_torchs_kernel_would_have_used():
    torch.manual_seed(2**63 + 1)
    first = torch.rand(64, device="cuda")
    step = rng.default_generator("cuda").get_offset()
    second = torch.rand(64, device="cuda")

    torch.manual_seed(2**63 + 1)
    seed, offset = rng.seed_and_offset(step - 3, device="cuda")
    assert (seed, offset) == (2**63 + 1, 0)
    assert torch.equal(torch.rand(64, device="cuda"), second)
    replay = torch.Generator("cuda").manual_seed(seed)
    replay.set_offset(offset)
    assert torch.equal(torch.rand(64, device="cuda", generator=replay), first)


def test_a_triton_kernel_draws_the_bits_of_torchs_kernel(tmp_path):
    """torch's counter is (offset / 4, 0, thread, 0), and its key is the seed."""
    pytest.importorskip("triton")
    script = tmp_path / "kernel.py"  # Triton reads a kernel's source from its file
    script.write_text("""
import torch, triton, triton.language as tl
from safeproc import rng

@triton.jit(do_not_specialize=["seed", "offset"])
def first_word(out, seed, offset, N: tl.constexpr):
    thread = tl.arange(0, N).to(tl.uint32)
    zero = tl.zeros([N], tl.uint32)
    word, _, _, _ = tl.philox(seed, zero + (offset // 4).to(tl.uint32), zero, thread, zero)
    tl.store(out + tl.arange(0, N), (word & 0xFFFF).to(tl.int32))

def torchs():
    return torch.empty(64, dtype=torch.int32, device="cuda").random_(0, 2**16)

def ours():
    out = torch.empty(64, dtype=torch.int32, device="cuda")
    first_word[(1,)](out, *rng.seed_and_offset(4, device="cuda"), 64)
    return out

torch.manual_seed(2**40 + 7)
expected = [torchs() for _ in range(4)]
torch.manual_seed(2**40 + 7)
assert all(map(torch.equal, expected, [ours(), torchs(), ours(), ours()]))
""")
    run_command([sys.executable, str(script)])


@pytest.mark.parametrize("own_generator", [False, True])
@in_child
def test_each_replay_gets_a_new_seed(own_generator):
    stream = rng.generator(0, device="cuda") if own_generator else rng.default_generator("cuda")
    rng.seed_and_offset_tensors(stream)  # loads the kernels before the capture
    graph = torch.cuda.CUDAGraph()
    if own_generator:
        graph.register_generator_state(stream)
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="being captured"):
            rng.seed_and_offset(4, stream)
        seed, offset = rng.seed_and_offset_tensors(stream)

    def three_replays():
        stream.manual_seed(1)
        return [graph.replay() or (seed.item(), offset.item()) for _ in range(3)]

    replays = three_replays()
    assert len(set(replays)) == 3
    assert three_replays() == replays


@in_child
def test_using_and_snapshots():
    expected = torch.rand(8, device="cuda", generator=rng.generator(1, device="cuda"))
    state = rng.snapshot()
    with rng.using(rng.generator(1, device="cuda")):
        assert torch.equal(torch.rand_like(expected), expected)
    following = torch.rand(8, device="cuda")
    rng.restore(state)
    assert torch.equal(torch.rand(8, device="cuda"), following)


@in_child
def test_a_snapshot_restores_in_a_new_process_without_starting_cuda(tmp_path):
    torch.rand(8, device="cuda")
    torch.save(rng.snapshot(), tmp_path / "rng.pt")
    source = f"""
        import torch
        from safeproc import rng
        rng.seed_all(0)
        rng.restore(torch.load({str(tmp_path / "rng.pt")!r}, weights_only=True))
        with rng.using(rng.generator(0)):
            rng.snapshot()
        assert not torch.cuda.is_initialized()
        torch.cuda.set_device(torch.cuda.device_count() - 1)
        print(torch.rand(4, device="cuda").tolist())
    """
    assert run_script(source).strip() == str(torch.rand(4, device="cuda").tolist())
