"""The limits of a step and of the KV cache, and the buckets: the padded sizes that programs are compiled for."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxserve.models.pooling import PoolingMode
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve_kernels.attention.tuning import DECODE_ONLY_TOKENS
from jaxserve_sharding.padding import ceil_div

# Beyond this many sampled rows, checking a draft token costs about as much as generating the token would.
_MAX_SAMPLE_ROWS_WITH_DRAFTS = 64

_SMALLEST_FILL_BUCKET = 64

# Snapshots and drafts cut the rows of a step into at most this many more segments than there are rows.
MAX_EXTRA_SEGMENTS = 128

# On a GPU, a step of up to about this many tokens takes no longer than reading the weights does.
_FREE_TOKENS = 256
# Padding below this share of a step is cheaper than making a prompt wait one more step for its first token.
_ACCEPTABLE_PADDING = 1 / 16
# At most this share of a step's prompt tokens is put off. Otherwise a prompt would crawl beside 255 decodes.
_MOST_DEFERRED = 1 / 3


@dataclass(frozen=True)
class Limits:
    max_num_batched_tokens: int  # The token budget of a step.
    max_num_seqs: int  # The number of slots. Each running request has one.
    num_pages: int
    max_model_len: int
    cache: CacheLayout
    gpu: bool = False
    max_logprobs: int = 20
    max_drafts: int = 0  # For one request in one step.
    num_states: int = 0  # The size of the pool of recurrent states, if the model has such layers.
    pages_per_copy: int = 0  # To or from the host cache, if there is one.
    processed_logprobs: bool = False  # Logprobs are those that tokens are sampled from, and not the model's own.
    pooling: PoolingMode | None = None  # With this, every request is for an embedding, and nothing is sampled.

    @property
    def page_size(self) -> int:
        return self.cache.page_size

    @property
    def kv_cache_tokens(self) -> int:
        return self.cache.num_tokens(self.num_pages)

    @property
    def page_table_width(self) -> int:
        return ceil_div(self.max_model_len, self.page_size)

    @property
    def max_sample_rows(self) -> int:
        """Draft tokens get only the rows that requests leave free, so they cost no memory on a GPU."""
        with_drafts = min(self.max_num_seqs * (1 + self.max_drafts), _MAX_SAMPLE_ROWS_WITH_DRAFTS)
        return min(self.max_num_batched_tokens, max(self.max_num_seqs, with_drafts))

    @property
    def num_recent_tokens(self) -> int:
        """How many of a request's latest tokens the device keeps: a row, the token after it, and the next drafts."""
        return 2 * self.max_drafts + 2 if self.max_drafts else 1

    @property
    def max_draft_rows(self) -> int:
        """The most requests that a drafter drafts for at once. With more, no step could check a draft for each."""
        return min(self.max_num_seqs, self.max_sample_rows // 2)

    @property
    def num_draft_states(self) -> int:
        """A drafter with recurrent layers has a state for each slot, and one to draft with for each of those rows."""
        return self.max_num_seqs + self.max_draft_rows

    @property
    def page_copies_in_flight(self) -> int:
        """The most on their way to the host cache, and the most on their way back. Each holds a device's memory."""
        return 8 if self.gpu else 32

    @property
    def prompt_logprob_rows(self) -> int:
        """The number of prompt tokens whose logits exist at once."""
        return min(256 if self.gpu else 64, self.token_buckets[-1])

    @cached_property
    def token_buckets(self) -> list[int]:
        return self._buckets(self.max_num_batched_tokens)

    @cached_property
    def sample_buckets(self) -> list[int]:
        return self._buckets(self.max_sample_rows)

    @cached_property
    def draft_buckets(self) -> list[int]:
        """The numbers of requests that the drafter's loop is compiled for."""
        return self._buckets(self.max_draft_rows) if self.cache.draft else []

    @cached_property
    def fill_buckets(self) -> list[int]:
        """The numbers of tokens whose KV the drafter computes at once. It is small, so its padding costs little."""
        if not self.cache.draft:
            return []
        *smaller, largest = self.token_buckets
        return [*(size for size in smaller if size >= _SMALLEST_FILL_BUCKET and size.bit_count() == 1), largest]

    def concurrency(self, length: int) -> float:
        """Returns how many requests of this length the KV cache holds, and the pool of recurrent states too."""
        in_pages = self.cache.concurrency(self.num_pages, length, self.max_num_batched_tokens)
        return min(in_pages, self.num_states) if self.num_states else in_pages

    def max_rows(self, num_tokens: int) -> int:
        """Returns the most requests that a step of this many tokens can have."""
        return min(num_tokens, self.max_num_seqs)

    def max_page_updates(self, num_tokens: int) -> int:
        """Returns the most pages that a step of this many tokens can add to the page tables of running requests."""
        pages_per_row = 2 if self.cache.draft else 1  # A drafter writes past the row's end.
        return self.cache.num_groups * (pages_per_row * self.max_rows(num_tokens) + num_tokens // self.page_size)

    def max_segments(self, num_tokens: int) -> int:
        """Returns the most recurrent states that a step of this many tokens can store."""
        return min(num_tokens, self.max_num_seqs + MAX_EXTRA_SEGMENTS) if self.num_states else 0

    def token_bucket(self, num_tokens: int, num_rows: int) -> int:
        """Returns the size that a step is padded to.

        On a GPU, the smallest buckets have no prefill kernel, and read a prompt's context many times. So a step with
        more than a few tokens of prompts takes a larger one. That costs little, because the matmuls of so few rows are
        bound by memory.
        """
        buckets = self.token_buckets
        has_prompt = num_tokens > num_rows * (1 + self.max_drafts)
        if self.gpu and has_prompt and num_tokens > buckets[0]:
            num_tokens = min(max(num_tokens, DECODE_ONLY_TOKENS + 1), buckets[-1])
        return bucket(buckets, num_tokens)

    def step_budget(self, num_decodes: int, num_prompt_tokens: int) -> int:
        """Returns the token budget of a step that has this much to compute.

        A step is padded to its bucket, so 513 tokens would cost as much as 768. On a GPU the budget ends at the edge of
        a bucket if that saves time, and the last prompt goes on in the next step. The CPU's matmul skips padding.
        """
        num_tokens = num_decodes + num_prompt_tokens
        if not self.gpu or not _FREE_TOKENS < num_tokens < self.max_num_batched_tokens:
            return self.max_num_batched_tokens
        padded = bucket(self.token_buckets, num_tokens)
        edge = self.token_buckets[bisect_right(self.token_buckets, num_tokens) - 1]
        if padded - num_tokens <= _ACCEPTABLE_PADDING * padded:
            return self.max_num_batched_tokens
        if num_tokens - edge > _MOST_DEFERRED * num_prompt_tokens:
            return self.max_num_batched_tokens
        if not num_decodes:  # Then the rest of the prompt needs a step that would not be run otherwise.
            second_step = max(bucket(self.token_buckets, num_tokens - edge), _FREE_TOKENS)
            if edge + second_step >= padded:
                return self.max_num_batched_tokens
        return edge

    def _buckets(self, largest: int) -> list[int]:
        """A few rows cost as much as one, since the weights must be read anyway. More rows pay for their padding.

        The smallest bucket is two, because one row takes a path that is ten times slower on a CPU with jax 0.10.
        """
        powers_of_two = [2**power for power in range(4, 31)]
        sizes = [2, *powers_of_two]
        if self.gpu:
            sizes = [8, *powers_of_two, *(3 * size for size in powers_of_two)]
        smaller = sorted(size for size in sizes if size < largest)
        return [*smaller, max(largest, 2)]


def bucket(buckets: Sequence[int], count: int) -> int:
    """Returns the smallest bucket that holds `count`."""
    return buckets[bisect_left(buckets, count)]
