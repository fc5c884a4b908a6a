// RoPE, the KV write, and ragged paged attention that reads the pages in place.
// `attention/paged.py` describes its arrays.
#pragma once

#include <cmath>

#include "kv_pool.h"
#include "threads.h"

namespace attention {

// Each query has a lane of its own, so a softmax needs no sum across lanes, and no query's NaN reaches another.
constexpr int kMaxVectors = 3;
constexpr int kMaxQueries = kMaxVectors * LANES;
constexpr int kBlock = 32;  // The number of keys that are converted and scored at once.
constexpr int kMaxDim = 256;
// The long context of a few queries is split among the threads, within these limits.
constexpr Index kMinKeysPerSplit = 512;
constexpr Index kMaxSplits = 16;
constexpr Index kMinSharedPrefix = 64;  // Rows attend to a common prefix together if it has at least this many keys.
constexpr float kMaskValue = -1e30f;

struct Batch {
  Index tokens, kv_heads, group, dim, page_size, rows, table_width, window;  // A window of 0 is no limit.
  const int32_t *offsets, *lengths, *slots, *table;
  const float *cos, *sin;  // [tokens, dim / 2], or null without RoPE.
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

// Copies up to a block of one head's keys or values, as float32 or as they are, and prefetches the next block.
template <class To, class Pool>
INLINE void read_block(To* to, const Pool* keys_or_values, const Batch& batch, const WorkItem& item, Index head,
                       Index key, Index count) {
  for (Index at = key, end = std::min(item.end_key, key + count + kBlock), num_tokens; at < end; at += num_tokens) {
    const Pool* from = batch.key_at(keys_or_values, item.pages, head, at);
    num_tokens = std::min(batch.page_size - at % batch.page_size, (at < key + count ? key + count : end) - at);
    if (at >= key + count) {
      for (Index i = 0; i < num_tokens * kv_pool::width<Pool>(batch.dim); i += 64 / sizeof(Pool)) {
        __builtin_prefetch(from + i, 0, 2);
      }
    } else {
      kv_pool::read(to, from, num_tokens, batch.dim);
      to += num_tokens * batch.dim;
    }
  }
}

// Packs the weights of each two neighbouring keys into one pair of bfloat16, and their values too.
template <int Vectors>
INLINE void pair_up(Floats (*weights)[Vectors], float* paired, Bfloat16* values, Index count, Index dim) {
  std::fill_n(values + count * dim, count % 2 * dim, Bfloat16{});
  for (Index k = 0; k < count; k += 2) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Words second = k + 1 < count ? Words(weights[k + 1][v]) : Words{};
      weights[k / 2][v] = Floats(Words(weights[k][v]) >> 16 | second);
    }
    for (Index d = 0; d < dim; ++d) {
      paired[k / 2 * dim + d] =
          bit_cast<float>(values[k * dim + d].bits | uint32_t{values[(k + 1) * dim + d].bits} << 16);
    }
  }
}

