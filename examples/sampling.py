"""The decoding loop that the examples share."""

import inspect

import torch


def end_tokens(model):
    ends = model.generation_config.eos_token_id
    return ends if isinstance(ends, list) else [ends]


def next_token(logits, generator, temperature):
    """A temperature of 0 takes the likeliest."""
    if temperature == 0:
        return logits.argmax().item()
    scaled = (logits.float() - logits.max().float()) / max(temperature, 1e-6)
    return torch.multinomial(scaled.softmax(-1), 1, generator=generator).item()


@torch.no_grad()
def sample(model, prompt_ids, generator, max_tokens, temperature=1.0):
    """Yield token ids until the text ends."""
    tokens, cache = torch.tensor([prompt_ids], device=model.device), None
    # transformers renamed this in a release that Python 3.10 cannot install.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for _ in range(max_tokens):
        output = model(tokens, use_cache=True, **{name: cache})
        token, cache = (
            next_token(output.logits[0, -1], generator, temperature),
            getattr(output, name),
        )
        if token in end_tokens(model):
            return
        yield token
        tokens = torch.tensor([[token]], device=model.device)
