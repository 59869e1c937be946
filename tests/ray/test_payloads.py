import warnings

import numpy as np
import pytest
import torch
from codec.kinds import UNQUANTIZED, all_bytes, assert_same

import safeproc
from safeproc.ray import pack

from probes import Probe


def fp8(size):
    return torch.arange(size).to(torch.uint8).view(torch.float8_e4m3fn)


def test_control_plain_ray_loses_fp8_and_lets_a_write_reach_the_store(ray):
    with pytest.raises(ray.exceptions.RaySystemError):
        ray.get(ray.put(fp8(4)))
    stored = ray.put(np.zeros(1 << 20))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # once in a process, torch says that it is read-only
        torch.from_numpy(ray.get(stored))[0] = 5
    assert ray.get(stored)[0] == 5


@pytest.mark.parametrize("size", [256, 1 << 20])
def test_what_is_packed_arrives_exact_and_private(ray, size):
    stored = ray.put(pack({"tensor": fp8(size), "array": np.zeros(size)}))
    for _ in range(2):
        got = ray.get(stored)
        assert got["tensor"].dtype == torch.float8_e4m3fn and not got["array"].any()
        assert torch.equal(got["tensor"].view(torch.uint8), fp8(size).view(torch.uint8))
        got["tensor"].view(torch.uint8).zero_()
        got["array"] += 1


def test_plain_actors_and_engines_take_packed_values_handles_and_references(ray, start_actor):
    class Plain:
        def flip(self, tensor):
            return pack(tensor.view(torch.uint8).flip(0).view(tensor.dtype))

    def ask(actor, reference):
        import ray

        return ray.get(actor.flip.remote(pack(ray.get(reference))))

    actor, reference = start_actor(Plain), ray.put(pack(fp8(3)))
    with safeproc.launch(Probe, runtime="ray") as engines:
        result = engines[0].call("run", ask, actor, reference)
    assert result.dtype == torch.float8_e4m3fn and result.view(torch.uint8).tolist() == [2, 1, 0]


def test_an_actor_with_the_mixin_returns_every_dtype_with_no_pack(ray_cluster):
    class Source:
        def give(self):
            return {dtype: all_bytes(dtype)[::3] for dtype in UNQUANTIZED}

    safe = ray_cluster.remote(type("Safe", (safeproc.ray.SafeActorMixin, Source), {})).remote()
    assert_same(ray_cluster.get(safe.give.remote()), Source().give())
    ray_cluster.kill(safe)
