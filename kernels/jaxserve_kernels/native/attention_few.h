// Attention for a work item with too few queries to fill the lanes, as in decode. The lanes run along a head's
// dimensions, and then along a block's keys. It is bound by memory, so it prefetches while it computes.
#pragma once

#include "attention_work.h"

namespace attention {

constexpr Index kFewQueries = LANES / 2;

// The online softmax of one query.
struct QueryState {
  Floats query[kMaxDim / LANES];
  Floats weighted_values[kMaxDim / LANES];
  Floats max_score;    // The same in every lane.
  Floats weight_sums;  // To be added up at the end.
  int32_t position;
};

// Scores a block of LANES keys from `first_key` on, of which `count` are real. Returns their weights.
INLINE Floats weigh_keys(QueryState& state, const Floats* keys, const Batch& batch, Index first_key, Index count) {
  const Index vectors = batch.dim / LANES;
  Floats products[LANES] = {};
  for (Index v = 0; v < vectors; ++v) {
    UNROLL for (int k = 0; k < LANES; ++k) {
      products[k] += state.query[v] * keys[k * vectors + v];
    }
  }
  Ints lane;
  UNROLL for (int k = 0; k < LANES; ++k) {
    lane[k] = k;
  }
  const Ints distance = state.position - int32_t(first_key) - lane;
  const int32_t window = batch.window ? batch.window : INT32_MAX;
  const Ints is_visible = (distance >= 0) & (distance < window) & (lane < int32_t(count));
  const Floats scores = is_visible ? sum_each(products) * (batch.scale * batch.key_scale) : Floats{} + kMaskValue;

  const Floats block_max = largest(scores);
  if (block_max[0] > state.max_score[0]) {
    const Floats rescale = exponential(state.max_score - block_max);
    state.max_score = block_max;
    state.weight_sums *= rescale;
    for (Index v = 0; v < vectors; ++v) {
      state.weighted_values[v] *= rescale;
    }
  }
  const Floats weights = is_visible ? exponential(scores - state.max_score) : Floats{};
  state.weight_sums += weights;
  return weights;
}

INLINE void add_values(QueryState& state, Floats weights, const Floats* values, Index vectors) {
  for (Index v = 0; v < vectors; ++v) {
    Floats sums[2] = {state.weighted_values[v]};  // With one, each addition would wait for the one before.
    UNROLL for (int k = 0; k < LANES; ++k) {
      sums[k % 2] += weights[k] * values[k * vectors + v];
    }
    state.weighted_values[v] = sums[0] + sums[1];
  }
}

// Computes the partial results of one item and KV head. The head size is a multiple of LANES.
template <class T, class Pool>
void attend_few(const Batch& batch, const WorkPlan& work, const WorkItem& item, Index head, const T* qkv,
                const Pool* pool, float* partials) {
  const Index dim = batch.dim;
  const Index vectors = dim / LANES;
  const Index width = kv_pool::width<Pool>(dim);
  const Index value_offset = batch.page_size * width;
  QueryState states[kFewQueries];
  for (Index i = 0; i < item.num_queries; ++i) {
    QueryState& state = states[i];
    T query[kMaxDim];
    batch.read_query(query, qkv, item.first_query + i, head);
    convert(reinterpret_cast<float*>(state.query), query, dim);
    std::fill_n(state.weighted_values, vectors, Floats{});
    state.max_score = Floats{} + kMaskValue;
    state.weight_sums = Floats{};
    state.position = work.positions[(item.first_query + i) / batch.group];
  }

  Floats keys[kMaxDim];  // [LANES, vectors]
  Floats values[kMaxDim];
  for (Index key = item.first_key, count; key < item.end_key; key += count) {
    // A block ends with its page, so that it is contiguous.
    count = std::min({Index{LANES}, item.end_key - key, batch.page_size - key % batch.page_size});
    const Pool* from = batch.key_at(pool, item.pages, head, key);
    kv_pool::read(reinterpret_cast<float*>(keys), from, count, dim);
    kv_pool::read(reinterpret_cast<float*>(values), from + value_offset, count, dim);
    std::fill(keys + count * vectors, keys + dim, Floats{});
    std::fill(values + count * vectors, values + dim, Floats{});

    const Pool* next = key + count < item.end_key ? batch.key_at(pool, item.pages, head, key + count) : from;
    for (Index i = 0, prefetched = 0; i < item.num_queries; ++i) {
      // Each query prefetches its share of the next block.
      for (; prefetched * item.num_queries < (i + 1) * LANES * width; prefetched += 64 / sizeof(Pool)) {
        __builtin_prefetch(next + prefetched, 0, 2);
        __builtin_prefetch(next + value_offset + prefetched, 0, 2);
      }
      add_values(states[i], weigh_keys(states[i], keys, batch, key, count), values, vectors);
    }
  }

  for (Index i = 0; i < item.num_queries; ++i) {
    float* partial = batch.partial_at(partials, item.first_partial + i, head);
    std::memcpy(partial, states[i].weighted_values, dim * sizeof(float));
    partial[dim] = states[i].max_score[0];
    partial[dim + 1] = sum_lanes(states[i].weight_sums);
  }
}

}  // namespace attention
