// The matmul y[rows, out] = x[rows, in] times w[out, in]. It reads the weights without repacking, and sums in float32.
#pragma once

#include "paired_matmul.h"
#include "threads.h"

namespace matmul {

// A tile of sums stays in registers; a wider one spills with GCC. Each sum is a vector along `in`, whose lanes are
// added up at the end.
constexpr int kRows = 4;
constexpr int kOuts = LANES == 16 ? 4 : 2;
constexpr Index kFewRows = 64;
constexpr Index kMaxOutsPerTask = 48;
// One pass takes this many vectors of each row of x, so that a tile's rows stay in the L1 cache.
constexpr Index kVectorsPerPass = 4096 / sizeof(Floats);

using Float4 = float __attribute__((vector_size(16)));

// Unpacks and multiplies a vector of 32-bit words. Each word holds kParts weights, and one part of every word is a
// vector of floats. Permuting x to match costs less than putting the weights in order.
template <class X, class W>
struct WeightUnpacker {
  static constexpr int kChunk = 4 / sizeof(W) * LANES;
  static constexpr int kParts = kPaired<W> ? 1 : 4 / sizeof(W);

  static INLINE Floats part(Words words, int index) {
    if constexpr (kParts == 1) {
      return Floats(words);
    }
    if constexpr (kParts == 2) {
      return Floats(index ? words & 0xffff0000 : words << 16);
    }
    return __builtin_convertvector(Ints(words << (24 - 8 * index)) >> 24, Floats);
  }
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

  INLINE void fetch() {
    UNROLL for (size_t line = 0; line < kOuts * sizeof(Floats); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at + (stride > line ? line : 0)), 0, 2);
    }
    at += stride;
  }
};