// Computes the partial results of one item and KV head, with an online softmax over blocks of keys.
template <int Vectors, class T, class Pool>
void attend_item(const Batch& batch, const WorkPlan& work, const WorkItem& item, Index head, const T* qkv,
                 const Pool* pool, float* partials) {
  constexpr int kTile = Vectors == 1 || LANES == 16 ? 8 : 4;
  constexpr bool kPairs = kPaired<T>;
  const Index dim = batch.dim;
  const Index depth = kPairs ? dim / 2 : dim;
  const Pool* values = pool + batch.page_size * kv_pool::width<Pool>(dim);
  Floats queries[kMaxDim][Vectors];
  Floats weighted_values[kMaxDim][Vectors];
  Floats scores[kBlock][Vectors];
  Floats max_score[Vectors];
  Floats weight_sum[Vectors];
  Ints position[Vectors] = {};
  alignas(64) float float_block[kBlock * kMaxDim];
  alignas(64) Bfloat16 bfloat16_block[kPairs ? kBlock * kMaxDim : 1];

  std::memset(queries, 0, depth * sizeof *queries);
  std::memset(weighted_values, 0, dim * sizeof *weighted_values);
  UNROLL for (int v = 0; v < Vectors; ++v) {
    max_score[v] = Floats{} + kMaskValue;
    weight_sum[v] = Floats{};
  }
  const float scale = batch.scale * batch.key_scale;
  Index min_position = item.end_key;
  for (Index i = 0; i < item.num_queries; ++i) {
    const Index token = (item.first_query + i) / batch.group;
    const Index head_in_group = (item.first_query + i) % batch.group;
    T query[kMaxDim];
    batch.rotate(query, qkv + ((token * batch.kv_heads + head) * (batch.group + 2) + head_in_group) * dim, token);
    for (Index d = 0; d < depth; ++d) {
      queries[d][i / LANES][i % LANES] = kPairs ? load<float>(query + 2 * d) : to_float(query[d]);
    }
    position[i / LANES][i % LANES] = work.positions[token];
    min_position = std::min<Index>(min_position, position[i / LANES][i % LANES]);
  }

  for (Index key = item.first_key; key < item.end_key; key += kBlock) {
    Index count = std::min<Index>(kBlock, item.end_key - key);
    if constexpr (kPairs) {
      read_block(bfloat16_block, pool, batch, item, head, key, count);
    } else {
      read_block(float_block, pool, batch, item, head, key, count);
    }
    float* block = kPairs ? reinterpret_cast<float*>(bfloat16_block) : float_block;
    std::memset(block + count * depth, 0, (ceil_div(count, kTile) * kTile - count) * depth * sizeof(float));
    for (Index first = 0; first < count; first += kTile) {
      Floats sums[kTile][Vectors] = {};
      multiply<kPairs>(sums, block + first * depth, depth, 1, queries, depth);
      UNROLL for (int i = 0; i < kTile; ++i) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          scores[first + i][v] = sums[i][v] * scale;
        }
      }
    }

    Floats rescale[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      for (Index k = 0; (batch.window || key + count - 1 > min_position) && k < count; ++k) {
        Ints distance = position[v] - int32_t(key + k);
        Ints is_visible = (distance >= 0) & (distance < int32_t(batch.window ? batch.window : INT32_MAX));
        scores[k][v] = is_visible ? scores[k][v] : Floats{} + kMaskValue;
      }
      Floats new_max = max_score[v];
      Floats sum{};
      for (Index k = 0; k < count; ++k) {
        new_max = scores[k][v] > new_max ? scores[k][v] : new_max;
      }
      for (Index k = 0; k < count; ++k) {
        Floats weight = exponential(scores[k][v] - new_max);
        // Weights are rounded to bfloat16 before they are summed, so that the output is still a true mean.
        // NaN stays NaN in the sum.
        scores[k][v] = kPairs ? Floats((Words(weight) + 0x8000) & 0xffff0000) : weight;
        sum += kPairs ? scores[k][v] + weight * 0 : weight;
      }
      rescale[v] = exponential(max_score[v] - new_max);
      max_score[v] = new_max;
      weight_sum[v] = weight_sum[v] * rescale[v] + sum;
    }

    if constexpr (kPairs) {
      read_block(bfloat16_block, values, batch, item, head, key, count);
      pair_up(scores, float_block, bfloat16_block, count, dim);
    } else {
      read_block(float_block, values, batch, item, head, key, count);
    }
    for (Index d = 0; d < dim; d += kTile) {
      Floats sums[kTile][Vectors];
      UNROLL for (int i = 0; i < kTile; ++i) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[i][v] = weighted_values[d + i][v] * rescale[v];
        }
      }
      multiply<kPairs>(sums, float_block + d, 1, dim, scores, kPairs ? ceil_div(count, 2) : count);
      UNROLL for (int i = 0; i < kTile; ++i) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          weighted_values[d + i][v] = sums[i][v];
        }
      }
    }
  }

  for (Index i = 0; i < item.num_queries; ++i) {
    float* partial = partials + ((item.first_partial + i) * batch.kv_heads + head) * (dim + 2);
    for (Index d = 0; d < dim; ++d) {
      partial[d] = weighted_values[d][i / LANES][i % LANES];
    }
    partial[dim] = max_score[i / LANES][i % LANES];
    partial[dim + 1] = weight_sum[i / LANES][i % LANES];
  }
}

// Merges the partial results of one query and KV head into its output.
template <class T>
void merge(const Batch& batch, const WorkPlan& work, Index query, Index head, const float* partials, T* output) {
  const Index dim = batch.dim;
  const Index last = work.last_partial[query];
  auto partial = [&](Index at) { return partials + (at * batch.kv_heads + head) * (dim + 2); };
  float weighted_values[kMaxDim];
  float max_score = kMaskValue;
  float weight_sum = 0;
  std::fill_n(weighted_values, dim, 0);
  for (Index at = last; at >= 0; at = work.previous_partial[at]) {
    max_score = std::max(max_score, partial(at)[dim]);
  }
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
    constexpr decltype(&attend_item<1, T, Pool>) versions[] = {attend_item<1>, attend_item<2>, attend_item<3>};
    versions[(item.num_queries - 1) / LANES](batch, work, item, task / items, qkv, pool, partials);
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
