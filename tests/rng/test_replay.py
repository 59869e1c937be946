"""Activation checkpointing runs a function again, and rewinds only the default generators."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safeproc import rng
from safeproc.rng import _replay


def by_using(stream):
    with rng.using(stream):
        return torch.rand(8)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, stream):
        return torch.tensor(rng.seed_and_offset(4, stream)[0] % 1000)


DRAWS = [by_using, Kernel.apply, lambda stream: rng.seed_and_offset_tensors(stream)[0] % 1000]
pytestmark = pytest.mark.parametrize("reentrant", [False, True])


def gradient_is_right(noise, reentrant):
    x = torch.ones(8, requires_grad=True)
    y = checkpoint(lambda x: x * noise(), x, use_reentrant=reentrant)
    y.sum().backward()
    return x.grad.equal(y.detach())


def test_torch_itself_is_silently_wrong_with_another_generator(reentrant):
    stream = rng.generator(0)
    assert not gradient_is_right(lambda: torch.rand(8, generator=stream), reentrant)


@pytest.mark.parametrize("draw", DRAWS)
def test_a_generator_that_has_moved_on_is_refused(draw, reentrant, request):
    stream = rng.generator(0, request.node.name)
    with pytest.raises(RuntimeError, match="cannot rewind the generator"):
        gradient_is_right(lambda: draw(stream), reentrant)


@pytest.mark.parametrize("draw", DRAWS)
def test_an_earlier_pass_over_the_same_stream_hides_nothing(draw, reentrant):
    earlier, stream = rng.generator(4), rng.generator(4)
    for _ in range(3):
        draw(earlier), torch.rand(1, generator=earlier)
    with pytest.raises(RuntimeError, match="cannot rewind the generator"):
        gradient_is_right(lambda: draw(stream) + torch.rand(1, generator=stream), reentrant)


def test_a_block_that_draws_nothing_neither_fails_nor_hides(reentrant):
    stream = rng.generator(5)

    def idle():
        with rng.using(stream):
            return torch.ones(8)

    assert gradient_is_right(idle, reentrant)
    with pytest.raises(RuntimeError, match="cannot rewind the generator"):
        gradient_is_right(lambda: by_using(stream) * idle(), reentrant)


def test_old_draws_are_forgotten(reentrant, monkeypatch):
    monkeypatch.setattr(_replay, "_KEPT_DRAWS", 4)
    for request in range(20):
        assert gradient_is_right(lambda n=request: by_using(rng.generator(6, n)), reentrant)
    assert len(_replay._streams) <= 9


@pytest.mark.parametrize("draw", DRAWS)
def test_the_ways_that_repeat(draw, reentrant):
    assert gradient_is_right(lambda: draw(rng.generator(1, "layer")), reentrant)
    assert gradient_is_right(lambda: draw(torch.default_generator), reentrant)
    with rng.using(rng.generator(2)) as active:
        assert gradient_is_right(lambda: draw(active), reentrant)


def test_a_hook_may_draw_during_backward(reentrant):
    stream, x = rng.generator(3), torch.ones(8, requires_grad=True)

    def layer(x):
        if (y := x * x).requires_grad:
            y.register_hook(lambda _: by_using(stream))
        return y

    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    assert x.grad.equal(2 * by_using(rng.generator(3)))
