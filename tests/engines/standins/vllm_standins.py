"""Stands in for vLLM's CPU kernels, which its published wheel lacks, with plain PyTorch.

The scheduler, the caches, the models and the loaders stay vLLM's own. With STANDIN_REPACK set, the experts' weights are
repacked in place as real kernels want them, by reversing each row.
"""

import os

import torch
from torch.nn import functional

libraries = []


def repacked(weight, isa=None):
    return weight.flip(-1) if os.getenv("STANDIN_REPACK") else weight


def write_cache(key, value, key_cache, value_cache, slots, *args, **kwargs):
    block_size = key_cache.shape[2]
    tokens = (slots[: len(key)] >= 0).nonzero().flatten()
    blocks, places = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[blocks, :, places] = key[tokens]
    value_cache[blocks, :, places] = value[tokens]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"] and options["alibi_slopes"] is None and options["s_aux"] is None and not options["softcap"]
    starts, window = query_start_loc.tolist(), options["sliding_window"]
    for sequence, length in enumerate(seq_lens.tolist()):
        first, end = starts[sequence], starts[sequence + 1]
        if first == end:
            continue
        blocks = block_table[sequence, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < window) if window > 0 else distance >= 0
        queries = query[first:end].transpose(0, 1).float()
        result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        output[first:end] = result.transpose(0, 1)


def run_experts(
    out, hidden, gate_up, down, gate_up_bias, down_bias, shares, chosen, activation, isa, skip_weighted=False
):
    assert activation == "silu" and gate_up_bias is None and down_bias is None and not skip_weighted
    gate_up, down = repacked(gate_up), repacked(down)
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, slots = (chosen == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(hidden[tokens], gate_up[expert]).chunk(2, -1)
        result = functional.linear(functional.silu(gate) * up, down[expert]).float()
        total.index_add_(0, tokens, result * shares[tokens, slots, None])
    out.copy_(total)


def quantize(out, values, scale, group=None):
    out.copy_((values.float() / scale).clamp(-448, 448))


def use_plain_fp8_kernel():
    from vllm.model_executor.kernels import linear

    class DecodingKernel(linear.Fp8BlockLinearKernel):
        """Keeps the codes as vLLM's Triton kernel does, since it inherits the same processing after a load."""

        apply_input_quant = False

        @classmethod
        def is_supported(cls, compute_capability=None):
            return True, None

        def apply_block_scaled_mm(self, A, B, As, Bs):
            scales = Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)[: B.shape[0], : B.shape[1]]
            return functional.linear(A.float(), B.float() * scales)

    linear._POSSIBLE_FP8_BLOCK_KERNELS[linear.PlatformEnum.CPU] = [DecodingKernel]


def register():
    if libraries:
        return
    library = torch.library.Library("_C", "FRAGMENT")
    libraries.append(library)
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    for name in ("silu_and_mul", "gelu_new"):  # Constructors look these up, and nothing calls them.
        library.define(f"{name}(Tensor(a!) out, Tensor x) -> ()")
    library.define("static_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor scale, int[]? group=None) -> ()")
    library.impl("static_scaled_fp8_quant", quantize, "CPU")

    from vllm import _cpu_ops
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_prepack_moe_weight = repacked
    _cpu_ops.cpu_fused_moe = run_experts
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    use_plain_fp8_kernel()
