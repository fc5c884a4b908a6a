"""Estimates the memory that a GPU needs besides the weights and the KV cache."""

from collections.abc import Iterable

from jaxserve.config.settings import Config
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weight_format import ITEM_SIZES
from jaxserve.planning.limits import Limits
from jaxserve_kernels.quantised.weight_layout import PackedShape
from jaxserve_sharding.byte_sizes import GIB

GPU_HEADROOM = GIB // 2  # For the gaps between allocations, and for the scratch space of the compiler and libraries.


def uncounted_bytes(config: Config, model: ModelConfig, dtype: str, limits: Limits) -> int:
    """Returns what the compiler's count leaves out: headroom, hidden states between stages, and copies in flight."""
    pp = config.pipeline_parallel_size
    num_tokens = 0
    if pp > 1:
        num_tokens += (pp + 1) * limits.max_num_batched_tokens
    if pp > 1 and config.nnodes > 1:  # The receiving side of a transfer keeps a blank array for each bucket.
        num_tokens += sum(limits.token_buckets) // config.tensor_parallel_size
    return GPU_HEADROOM + num_tokens * _hidden_width(model) * ITEM_SIZES[dtype] + _copy_bytes(model, dtype, limits)


def _copy_bytes(model: ModelConfig, dtype: str, limits: Limits) -> int:
    """Returns what the copies to and from the host cache hold. A snapshot goes alone."""
    if not limits.pages_per_copy:
        return 0
    layout = limits.cache
    page_bytes = max(layout.page_bytes(stage, model.kv_format.dtype(dtype)) for stage in layout.num_arrays)
    state_bytes = max(map(layout.state_bytes, layout.states))
    return 2 * (limits.page_copies_in_flight * limits.pages_per_copy * page_bytes + state_bytes)


def draft_state_bytes(limits: Limits) -> int:
    """Returns the size of the drafter's recurrent states, if it has such layers."""
    layout = limits.cache.draft
    if layout is None:
        return 0
    return (limits.num_draft_states + 1) * sum(map(layout.state_bytes, layout.states))


def estimate_working_bytes(config: Config, model: ModelConfig, dtype: str, limits: Limits) -> int:
    """Stands in for the compiler's count where nothing is compiled. The factors are fitted to that count."""
    tp = config.tensor_parallel_size
    item_size = ITEM_SIZES[dtype]
    num_tokens = limits.max_num_batched_tokens
    local_vocab = 0 if model.spec.pooling else model.padded_vocab_size(tp) // tp

    hidden_states = num_tokens * _hidden_width(model) * item_size
    if model.spec.per_layer_embedding:
        hidden_states += num_tokens * model.spec.per_layer_embedding.projection.out_features * item_size
    page_tables = limits.cache.num_groups * limits.page_table_width
    slot_state = 4 * (limits.max_num_seqs + 1) * (2 * local_vocab + page_tables)
    activations = _activation_bytes(model, tp, num_tokens, item_size)
    logits = 4 * local_vocab * (4 * limits.max_sample_rows + limits.prompt_logprob_rows)
    counted = hidden_states + slot_state + activations + logits
    if model.draft:
        counted += _activation_bytes(model.draft, tp, num_tokens, item_size) + draft_state_bytes(limits)
        counted += 4 * local_vocab * 2 * limits.max_draft_rows
    return counted + uncounted_bytes(config, model, dtype, limits)


def _activation_bytes(model: ModelConfig, tp: int, num_tokens: int, item_size: int) -> int:
    largest_block = max(
        block.body.activation_bytes(tp, num_tokens, item_size, model.weight_format) for _, block in model.spec.blocks()
    )
    return largest_block + _largest_matrix(model.packed_shapes(tp)) * item_size


def _hidden_width(model: ModelConfig) -> int:
    """Returns the numbers that a forward pass leaves for each token: its hidden state, and an EAGLE head's features."""
    return model.spec.hidden_size * (1 + len(model.feature_layers))


def _largest_matrix(shapes: Iterable[PackedShape]) -> int:
    return max((shape.out * shape.columns for shape in shapes), default=0)
