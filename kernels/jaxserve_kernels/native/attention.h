// Ragged paged attention that reads the pages in place. `attention/paged.py` describes its arrays.
#pragma once

#include <cmath>

#include "threads.h"

namespace attention {

// Each query has a lane of its own, so a softmax needs no sum across lanes, and no query's NaN reaches another.
constexpr int kMostVectors = 3, kMostQueries = kMostVectors * LANES;
constexpr int kBlock = 32;  // Keys that are widened at once.
constexpr int kMostDim = 256;
constexpr Index kPiece = 512, kMostPieces = 16;  // How the context of a few queries is shared among the threads.
constexpr Index kWorthSharing = 64;              // Keys in a prefix that several rows have.
constexpr float kHidden = -1e30f;

struct Batch {
  Index tokens, kv_heads, group, dim, page_size, rows, table_width, window;  // A window of 0 is no limit.
  const int32_t *offsets, *lengths, *slots, *table;

  const int32_t* pages(Index row) const { return table + slots[row] * table_width; }
  Index count(Index row) const { return offsets[row + 1] - offsets[row]; }
  Index place(Index query, Index head) const { return (query / group * kv_heads + head) * group + query % group; }
};

// A run of queries, which count as token * group + member, against a run of keys. For each KV head it leaves one part
// a query: the weighted sum of values, the highest score and the sum of weights.
struct Item {
  Index query, queries, key, end_key, part;
  const int32_t* pages;
};

struct Work {
  std::vector<Item> items;
  std::vector<int32_t> positions;          // Of each token.
  std::vector<Index> last_part, previous;  // A chain through the parts of each query. -1 ends it.
  Index pairs = 0;

  // Consecutive rows that begin with the same pages meet those together, which fills the lanes and reads them once.
  explicit Work(const Batch& batch) : positions(batch.tokens), last_part(batch.tokens * batch.group, -1) {
    for (Index row = 0; row < batch.rows; ++row)
      for (Index token = batch.offsets[row]; token < batch.offsets[row + 1]; ++token)
        positions[token] = batch.lengths[row] - (batch.offsets[row + 1] - token);
    for (Index first = 0, end; first < batch.rows; first = end) {
      Index shared = 0;
      for (end = first + 1; end < batch.rows && !batch.window; ++end) {
        Index common = common_keys(batch, first, end);
        if (common < std::max(kWorthSharing, shared / 2)) break;
        shared = shared ? std::min(shared, common) : common;
      }
      add(batch, batch.offsets[first], batch.offsets[end], 0, shared, batch.pages(first));
      for (Index row = first; row < end; ++row)
        add(batch, batch.offsets[row], batch.offsets[row + 1], shared, batch.lengths[row], batch.pages(row));
    }
  }

  static Index common_keys(const Batch& batch, Index a, Index b) {
    Index most = std::min(batch.lengths[a] - batch.count(a), batch.lengths[b] - batch.count(b)) / batch.page_size;
    return (std::mismatch(batch.pages(a), batch.pages(a) + most, batch.pages(b)).first - batch.pages(a)) * batch.page_size;
  }

