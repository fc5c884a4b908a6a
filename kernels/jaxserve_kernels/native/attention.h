// RoPE, the KV write, and ragged paged attention that reads the pages in place. `attention/paged.py` describes its
// arrays.
#pragma once

#include <cmath>

#include "attention_few.h"
#include "attention_many.h"
#include "threads.h"

namespace attention {

// Merges the partial results of one query and KV head into its output.
template <class T>
void merge(const Batch& batch, const WorkPlan& work, Index query, Index head, float* partials, T* output) {
  const Index dim = batch.dim;
  const Index last = work.last_partial[query];
  auto partial = [&](Index at) { return batch.partial_at(partials, at, head); };
  float weighted_values[kMaxDim];
  const float sink = batch.sinks ? batch.sinks[head * batch.group + query % batch.group] : kMaskValue;
  float max_score = sink;
  std::fill_n(weighted_values, dim, 0);
  for (Index at = last; at >= 0; at = work.previous_partial[at]) {
    max_score = std::max(max_score, partial(at)[dim]);
  }
  float weight_sum = batch.sinks ? std::exp(sink - max_score) : 0;
  for (Index at = last; at >= 0; at = work.previous_partial[at]) {
    float weight = std::exp(partial(at)[dim] - max_score);
    weight_sum += weight * partial(at)[dim + 1];
    for (Index d = 0; d < dim; ++d) {
      weighted_values[d] += weight * partial(at)[d];
    }
  }
  float scale = last < 0 ? 0 : batch.value_scale / weight_sum;
  T* to = output + batch.vector_index(query, head) * dim;
  for (Index d = 0; d < dim; ++d) {
    store(to + d, weighted_values[d] * scale);
  }
}

// Stores one token's rotated keys and its values.
template <class T, class Pool>
void write_token(const Batch& batch, Index token, Index position, const T* qkv, Pool* pool) {
  const Index dim = batch.dim;
  const Index row = std::upper_bound(batch.offsets, batch.offsets + batch.rows, token) - batch.offsets - 1;
  for (Index head = 0; head < batch.kv_heads; ++head) {
    const T* key = qkv + ((token * batch.kv_heads + head) * (batch.group + 2) + batch.group) * dim;
    T rotated[kMaxDim];
    batch.rotate(rotated, key, token);
    Pool* place = batch.key_at(pool, batch.pages(row), head, position);
    kv_pool::write(place, rotated, dim, batch.key_scale);
    kv_pool::write(place + batch.page_size * kv_pool::width<Pool>(dim), key + dim, dim, batch.value_scale);
  }
}

template <class T, class Pool>
void run(ThreadPool& threads, const Batch& batch, const T* qkv, Pool* pool, T* output) {
  const WorkPlan work(batch);
  const Index items = work.items.size();
  const Index tokens = batch.offsets[batch.rows];
  const Index numbers_per_token = batch.kv_heads * batch.group * batch.dim;
  static thread_local std::vector<float> scratch;
  float* partials = scratch_buffer(scratch, work.previous_partial.size() * batch.kv_heads * (batch.dim + 2));
  threads.run(tokens, tokens * batch.kv_heads * batch.dim * 16,
              [&](Index token, Index) { write_token(batch, token, work.positions[token], qkv, pool); });
  threads.run(items * batch.kv_heads, work.num_pairs * batch.kv_heads * batch.dim * 4, [&](Index task, Index) {
    // The ends of prompts take longest, so the items run from last to first.
    const WorkItem& item = work.items[items - 1 - task % items];
    constexpr decltype(&attend_few<T, Pool>) versions[] = {attend_many<1>, attend_many<2>, attend_many<3>};
    const bool is_few = item.num_queries <= kFewQueries && batch.dim % LANES == 0;
    const auto attend = is_few ? attend_few<T, Pool> : versions[(item.num_queries - 1) / LANES];
    attend(batch, work, item, task / items, qkv, pool, partials);
  });
  threads.run(tokens, tokens * numbers_per_token * 8, [&](Index token, Index) {
    for (Index head = 0; head < batch.kv_heads; ++head) {
      for (Index head_in_group = 0; head_in_group < batch.group; ++head_in_group) {
        merge(batch, work, token * batch.group + head_in_group, head, partials, output);
      }
    }
  });
  std::fill(output + tokens * numbers_per_token, output + batch.tokens * numbers_per_token, T{});
}

}  // namespace attention
