"""GPT-2 split over the ranks of a launch, which runs many sequences in one forward pass."""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import safeproc


class ShardedGPT2:
    """Each rank keeps its share of the attention heads and of the MLP."""

    def __init__(self, name):
        self.worker = worker = safeproc.current_worker()
        self.model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        self.heads = self.model.config.n_head // worker.world_size
        for block in self.model.transformer.h:
            # The fused matrix has all queries, then keys, then values. A shard needs some of each.
            for layer, parts in ((block.attn.c_attn, 3), (block.mlp.c_fc, 1)):
                for each in (layer.weight, layer.bias):
                    each.data = self.share(each.unflatten(-1, (parts, -1)), -1).flatten(-2)
                layer.nf = len(layer.bias)
            for layer in (block.attn.c_proj, block.mlp.c_proj):
                layer.weight.data = self.share(layer.weight, 0)
                layer.bias /= worker.world_size  # since the ranks' outputs are added up
        self.model.to(worker.device)

    def share(self, tensor, dim):
        return tensor.chunk(self.worker.world_size, dim)[self.worker.rank].clone()

    def total(self, tensor):
        if self.worker.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def next_logits(self, sequences):
        """Each has `tokens`, its prompt or one more token, and a `cache`, at first empty."""
        gpt, device = self.model.transformer, self.worker.device
        sizes = [len(each.tokens) for each in sequences]
        tokens, positions = [], []
        for each in sequences:
            seen = each.cache[0].shape[2] if each.cache else 0
            tokens += each.tokens
            positions += range(seen, seen + len(each.tokens))
        x = gpt.wte(torch.tensor(tokens, device=device))
        x = x + gpt.wpe(torch.tensor(positions, device=device))
        for layer, block in enumerate(gpt.h):
            fused = block.attn.c_attn(block.ln_1(x)).split(sizes)
            mixed = [self.attend(f, s.cache, layer) for f, s in zip(fused, sequences, strict=True)]
            x = x + self.total(block.attn.c_proj(torch.cat(mixed)))
            x = x + self.total(block.mlp(block.ln_2(x)))
        last = torch.stack([rows[-1] for rows in x.split(sizes)])
        return self.model.lm_head(gpt.ln_f(last))

    def attend(self, fused, cache, layer):
        parts = fused.unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3)
        is_prompt = layer not in cache
        cache[layer] = parts[1:] if is_prompt else torch.cat([cache[layer], parts[1:]], 2)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(parts[0], *cache[layer], is_causal=is_prompt).transpose(0, 1).flatten(1)