  void add(const Batch& batch, Index token, Index end_token, Index key, Index end_key, const int32_t* pages) {
    Index begin = token * batch.group, end = end_token * batch.group;
    for (Index query = begin; query < end; query += kMostQueries) {
      Index queries = std::min<Index>(kMostQueries, end - query), from = key, to = key;
      for (Index each = query; each < query + queries; ++each) to = std::max<Index>(to, positions[each / batch.group] + 1);
      to = std::min(to, end_key);
      if (batch.window) from = std::max(from, positions[query / batch.group] + 1 - batch.window);
      Index pieces = end - begin > kMostQueries ? 1 : std::clamp<Index>((to - from) / kPiece, 1, kMostPieces);
      for (Index size = ceil_div(to - from, pieces); from < to; from += size) {
        items.push_back({query, queries, from, std::min(to, from + size), Index(previous.size()), pages});
        pairs += ceil_div(queries, LANES) * LANES * size;
        for (Index each = query; each < query + queries; ++each) {
          previous.push_back(last_part[each]);
          last_part[each] = previous.size() - 1;
        }
      }
    }
  }
};

// Copies up to a block of one head's keys or values, widened or as they are, and asks memory for the block after it.
template <class To, class T>
INLINE void read(To* to, const T* sheets, const Batch& batch, const Item& item, Index key, Index count) {
  Index dim = batch.dim, page = batch.kv_heads * 2 * batch.page_size * dim;
  for (Index at = key, end = std::min(item.end_key, key + count + kBlock), lines; at < end; at += lines) {
    Index line = at % batch.page_size;
    const T* from = sheets + item.pages[at / batch.page_size] * page + line * dim;
    lines = std::min(batch.page_size - line, (at < key + count ? key + count : end) - at);
    if (at >= key + count)
      for (Index i = 0; i < lines * dim; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
    else if constexpr (std::is_same_v<To, T>)
      to = std::copy_n(from, lines * dim, to);
    else
      for (Index i = 0; i < lines * dim; ++i) *to++ = widen(from[i]);
  }
}

// Makes each two neighbouring keys one: their weights a pair of bfloat16, and their values too.
template <int Vectors>
INLINE void pair_up(Floats (*weights)[Vectors], float* paired, Bfloat16* values, Index count, Index dim) {
  std::fill_n(values + count * dim, count % 2 * dim, Bfloat16{});
  for (Index k = 0; k < count; k += 2) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Words second = k + 1 < count ? Words(weights[k + 1][v]) : Words{};
      weights[k / 2][v] = Floats(Words(weights[k][v]) >> 16 | second);
    }
    for (Index d = 0; d < dim; ++d)
      paired[k / 2 * dim + d] = same_bits<float>(values[k * dim + d].bits | uint32_t{values[(k + 1) * dim + d].bits} << 16);
  }
}

template <int Vectors, class T>
void meet(const Batch& batch, const Work& work, const Item& item, Index head, const T* q, const T* pool, float* parts) {
  constexpr int kTile = Vectors == 1 || LANES == 16 ? 8 : 4;
  constexpr bool kPairs = kPaired<T>;
  const Index dim = batch.dim, depth = kPairs ? dim / 2 : dim;
  const T* keys = pool + head * 2 * batch.page_size * dim;
  Floats queries[kMostDim][Vectors], mixed[kMostDim][Vectors], scores[kBlock][Vectors], peak[Vectors], total[Vectors];
  Ints position[Vectors] = {};
  alignas(64) float wide[kBlock * kMostDim];
  alignas(64) Bfloat16 narrow[kPairs ? kBlock * kMostDim : 1];

  std::memset(queries, 0, depth * sizeof *queries);
  std::memset(mixed, 0, dim * sizeof *mixed);
  UNROLL for (int v = 0; v < Vectors; ++v) peak[v] = Floats{} + kHidden, total[v] = Floats{};
  const float scale = 1 / std::sqrt(float(dim));
  Index earliest = item.end_key;
  for (Index i = 0; i < item.queries; ++i) {
    const T* own = q + batch.place(item.query + i, head) * dim;
    for (Index d = 0; d < depth; ++d) queries[d][i / LANES][i % LANES] = kPairs ? load<float>(own + 2 * d) : widen(own[d]);
    position[i / LANES][i % LANES] = work.positions[(item.query + i) / batch.group];
    earliest = std::min<Index>(earliest, position[i / LANES][i % LANES]);
  }

  for (Index key = item.key; key < item.end_key; key += kBlock) {
    Index count = std::min<Index>(kBlock, item.end_key - key);
    if constexpr (kPairs) read(narrow, keys, batch, item, key, count);
    else read(wide, keys, batch, item, key, count);
    float* block = kPairs ? reinterpret_cast<float*>(narrow) : wide;
    std::memset(block + count * depth, 0, (ceil_div(count, kTile) * kTile - count) * depth * sizeof(float));
    for (Index first = 0; first < count; first += kTile) {
      Floats sums[kTile][Vectors] = {};
      multiply<kPairs>(sums, block + first * depth, depth, 1, queries, depth);
      UNROLL for (int i = 0; i < kTile; ++i) UNROLL for (int v = 0; v < Vectors; ++v) scores[first + i][v] = sums[i][v] * scale;
    }

    Floats fade[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      for (Index k = 0; (batch.window || key + count - 1 > earliest) && k < count; ++k) {
        Ints distance = position[v] - int32_t(key + k);
        Ints seen = (distance >= 0) & (distance < int32_t(batch.window ? batch.window : INT32_MAX));
        scores[k][v] = seen ? scores[k][v] : Floats{} + kHidden;
      }
      Floats highest = peak[v], sum{};
      for (Index k = 0; k < count; ++k) highest = scores[k][v] > highest ? scores[k][v] : highest;
      for (Index k = 0; k < count; ++k) {
        Floats weight = exponential(scores[k][v] - highest);
        // Rounded before they are summed, so that the weights still make a mean. NaN stays NaN in the sum.
        scores[k][v] = kPairs ? Floats((Words(weight) + 0x8000) & 0xffff0000) : weight;
        sum += kPairs ? scores[k][v] + weight * 0 : weight;
      }
      fade[v] = exponential(peak[v] - highest);
      peak[v] = highest, total[v] = total[v] * fade[v] + sum;
    }

    if constexpr (kPairs) {
      read(narrow, keys + batch.page_size * dim, batch, item, key, count);
      pair_up(scores, wide, narrow, count, dim);
    } else {
      read(wide, keys + batch.page_size * dim, batch, item, key, count);
    }
    for (Index d = 0; d < dim; d += kTile) {
      Floats sums[kTile][Vectors];
      UNROLL for (int i = 0; i < kTile; ++i) UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = mixed[d + i][v] * fade[v];
      multiply<kPairs>(sums, wide + d, 1, dim, scores, kPairs ? ceil_div(count, 2) : count);
      UNROLL for (int i = 0; i < kTile; ++i) UNROLL for (int v = 0; v < Vectors; ++v) mixed[d + i][v] = sums[i][v];
    }
  }

  for (Index i = 0; i < item.queries; ++i) {
    float* part = parts + ((item.part + i) * batch.kv_heads + head) * (dim + 2);
    for (Index d = 0; d < dim; ++d) part[d] = mixed[d][i / LANES][i % LANES];
    part[dim] = peak[i / LANES][i % LANES], part[dim + 1] = total[i / LANES][i % LANES];
  }
}

