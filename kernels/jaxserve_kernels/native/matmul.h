// The matmul y[rows, out] = x[rows, in] times w[out, in]. It reads the weights without repacking, and sums in float32.
#pragma once

#include <array>

#include "packed_matmul.h"
#include "paired_matmul.h"
#include "threads.h"

namespace matmul {

// A tile of sums stays in registers; a wider one spills with GCC. Each sum is a vector along `in`, whose lanes are
// added up at the end. AVX-512 has the registers for a token and seven drafts, whose weights are then loaded only once.
constexpr int kMaxRows = LANES == 16 ? 8 : 4;
constexpr int outs_in_tile(int rows) { return LANES < 16 ? 2 : rows <= 6 ? 4 : 3; }
constexpr Index kMaxOutsPerTask = 48;
// One pass takes this many vectors of a tile's rows of x, so that they stay in the L1 cache.
constexpr Index kVectorsPerPass = 16384 / sizeof(Floats);

using Float4 = float __attribute__((vector_size(16)));

// Unpacks and multiplies a vector of 32-bit words. Each word holds kParts weights, and one part of every word is a
// vector of floats. Permuting x to match costs less than putting the weights in order.
template <class X, class W>
struct WeightUnpacker {
  static constexpr int kChunk = 4 / sizeof(W) * LANES;
  static constexpr int kParts = kPaired<W> ? 1 : 4 / sizeof(W);

  static INLINE Floats part(Words words, int index) { return kPaired<W> ? Floats(words) : widen<W>(words, index); }
  static INLINE Floats permuted(const X* chunk, int index) {
    if constexpr (std::is_same_v<X, W>) {
      return part(load<Words>(chunk), index);
    }
    Floats x;
    UNROLL for (int lane = 0; lane < LANES; ++lane) {
      x[lane] = to_float(chunk[lane * kParts + index]);
    }
    return x;
  }
  static INLINE Floats add(Floats sum, Floats w, Floats x) { return multiply_add<kPaired<W>>(sum, w, x); }
};

// Adds up the lanes until four are left.
INLINE Float4 sum_to_four(Floats x) {
  Float4 sum = load<Float4>(&x);
  UNROLL for (int at = 1; at < LANES / 4; ++at) {
    sum += Float4{x[4 * at], x[4 * at + 1], x[4 * at + 2], x[4 * at + 3]};
  }
  return sum;
}

INLINE Float4 add_pairs(Float4 a, Float4 b) { return Float4{a[0], a[2], b[0], b[2]} + Float4{a[1], a[3], b[1], b[3]}; }

// Stores `sums`, which is [outs, Height], transposed into y.
template <int Height, class Y>
INLINE void store_transposed(Y* y, Index out_features, Index rows, Index outs, const float* sums) {
  for (Index row = 0; row < rows; ++row) {
    float row_sums[kMaxOutsPerTask];
    for (Index out = 0; out < outs; ++out) {
      row_sums[out] = sums[out * Height + row];
    }
    for (Index out = 0; out < outs; ++out) {
      store(y + row * out_features + out, row_sums[out]);
    }
  }
}

// Prefetches the next task's weights while this one computes, so that memory is never idle.
struct Prefetcher {
  uintptr_t at;
  uintptr_t stride;

  template <int Outs>
  INLINE void fetch() {
    UNROLL for (size_t line = 0; line < Outs * sizeof(Floats); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at + (stride > line ? line : 0)), 0, 2);
    }
    at += stride;
  }
};

// x is [chunks, parts, Rows]. This adds the tile's sums to `sums`, which is [Outs, Rows], with Rows rounded up to four.
template <class Unpacker, int Rows, int Outs, class W>
INLINE void tile(const Floats* x, const W* w, Index stride, Index chunks, Float4* sums, Prefetcher& prefetcher) {
  constexpr int kFours = (Rows + 3) / 4;
  Floats sum[Outs][4 * kFours] = {};
  for (const W* end = w + chunks * Unpacker::kChunk; w != end; w += Unpacker::kChunk) {
    prefetcher.fetch<outs_in_tile(Rows)>();
    UNROLL for (int part = 0; part < Unpacker::kParts; ++part, x += Rows) {
      Floats weights[Outs];
      UNROLL for (int out = 0; out < Outs; ++out) {
        weights[out] = Unpacker::part(load<Words>(w + out * stride), part);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        Floats inputs = in_register(x[row]);
        UNROLL for (int out = 0; out < Outs; ++out) {
          sum[out][row] = Unpacker::add(sum[out][row], weights[out], inputs);
        }
      }
      // This makes the compiler load the words again. If it kept them, they would push sums out of registers.
      asm("" : "+r"(w));
    }
  }
  UNROLL for (int out = 0; out < Outs; ++out) {
    UNROLL for (int four = 0; four < kFours; ++four) {
      const Floats* row_sums = sum[out] + 4 * four;
      sums[out * kFours + four] += add_pairs(add_pairs(sum_to_four(row_sums[0]), sum_to_four(row_sums[1])),
                                             add_pairs(sum_to_four(row_sums[2]), sum_to_four(row_sums[3])));
    }
  }
}

