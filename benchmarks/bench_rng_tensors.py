"""seed_and_offset against a trip through the state tensor; write_cache against plain torch."""

import functools

import torch
from report import duration, faster, in_turns, median_seconds, table, within

from safeproc import rng
from safeproc.tensors import write_cache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E4M3 = torch.float8_e4m3fn


def race(ours, peer, calls):
    """Seconds for one call of each, timed in batches so that the clock's own cost drops out."""

    def batch(action):
        for _ in range(calls):
            action()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def timer(action):
        return lambda: median_seconds(functools.partial(batch, action), seconds=0.1) / calls

    return in_turns({"ours": timer(ours), "peer": timer(peer)}, rounds=7).values()


def through_state_tensors(generator, increment):
    """What engines do for their sampling kernels: unpack the 16 bytes, add, and pack them again.

    A CPU generator has no offset to move. It does the same tensor work, and gets its state back.
    """
    state = generator.get_state()
    seed, offset = state[:16].view(torch.int64)
    moved = torch.tensor([seed, offset + (increment + 3) // 4 * 4]).view(torch.uint8)
    generator.set_state(moved if len(state) == 16 else state)
    return int(seed), int(offset)


def seeds():
    generator = rng.generator(0, device=DEVICE)
    peer = functools.partial(through_state_tensors, generator, 8)
    ours, theirs = race(functools.partial(rng.seed_and_offset, 8, generator), peer, 200)
    table(
        f"A seed and an offset for a kernel ({DEVICE})",
        ["seed_and_offset", "through state tensors", "ratio"],
        [[duration(ours), duration(theirs), faster(ours, theirs, 10)]],
    )


def writes():
    """Each case stores 1 MiB: 1024 rows of 1024 bytes."""
    cache = torch.zeros(4096, 1024, dtype=torch.uint8, device=DEVICE).view(E4M3)
    numbers = torch.randn(1024, 1024, device=DEVICE).bfloat16()
    raw = numbers.to(E4M3).view(torch.uint8)
    slots = torch.randperm(4096, device=DEVICE)[:1024]
    mask = torch.zeros(4096, dtype=torch.bool, device=DEVICE).index_fill_(0, slots, True)
    wide = torch.randn(1024, 2048, device=DEVICE).bfloat16()
    block_scales = torch.zeros(4096, 128, device=DEVICE).to(E4M3)
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=DEVICE)

    def plain_bytes(index):
        if isinstance(index, slice):  # whichever view is the faster one for this index
            cache.view(torch.uint8)[index] = raw
        else:
            cache[index] = raw.view(E4M3)

    def plain_fp8(index):
        cache[index] = numbers.clamp(-448, 448).to(E4M3)

    def plain_scaled(index):
        cache[index] = (numbers.float() / 0.5).clamp_(-448, 448).to(E4M3)

    def plain_nvfp4(index):
        blocks = wide.float().view(1024, -1, 16) / 0.5
        scales = (blocks.abs().amax(-1) / 6).clamp_(max=448).to(E4M3)
        scaled = (blocks / scales.float()[..., None]).view(1024, -1)
        codes = torch.bucketize(scaled.abs(), midpoints).byte() | scaled.signbit().byte() << 3
        cache[index] = (codes[:, 0::2] | codes[:, 1::2] << 4).view(E4M3)
        block_scales[index] = scales

    fp4 = cache.view(torch.float4_e2m1fn_x2)
    cases = [
        ("bytes into fp8", plain_bytes, cache, raw, {}),
        ("bf16 into fp8", plain_fp8, cache, numbers, {}),
        ("bf16 into fp8, scaled", plain_scaled, cache, numbers, {"scale": 0.5}),
        ("bf16 into nvfp4", plain_nvfp4, fp4, wide, {"scale": 0.5, "block_scales": block_scales}),
    ]
    rows = []
    for name, plain, target, values, options in cases:
        for kind, index in ("slice", slice(1024, 2048)), ("tensor", slots), ("mask", mask):
            guarded = functools.partial(write_cache, target, index, values, **options)
            ours, peer = race(guarded, functools.partial(plain, index), 20 if values is raw else 1)
            rows.append([name, kind, duration(ours), duration(peer), within(ours, peer, 1.2)])
    header = ["write", "index", "write_cache", "plain torch", "ratio"]
    table(f"Writing a 1 MiB block of a cache ({DEVICE}, one thread)", header, rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    seeds()
    writes()
