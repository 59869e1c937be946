"""Real transformers containers, in a fresh interpreter to keep its threads out of this one."""

import importlib.util

import pytest

from harness import run_script

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)


@pytest.mark.slow
def test_processor_and_model_outputs_are_walked():
    run_script("""
        import torch
        from transformers.feature_extraction_utils import BatchFeature
        from transformers.tokenization_utils_base import BatchEncoding
        from transformers.utils import ModelOutput
        from dataclasses import dataclass
        from safeproc.tensors import cast_floating

        images = BatchFeature({"pixels": [torch.ones(2), [torch.ones(3)]], "sizes": [0.5, 2]})
        batch = BatchEncoding(
            {"images": images, "ids": torch.tensor([7]), "mask": torch.tensor([True]), "text": "a"},
            n_sequences=1,
        )
        assert not isinstance(images, dict)
        cast = cast_floating(batch, torch.bfloat16)
        assert (type(cast), type(cast.images), cast.n_sequences) == (BatchEncoding, BatchFeature, 1)
        assert cast.images.pixels[0].dtype == cast.images.pixels[1][0].dtype == torch.bfloat16
        assert all(cast[key] is batch[key] for key in ("ids", "mask", "text"))
        assert cast.images.sizes == [0.5, 2]
        assert batch.images is images
        assert images.pixels[0].dtype == images.pixels[1][0].dtype == torch.float32
        moved = cast_floating(batch, torch.bfloat16, device="meta")
        assert moved.ids.is_meta and moved.images.pixels[1][0].is_meta

        @dataclass
        class Output(ModelOutput):
            loss: torch.Tensor = None
            absent: torch.Tensor = None
            logits: torch.Tensor = None

        output = cast_floating(Output(torch.ones(()), None, torch.ones(2)), "half", exclude="loss")
        assert type(output) is Output and list(output) == ["loss", "logits"]
        assert output.logits is output["logits"] is output[1]
        assert (output.loss.dtype, output.logits.dtype) == (torch.float32, torch.float16)
    """)


@pytest.mark.model
@pytest.mark.timeout(600)
def test_a_processors_output_reaches_a_bf16_model_in_a_forked_engine():
    source = """
        import os, signal
        import numpy, torch
        from PIL import Image
        from transformers import AutoModel, BitImageProcessorPil
        import safeproc
        from safeproc.tensors import cast_floating, to_numpy

        name = "facebook/dinov2-small"
        processor = BitImageProcessorPil.from_pretrained(name)
        model = AutoModel.from_pretrained(name, dtype=torch.bfloat16).eval().requires_grad_(False)
        pixels = numpy.random.default_rng(0).integers(0, 256, (240, 320, 3), dtype=numpy.uint8)
        batch = processor(images=Image.fromarray(pixels), return_tensors="pt")
        torch.set_num_threads(2)

        def embed(batch):
            # Some releases cast the pixels inside this model, so its first layer is run bare too.
            patches = model.embeddings.patch_embeddings.projection(batch["pixel_values"])
            return to_numpy(patches), to_numpy(model(**batch).pooler_output)

        def dict_walk(tree):
            if isinstance(tree, dict):
                return {key: dict_walk(value) for key, value in tree.items()}
            return tree.bfloat16() if isinstance(tree, torch.Tensor) else tree

        try:
            embed(dict_walk(batch))
        except RuntimeError as error:
            assert "Input type (float) and bias type (c10::BFloat16)" in str(error), error
        else:
            raise AssertionError("float32 pixels went into a bf16 layer")
        expected = embed(cast_floating(batch, torch.bfloat16))

        if not (pid := os.fork()):
            signal.alarm(1)
            cast_floating(batch, torch.bfloat16)
            os._exit(0)
        plain_fork = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        class Engine:
            def embed(self, batch):
                return torch.get_num_threads(), embed(cast_floating(batch, torch.bfloat16))

        with safeproc.launch(Engine, world_size=1, threads=2, start_method="fork") as engines:
            threads, arrays = engines[0].options(timeout=100).call("embed", batch)
        assert threads == 2
        for array, reference in zip(arrays, expected, strict=True):
            assert numpy.isfinite(array).all()
            numpy.testing.assert_array_equal(array, reference)
        if plain_fork != -signal.SIGALRM:
            assert "libgomp" not in open("/proc/self/maps").read(), "the plain fork did not hang"
    """
    run_script(source, timeout=590)
