// Attention for a work item with many queries, as in prefill. Each query has a lane of its own, so a softmax needs no
// sum across lanes, and no query's NaN reaches another.
#pragma once

#include "attention_work.h"

namespace attention {

constexpr int kBlock = 32;  // The number of keys that are converted and scored at once.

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
void attend_many(const Batch& batch, const WorkPlan& work, const WorkItem& item, Index head, const T* qkv,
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
    T query[kMaxDim];
    batch.read_query(query, qkv, item.first_query + i, head);
    for (Index d = 0; d < depth; ++d) {
      queries[d][i / LANES][i % LANES] = kPairs ? load<float>(query + 2 * d) : to_float(query[d]);
    }
    position[i / LANES][i % LANES] = work.positions[(item.first_query + i) / batch.group];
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
    float* partial = batch.partial_at(partials, item.first_partial + i, head);
    for (Index d = 0; d < dim; ++d) {
      partial[d] = weighted_values[d][i / LANES][i % LANES];
    }
    partial[dim] = max_score[i / LANES][i % LANES];
    partial[dim + 1] = weight_sum[i / LANES][i % LANES];
  }
}

}  // namespace attention