// x is [chunks, parts, kRows]. For each of the tile's outputs, this adds the four rows' sums to `sums`.
template <class Unpacker, int Rows, int Outs, class W>
INLINE void tile(const Floats* x, const W* w, Index stride, Index chunks, Float4* sums, Prefetcher& prefetcher) {
  Floats sum[Outs][kRows] = {};
  for (const W* end = w + chunks * Unpacker::kChunk; w != end; w += Unpacker::kChunk) {
    prefetcher.fetch();
    UNROLL for (int part = 0; part < Unpacker::kParts; ++part, x += kRows) {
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
    const Floats* row_sums = sum[out];
    sums[out] += add_pairs(add_pairs(sum_to_four(row_sums[0]), sum_to_four(row_sums[1])),
                           add_pairs(sum_to_four(row_sums[2]), sum_to_four(row_sums[3])));
  }
}

// Multiplies one tile's rows by all of a task's outputs.
template <class Unpacker, int Rows, class W, class Y>
__attribute__((noinline)) Prefetcher multiply_rows(const Floats* x, const W* w, Y* y, Index in, Index outs,
                                                   Index out_features, Prefetcher prefetcher) {
  Float4 sums[kMaxOutsPerTask] = {};
  Index whole_chunks = in / Unpacker::kChunk;
  Index passes = std::max<Index>(1, ceil_div(whole_chunks * Unpacker::kParts, kVectorsPerPass));
  for (Index first = 0, chunks_per_pass = ceil_div(whole_chunks, passes); first < whole_chunks;
       first += chunks_per_pass) {
    Index chunks = std::min(chunks_per_pass, whole_chunks - first);
    Index out = 0;
    const Floats* xs = x + first * Unpacker::kParts * kRows;
    const W* ws = w + first * Unpacker::kChunk;
    for (; out + kOuts <= outs; out += kOuts) {
      tile<Unpacker, Rows, kOuts>(xs, ws + out * in, in, chunks, sums + out, prefetcher);
    }
    for (; out < outs; ++out) {
      tile<Unpacker, Rows, 1>(xs, ws + out * in, in, chunks, sums + out, prefetcher);
    }
  }
  for (Index out = 0; in % Unpacker::kChunk && out < outs; ++out) {
    W last[Unpacker::kChunk] = {};
    std::copy(w + out * in + whole_chunks * Unpacker::kChunk, w + (out + 1) * in, last);
    tile<Unpacker, Rows, 1>(x + whole_chunks * Unpacker::kParts * kRows, last, 0, 1, sums + out, prefetcher);
  }
  store_transposed<kRows>(y, out_features, Rows, outs, reinterpret_cast<const float*>(sums));
  return prefetcher;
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

// The matmul for decode, which is bound by memory: it reads each weight once.
template <class X, class W, class Y>
void few_rows(ThreadPool& threads, const X* x, const W* w, Y* y, Index rows, Index in, Index out_features) {
  using Unpacker = WeightUnpacker<X, W>;
  Index vectors_per_tile = ceil_div(in, Unpacker::kChunk) * Unpacker::kParts * kRows;
  static thread_local std::vector<Floats> scratch;
  Floats* permuted = scratch_buffer(scratch, ceil_div(rows, kRows) * vectors_per_tile);
  threads.run(ceil_div(rows, kRows), rows * in * 8, [&](Index index, Index) {
    for (Index row = index * kRows; row < std::min(rows, (index + 1) * kRows); ++row) {
      X last[Unpacker::kChunk] = {};
      std::copy(x + row * in + in / Unpacker::kChunk * Unpacker::kChunk, x + (row + 1) * in, last);
      Floats* to = permuted + index * vectors_per_tile + row % kRows;
      for (Index at = 0; at < in; at += Unpacker::kChunk) {
        UNROLL for (int part = 0; part < Unpacker::kParts; ++part, to += kRows) {
          *to = Unpacker::permuted(at + Unpacker::kChunk <= in ? x + row * in + at : last, part);
        }
      }
    }
  });

  // Claiming a task costs as much as a few KiB of weights, and the next task's have to stay in the cache.
  const Index outs = rows > kRows ? 24 : in * sizeof(W) <= 4096 ? 48 : 12;
  threads.run(ceil_div(out_features, outs), rows * in * out_features, [&](Index task, Index next) {
    constexpr decltype(&multiply_rows<Unpacker, 1, W, Y>) versions[kRows] = {
        multiply_rows<Unpacker, 1>, multiply_rows<Unpacker, 2>, multiply_rows<Unpacker, 3>, multiply_rows<Unpacker, 4>};
    const Index out = task * outs;
    const Index stride = ceil_div(kOuts * sizeof(Floats), ceil_div(rows, kRows));
    Prefetcher prefetcher{uintptr_t(w) + next * outs * in * sizeof(W), uintptr_t(stride)};
    for (Index row = 0; row < rows; row += kRows) {
      auto version = versions[std::min<Index>(kRows, rows - row) - 1];
      const Floats* xs = permuted + row / kRows * vectors_per_tile;
      prefetcher = version(xs, w + out * in, y + row * out_features + out, in, std::min(outs, out_features - out),
                           out_features, prefetcher);
    }
  });
}

// The matmul for prefill, which is bound by arithmetic. Each row has a lane, and a task converts its weights to float32
// once for all its rows. That leaves little but multiply-adds.
template <class X, class W, class Y>
void many_rows(ThreadPool& threads, const X* x, const W* w, Y* y, Index rows, Index in, Index out_features) {
  constexpr Index kTile = 6;
  constexpr Index kVectors = 2;
  constexpr Index kPanel = kVectors * LANES;  // A panel is this many rows of x.
  constexpr Index kPanelsPerTask = 16;
  constexpr Index kDepth = 2304 / LANES;
  using PanelColumn = Floats[kVectors];
  const Index panels = ceil_div(rows, kPanel);
  const Index blocks = ceil_div(out_features, kMaxOutsPerTask);
  static thread_local std::vector<Floats> scratch;
  PanelColumn* x_transposed = reinterpret_cast<PanelColumn*>(scratch_buffer(scratch, panels * in * kVectors));
  threads.run(panels, rows * in * 16, [&](Index panel, Index) {
    float* to = reinterpret_cast<float*>(x_transposed + panel * in);
    const X* from = x + panel * kPanel * in;
    const Index height = std::min(kPanel, rows - panel * kPanel);
    if (height < kPanel) {
      std::fill_n(to, in * kPanel, 0);
    }
    for (Index first = 0; first < in; first += 64) {
      for (Index row = 0; row < height; ++row) {
        for (Index at = first; at < std::min(in, first + 64); ++at) {
          to[at * kPanel + row] = to_float(from[row * in + at]);
        }
      }
    }
  });

  const Index groups = ceil_div(panels, kPanelsPerTask);
  const Index depth = ceil_div(in, ceil_div(in, kDepth));
  threads.run(blocks * groups, rows * in * out_features, [&](Index task, Index next) {
    const Index out = task % blocks * kMaxOutsPerTask;
    const Index outs = std::min(kMaxOutsPerTask, out_features - out);
    const Index first = task / blocks * panels / groups;
    const Index count = (task / blocks + 1) * panels / groups - first;
    PanelColumn sums[kPanelsPerTask][kMaxOutsPerTask];
    alignas(64) float float_weights[kMaxOutsPerTask][kDepth];
    std::memset(sums, 0, count * sizeof *sums);
    std::memset(float_weights + outs, 0, (kMaxOutsPerTask - outs) * sizeof *float_weights);
    for (Index at = 0; at < in; at += depth) {
      const Index length = std::min(depth, in - at);
      for (Index i = 0; i < outs; ++i) {
        for (Index k = 0; k < length; ++k) {
          float_weights[i][k] = to_float(w[(out + i) * in + at + k]);
        }
      }
      // Each tile prefetches one row of the weights that come next.
      const W* next_weights = at + depth < in ? w + out * in + at + depth : w + next % blocks * kMaxOutsPerTask * in;
      for (Index panel = 0, num_prefetched = 0; panel < count; ++panel) {
        for (Index tile = 0; tile < outs; tile += kTile, ++num_prefetched) {
          for (Index k = 0; num_prefetched < outs && k < depth; k += 64 / sizeof(W)) {
            __builtin_prefetch(next_weights + num_prefetched * in + k, 0, 2);
          }
          PanelColumn tile_sums[kTile];
          UNROLL for (int i = 0; i < kTile; ++i) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              tile_sums[i][v] = sums[panel][tile + i][v];
            }
          }
          multiply<false>(tile_sums, float_weights[tile], kDepth, 1, x_transposed + (first + panel) * in + at, length);
          UNROLL for (int i = 0; i < kTile; ++i) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              sums[panel][tile + i][v] = tile_sums[i][v];
            }
          }
        }
      }
    }
    for (Index panel = 0, row = first * kPanel; panel < count; ++panel, row += kPanel) {
      store_transposed<kPanel>(y + row * out_features + out, out_features, std::min(kPanel, rows - row), outs,
                               reinterpret_cast<float*>(sums[panel]));
    }
  });
}

template <class X, class W, class Y>
void run(ThreadPool& threads, const X* x, const W* w, Y* y, Index all_rows, Index in, Index out_features) {
  Index rows = rows_in_use(x, all_rows, in);
  std::fill(y + rows * out_features, y + all_rows * out_features, Y{});
#ifdef __AVX512BF16__
  if constexpr (kPaired<W>) {
    if (rows > paired::kFewRows && in % 2 == 0) {
      return paired::run(threads, x, w, y, rows, in, out_features);
    }
  }
#endif
  if (rows) {
    (rows > kFewRows ? many_rows<X, W, Y> : few_rows<X, W, Y>)(threads, x, w, y, rows, in, out_features);
  }
}

}  // namespace matmul
