// Describes the batch of one call to attention, and cuts it into work items for the threads.
#pragma once

#include <algorithm>

#include "kv_pool.h"

namespace attention {

// An item has at most this many queries, each in a lane of its own.
constexpr int kMaxVectors = 3;
constexpr int kMaxQueries = kMaxVectors * LANES;
constexpr int kMaxDim = 512;
// The long context of a few queries is split among the threads, within these limits.
constexpr Index kMinKeysPerSplit = 512;
constexpr Index kMaxSplits = 16;
constexpr Index kMinSharedPrefix = 64;  // Rows attend to a common prefix together if it has at least this many keys.
constexpr float kMaskValue = -1e30f;

struct Batch {
  Index tokens, kv_heads, group, dim, page_size, rows, table_width, window;  // A window of 0 is no limit.
  const int32_t *offsets, *lengths, *slots, *table;
  const float *cos, *sin;  // [tokens, dim / 2], or null without RoPE.
  const float* sinks;      // [kv_heads, group], or null.
  float scale;
  float key_scale, value_scale;  // They are 1 unless the pool is in fp8.

  const int32_t* pages(Index row) const { return table + slots[row] * table_width; }
  Index count(Index row) const { return offsets[row + 1] - offsets[row]; }
  // Returns the address in the pool of one head's key for this position. Its value lies `page_size` vectors further.
  template <class Pool>
  Pool* key_at(Pool* pool, const int32_t* pages, Index head, Index position) const {
    Index first_vector = (pages[position / page_size] * kv_heads + head) * 2 * page_size;
    return pool + (first_vector + position % page_size) * kv_pool::width<std::remove_const_t<Pool>>(dim);
  }
  // Applies this token's RoPE to a query or a key.
  template <class T>
  void rotate(T* to, const T* from, Index token) const {
    kv_pool::rotate(to, from, cos ? cos + token * dim / 2 : cos, sin + token * dim / 2, dim);
  }
  // Copies a query out of the array of queries, keys and values, and applies RoPE to it.
  template <class T>
  void read_query(T* to, const T* qkv, Index query, Index head) const {
    const Index token = query / group;
    rotate(to, qkv + ((token * kv_heads + head) * (group + 2) + query % group) * dim, token);
  }
  // Returns the address of one partial result for this KV head.
  float* partial_at(float* partials, Index partial, Index head) const {
    return partials + (partial * kv_heads + head) * (dim + 2);
  }
  // Returns the index of this query's vector in the array of outputs.
  Index vector_index(Index query, Index head) const {
    return (query / group * kv_heads + head) * group + query % group;
  }
};

// A run of queries against a run of keys. A query's index is token * group + its head's index in the group. For each
// query and KV head, the item writes a partial result: the weighted sum of values, the highest score and the sum of
// weights.
struct WorkItem {
  Index first_query;
  Index num_queries;
  Index first_key;
  Index end_key;
  Index first_partial;
  const int32_t* pages;
};

// The work items of one call.
struct WorkPlan {
  std::vector<WorkItem> items;
  std::vector<int32_t> positions;  // Each token's position in its sequence.
  // These form a linked list of the partial results of each query, which -1 ends.
  std::vector<Index> last_partial;
  std::vector<Index> previous_partial;
  Index num_pairs = 0;  // The number of (query, key) pairs, as a measure of cost.

  // Consecutive rows that begin with the same pages attend to those together, which fills the lanes and reads the
  // pages once.
  explicit WorkPlan(const Batch& batch) : positions(batch.tokens), last_partial(batch.tokens * batch.group, -1) {
    for (Index row = 0; row < batch.rows; ++row) {
      for (Index token = batch.offsets[row]; token < batch.offsets[row + 1]; ++token) {
        positions[token] = batch.lengths[row] - (batch.offsets[row + 1] - token);
      }
    }
    for (Index first = 0, end; first < batch.rows; first = end) {
      Index shared = 0;
      for (end = first + 1; end < batch.rows && !batch.window; ++end) {
        Index common = common_keys(batch, first, end);
        if (common < std::max(kMinSharedPrefix, shared / 2)) {
          break;
        }
        shared = shared ? std::min(shared, common) : common;
      }
      add(batch, batch.offsets[first], batch.offsets[end], 0, shared, batch.pages(first));
      for (Index row = first; row < end; ++row) {
        add(batch, batch.offsets[row], batch.offsets[row + 1], shared, batch.lengths[row], batch.pages(row));
      }
    }
  }

  // Returns how many already computed keys two rows have in the same pages.
  static Index common_keys(const Batch& batch, Index a, Index b) {
    Index max_pages = std::min(batch.lengths[a] - batch.count(a), batch.lengths[b] - batch.count(b)) / batch.page_size;
    return (std::mismatch(batch.pages(a), batch.pages(a) + max_pages, batch.pages(b)).first - batch.pages(a)) *
           batch.page_size;
  }

  // Adds the items in which these tokens attend to these keys.
  void add(const Batch& batch, Index token, Index end_token, Index key, Index end_key, const int32_t* pages) {
    Index begin = token * batch.group;
    Index end = end_token * batch.group;
    for (Index query = begin; query < end; query += kMaxQueries) {
      Index queries = std::min<Index>(kMaxQueries, end - query);
      Index from = key;
      Index to = key;
      for (Index index = query; index < query + queries; ++index) {
        to = std::max<Index>(to, positions[index / batch.group] + 1);
      }
      to = std::min(to, end_key);
      if (batch.window) {
        from = std::max(from, positions[query / batch.group] + 1 - batch.window);
      }
      Index num_splits =
          end - begin > kMaxQueries ? 1 : std::clamp<Index>((to - from) / kMinKeysPerSplit, 1, kMaxSplits);
      for (Index size = ceil_div(to - from, num_splits); from < to; from += size) {
        items.push_back({query, queries, from, std::min(to, from + size), Index(previous_partial.size()), pages});
        num_pairs += ceil_div(queries, LANES) * LANES * size;
        for (Index index = query; index < query + queries; ++index) {
          previous_partial.push_back(last_partial[index]);
          last_partial[index] = previous_partial.size() - 1;
        }
      }
    }
  }
};

}  // namespace attention