// Multiplies one tile's rows by all of a task's outputs.
template <class Unpacker, int Rows, class W, class Y>
__attribute__((noinline)) Prefetcher multiply_rows(const Floats* x, const W* w, Y* y, Index in, Index outs,
                                                   Index out_features, Prefetcher prefetcher) {
  constexpr int kOuts = outs_in_tile(Rows);
  constexpr int kFours = (Rows + 3) / 4;
  Float4 sums[kMaxOutsPerTask * kFours] = {};
  Index whole_chunks = in / Unpacker::kChunk;
  Index passes = std::max<Index>(1, ceil_div(whole_chunks * Unpacker::kParts * 4 * kFours, kVectorsPerPass));
  for (Index first = 0, chunks_per_pass = ceil_div(whole_chunks, passes); first < whole_chunks;
       first += chunks_per_pass) {
    Index chunks = std::min(chunks_per_pass, whole_chunks - first);
    Index out = 0;
    const Floats* xs = x + first * Unpacker::kParts * Rows;
    const W* ws = w + first * Unpacker::kChunk;
    for (; out + kOuts <= outs; out += kOuts) {
      tile<Unpacker, Rows, kOuts>(xs, ws + out * in, in, chunks, sums + out * kFours, prefetcher);
    }
    for (; out < outs; ++out) {
      tile<Unpacker, Rows, 1>(xs, ws + out * in, in, chunks, sums + out * kFours, prefetcher);
    }
  }
  for (Index out = 0; in % Unpacker::kChunk && out < outs; ++out) {
    W last[Unpacker::kChunk] = {};
    std::copy(w + out * in + whole_chunks * Unpacker::kChunk, w + (out + 1) * in, last);
    tile<Unpacker, Rows, 1>(x + whole_chunks * Unpacker::kParts * Rows, last, 0, 1, sums + out * kFours, prefetcher);
  }
  store_transposed<4 * kFours>(y, out_features, Rows, outs, reinterpret_cast<const float*>(sums));
  return prefetcher;
}

// Lists the versions of `multiply_rows`, for one row, two rows and so on.
template <class Unpacker, class W, class Y, int... Height>
constexpr auto by_height(std::integer_sequence<int, Height...>) {
  return std::array{multiply_rows<Unpacker, Height + 1, W, Y>...};
}

// Returns the number of rows without the rows of zeros at the end, which are a step's padding.
template <class X>
Index rows_in_use(const X* x, Index rows, Index in) {
  for (; rows; --rows) {
    uint32_t bits = 0;
    for (Index at = (rows - 1) * in; at < rows * in; ++at) {
      bits |= bit_cast<uint32_t>(to_float(x[at]));
    }
    if (bits << 1) {
      break;
    }
  }
  return rows;
}

// Rows of x that are multiplied by the same matrix.
template <class X, class W, class Y>
struct RowGroup {
  const X* x;
  const W* w;
  Y* y;
  Index rows;
};