template <class T>
void merge(const Batch& batch, const Work& work, Index query, Index head, const float* parts, T* attended) {
  const Index dim = batch.dim, last = work.last_part[query];
  auto part = [&](Index at) { return parts + (at * batch.kv_heads + head) * (dim + 2); };
  float mixed[kMostDim], peak = kHidden, total = 0;
  std::fill_n(mixed, dim, 0);
  for (Index at = last; at >= 0; at = work.previous[at]) peak = std::max(peak, part(at)[dim]);
  for (Index at = last; at >= 0; at = work.previous[at]) {
    float weight = std::exp(part(at)[dim] - peak);
    total += weight * part(at)[dim + 1];
    for (Index d = 0; d < dim; ++d) mixed[d] += weight * part(at)[d];
  }
  float scale = last < 0 ? 0 : 1 / total;
  T* to = attended + batch.place(query, head) * dim;
  for (Index d = 0; d < dim; ++d) store(to + d, mixed[d] * scale);
}

template <class T>
void run(Threads& threads, const Batch& batch, const T* queries, const T* pool, T* attended) {
  const Work work(batch);
  const Index items = work.items.size(), tokens = batch.offsets[batch.rows], a_token = batch.kv_heads * batch.group * batch.dim;
  static thread_local std::vector<float> kept;
  float* parts = at_least(kept, work.previous.size() * batch.kv_heads * (batch.dim + 2));
  threads.run(items * batch.kv_heads, work.pairs * batch.kv_heads * batch.dim * 4, [&](Index task, Index) {
    const Item& item = work.items[items - 1 - task % items];  // The ends of prompts take longest, and go first.
    constexpr decltype(&meet<1, T>) versions[kMostVectors] = {meet<1>, meet<2>, meet<3>};
    versions[(item.queries - 1) / LANES](batch, work, item, task / items, queries, pool, parts);
  });
  threads.run(tokens, tokens * a_token * 8, [&](Index token, Index) {
    for (Index head = 0; head < batch.kv_heads; ++head)
      for (Index member = 0; member < batch.group; ++member)
        merge(batch, work, token * batch.group + member, head, parts, attended);
  });
  std::fill(attended + tokens * a_token, attended + batch.tokens * a_token, T{});
}

}  // namespace attention
