"""The decoding loop that the examples share."""

import inspect

import torch


@torch.no_grad()
def sample(model, prompt_ids, generator, max_tokens, temperature=1.0):
    """Yield token ids until the text ends. A temperature of 0 takes the likeliest each time."""
    ends = torch.tensor(model.generation_config.eos_token_id or []).reshape(-1).tolist()
    tokens, cache = torch.tensor([prompt_ids], device=model.device), None
    # transformers renamed this in a release that Python 3.10 cannot install.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for _ in range(max_tokens):
        output = model(tokens, use_cache=True, **{name: cache})
        logits, cache = output.logits[:, -1].float(), getattr(output, name)
        if temperature == 0:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            scaled = (logits - logits.max()) / max(temperature, 1e-6)
            tokens = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
        if tokens.item() in ends:
            return
        yield tokens.item()