// The matmul for decode, which is bound by memory: it reads each weight once. The tasks of all groups form one job, so
// that the threads neither wait nor stop prefetching between two experts.
template <class X, class W, class Y>
void few_rows(ThreadPool& threads, const RowGroup<X, W, Y>* groups, Index num_groups, Index in, Index out_features) {
  using Unpacker = WeightUnpacker<X, W>;
  Index max_rows = 0;
  Index all_rows = 0;
  for (Index group = 0; group < num_groups; ++group) {
    max_rows = std::max(max_rows, groups[group].rows);
    all_rows += groups[group].rows;
  }
  const Index tiles_per_group = ceil_div(max_rows, kMaxRows);
  const Index vectors_per_tile = ceil_div(in, Unpacker::kChunk) * Unpacker::kParts * kMaxRows;
  static thread_local std::vector<Floats> scratch;
  Floats* permuted = scratch_buffer(scratch, num_groups * tiles_per_group * vectors_per_tile);
  threads.run(num_groups * tiles_per_group, all_rows * in * 8, [&](Index index, Index) {
    const X* x = groups[index / tiles_per_group].x;
    const Index rows = groups[index / tiles_per_group].rows;
    const Index first_row = index % tiles_per_group * kMaxRows;
    const Index height = std::min<Index>(kMaxRows, rows - first_row);
    for (Index row = first_row; row < first_row + height; ++row) {
      X last[Unpacker::kChunk] = {};
      std::copy(x + row * in + in / Unpacker::kChunk * Unpacker::kChunk, x + (row + 1) * in, last);
      Floats* to = permuted + index * vectors_per_tile + row % kMaxRows;
      for (Index at = 0; at < in; at += Unpacker::kChunk) {
        UNROLL for (int part = 0; part < Unpacker::kParts; ++part, to += height) {
          *to = Unpacker::permuted(at + Unpacker::kChunk <= in ? x + row * in + at : last, part);
        }
      }
    }
  });

  // Claiming a task costs as much as a few KiB of weights, and the next task's have to stay in the cache.
  const Index outs = max_rows > 4 ? 24 : in * sizeof(W) <= 4096 ? 48 : 12;
  const Index tasks_per_group = ceil_div(out_features, outs);
  threads.run(num_groups * tasks_per_group, all_rows * in * out_features, [&](Index task, Index next) {
    constexpr auto versions = by_height<Unpacker, W, Y>(std::make_integer_sequence<int, kMaxRows>());
    const Index group_index = task / tasks_per_group;
    const RowGroup<X, W, Y>& group = groups[group_index];
    const Index out = task % tasks_per_group * outs;
    const W* next_matrix = groups[std::min(next / tasks_per_group, num_groups - 1)].w;
    const Index bytes_per_fetch = outs_in_tile(std::min<Index>(group.rows, kMaxRows)) * sizeof(Floats);
    const Index stride = ceil_div(bytes_per_fetch, ceil_div(group.rows, kMaxRows));
    Prefetcher prefetcher{uintptr_t(next_matrix + next % tasks_per_group * outs * in), uintptr_t(stride)};
    for (Index row = 0; row < group.rows; row += kMaxRows) {
      auto version = versions[std::min<Index>(kMaxRows, group.rows - row) - 1];
      const Floats* xs = permuted + (group_index * tiles_per_group + row / kMaxRows) * vectors_per_tile;
      prefetcher = version(xs, group.w + out * in, group.y + row * out_features + out, in,
                           std::min(outs, out_features - out), out_features, prefetcher);
    }
  });
}

// Multiplies a group if it has too many rows for `few_rows`, and returns whether it did.
template <class X, class W, class Y>
bool many_rows(ThreadPool& threads, const RowGroup<X, W, Y>& group, Index in, Index out_features) {
#ifdef __AVX512BF16__
  if constexpr (kPaired<W>) {
    if (group.rows > paired::kFewRows && in % 2 == 0) {
      paired::run(threads, group.x, group.w, group.y, group.rows, in, out_features);
      return true;
    }
  }
#endif
  if (group.rows <= packed::kFewRows) {
    return false;
  }
  packed::run(threads, group.x, group.w, group.y, group.rows, in, out_features);
  return true;
}

template <class X, class W, class Y>
void run(ThreadPool& threads, const X* x, const W* w, Y* y, Index all_rows, Index in, Index out_features) {
  const RowGroup<X, W, Y> group{x, w, y, rows_in_use(x, all_rows, in)};
  std::fill(y + group.rows * out_features, y + all_rows * out_features, Y{});
  if (group.rows && !many_rows(threads, group, in, out_features)) {
    few_rows(threads, &group, 1, in, out_features);
  }
}

// w is [experts, out, in], and `experts` names the matrix of each row. The rows of an expert are neighbours.
template <class T>
void run_grouped(ThreadPool& threads, const T* x, const T* w, T* y, const int32_t* experts, Index rows, Index in,
                 Index out_features) {
  std::vector<RowGroup<T, T, T>> small_groups;
  for (Index first = 0, end; first < rows; first = end) {
    end = std::upper_bound(experts + first, experts + rows, experts[first]) - experts;
    const T* matrix = w + experts[first] * out_features * in;
    const RowGroup<T, T, T> group{x + first * in, matrix, y + first * out_features, end - first};
    if (!many_rows(threads, group, in, out_features)) {
      small_groups.push_back(group);
    }
  }
  if (!small_groups.empty()) {
    few_rows(threads, small_groups.data(), small_groups.size(), in, out_features);
  }
}

}  // namespace matmul
