"""The kernels of greedy decoding, under the names and argument orders of `vllm._cpu_ops`.

A batch is a run of tokens. `starts` says where each request's part begins, and `rows` which row of
the runner's tables the request has.
"""

import torch
import torch.nn.functional as F

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "cpu_attention_with_kv_cache",
    "cpu_attn_get_scheduler_metadata",
    "cpu_attn_reshape_and_cache",
    "gather_block_table_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _lengths(rows, starts):
    return starts[: len(rows) + 1].diff().long()


def _each_token(rows, starts):
    """Its request's row, and its place in that request's part."""
    request = torch.repeat_interleave(_lengths(rows, starts))
    return rows[request].long(), torch.arange(len(request)) - starts[request]


def prepare_prefill_inputs_cpu(ids, next_ids, rows, starts, history, prompt_length, computed):
    row, place = _each_token(rows, starts)
    in_prompt = (computed[row] < prompt_length[row]).nonzero().flatten()
    ids[in_prompt] = history[row, computed[row] + place][in_prompt].to(ids.dtype)
    for row, length in zip(rows.tolist(), _lengths(rows, starts).tolist(), strict=True):
        if computed[row] < prompt_length[row]:
            after = computed[row] + length
            next_ids[..., row] = history[row, after] if after < prompt_length[row] else 0


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, sequence_lengths):
    row, place = _each_token(rows, starts)
    positions[: len(row)] = computed[row] + place
    sequence_lengths.zero_()[: len(rows)] = computed[rows] + _lengths(rows, starts)


def combine_sampled_and_draft_tokens_cpu(ids, rows, sampled, starts, lengths, prompt_length, *_):
    last = starts[1:][: len(rows)].long() - 1
    decoding = lengths[: len(rows)] > prompt_length[rows]
    ids[last[decoding]] = sampled[rows[decoding]].flatten().to(ids.dtype)
    return last


def post_update_cpu(rows, computed, latest, _, sampled, counts, rejected, starts, history, total):
    advance = -rejected[: len(rows)] + (0 if starts is None else _lengths(rows, starts))
    live = rows >= 0
    computed[rows[live]] += advance[live].to(computed.dtype)
    grown = live & (counts[: len(rows)] > 0)
    row, token = rows[grown].long(), sampled[: len(rows)][grown, 0]
    latest.view(-1)[row] = token.to(latest.dtype)
    history[row, total[row].long()] = token.to(history.dtype)
    total[row] += 1


def gather_block_table_cpu(table, gathered, rows, *_):
    gathered[: len(rows)] = table[rows]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots[:] = padding
    if enabled:
        row = _each_token(rows, starts)[0]
        position = positions[: len(row)]
        slots[: len(row)] = table[row, position // block_size] * block_size + position % block_size


def gumbel_sample_cpu(logits, rows, temperature, *_):
    if temperature[rows].count_nonzero():
        raise NotImplementedError("this platform needs temperature=0")
    return logits.argmax(dim=-1)


def cpu_attn_get_scheduler_metadata(**_):
    """The attention below needs no plan."""


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    """A cache has the dimensions block, head, place and feature."""
    real = torch.where(slots >= 0)[0]
    block, place = slots[real] // keys.size(2), slots[real] % keys.size(2)
    keys[block, :, place], values[block, :, place] = key[real], value[real]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    bounds, block_size = query_start_loc.tolist(), key_cache.size(2)
    for request, length in enumerate(seq_lens.tolist()):
        part, known = slice(*bounds[request : request + 2]), torch.arange(length)
        where = block_table[request, known // block_size], slice(None), known % block_size
        heads_first = (x.movedim(1, 0) for x in (query[part], key_cache[where], value_cache[where]))
        visible = known <= known[length - len(query[part]) :, None]
        attended = F.scaled_dot_product_attention(*heads_first, visible, scale=scale)
        output[part] = attended.movedim(0, 1)
