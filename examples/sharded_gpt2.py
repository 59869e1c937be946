"""GPT-2 split over the ranks of a launch, which runs many sequences in one forward pass."""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import safeproc
from safeproc.broadcast import Shard

# The dimension that is cut, and its parts. The fused matrix has all queries, then all keys, then
# all values, and a rank needs some of each.
CUTS = {"c_attn.": (-1, 3), "c_fc.": (-1, 1), "c_proj.weight": (0, 1)}


class ShardedGPT2:
    """Each rank keeps its share of the attention heads and of the MLP.

    `shards` is the state dict with each share's place in the whole, for `receive_weights`.
    """

    def __init__(self, name):
        self.worker = worker = safeproc.current_worker()
        self.model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        self.heads = self.model.config.n_head // worker.world_size
        cuts = {}
        for key, tensor in self.model.named_parameters():
            if cut := next((cut for end, cut in CUTS.items() if end in key), None):
                cuts[key] = tensor.shape, *cut
                pieces = tensor.chunk(cut[1] * worker.world_size, cut[0])
                tensor.data = torch.cat(pieces[worker.rank :: worker.world_size], cut[0])
        self.shards = self.model.to(worker.device).state_dict()
        for key, cut in cuts.items():
            self.shards[key] = [*self.boxes(self.shards[key], *cut)]

    def boxes(self, share, shape, dim, parts):
        for part, box in enumerate(share.chunk(parts, dim)):
            offset = [0] * len(shape)
            offset[dim] = (part * self.worker.world_size + self.worker.rank) * box.size(dim)
            yield Shard(box, shape, offset)

    def columns(self, layer, x):
        return torch.addmm(layer.bias, x, layer.weight)

    def rows(self, layer, x):
        """Each rank has a part of the sum."""
        total = x @ layer.weight
        if self.worker.world_size > 1:
            dist.all_reduce(total)
        return total + layer.bias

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
            fused = self.columns(block.attn.c_attn, block.ln_1(x)).split(sizes)
            mixed = [self.attend(f, s.cache, layer) for f, s in zip(fused, sequences, strict=True)]
            x = x + self.rows(block.attn.c_proj, torch.cat(mixed))
            hidden = block.mlp.act(self.columns(block.mlp.c_fc, block.ln_2(x)))
            x = x + self.rows(block.mlp.c_proj, hidden)
        last = torch.stack([rows[-1] for rows in x.split(sizes)])
        return self.model.lm_head(gpt.ln_f(last))

    def attend(self, fused, cache, layer):
        parts = fused.unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3)
        is_prompt = layer not in cache
        cache[layer] = parts[1:] if is_prompt else torch.cat([cache[layer], parts[1:]], 2)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(parts[0], *cache[layer], is_causal=is_prompt).transpose(0, 1).flatten(1)
