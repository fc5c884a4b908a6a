// y[rows, out] = x[rows, in] times w[out, in], with the weights read as they lie and sums in float32.
#pragma once

#include "paired_product.h"
#include "threads.h"

namespace product {

// A tile of sums stays in registers; a wider one spills with GCC. Each sum is a vector along `in`, folded at the end.
constexpr int kRows = 4, kOuts = LANES == 16 ? 4 : 2;
constexpr Index kFewRows = 64;
constexpr Index kMostOutsATask = 48;
constexpr Index kVectorsAPass = 4096 / sizeof(Floats);  // Of each row of x, so that a tile's stay in the first level.

using Four = float __attribute__((vector_size(16)));

// How a vector of 32-bit words is multiplied. Each word holds kParts weights, and one part of every word is a vector
// of floats. Sorting x to match costs less than putting the weights in order.
template <class X, class W>
struct Form {
  static constexpr int kChunk = 4 / sizeof(W) * LANES, kParts = kPaired<W> ? 1 : 4 / sizeof(W);

  static INLINE Floats part(Words words, int index) {
    if constexpr (kParts == 1) return Floats(words);
    if constexpr (kParts == 2) return Floats(index ? words & 0xffff0000 : words << 16);
    return __builtin_convertvector(Ints(words << (24 - 8 * index)) >> 24, Floats);
  }
  static INLINE Floats sorted(const X* chunk, int index) {
    if constexpr (std::is_same_v<X, W>) return part(load<Words>(chunk), index);
    Floats x;
    UNROLL for (int lane = 0; lane < LANES; ++lane) x[lane] = widen(chunk[lane * kParts + index]);
    return x;
  }
  static INLINE Floats add(Floats sum, Floats w, Floats x) { return add_product<kPaired<W>>(sum, w, x); }
};

INLINE Four fold(Floats x) {
  Four sum = load<Four>(&x);
  UNROLL for (int at = 1; at < LANES / 4; ++at) sum += Four{x[4 * at], x[4 * at + 1], x[4 * at + 2], x[4 * at + 3]};
  return sum;
}

INLINE Four add_pairs(Four a, Four b) { return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]}; }

// sums is [outs, Height].
template <int Height, class Y>
INLINE void store_turned(Y* y, Index width, Index rows, Index outs, const float* sums) {
  for (Index row = 0; row < rows; ++row) {
    float line[kMostOutsATask];
    for (Index out = 0; out < outs; ++out) line[out] = sums[out * Height + row];
    for (Index out = 0; out < outs; ++out) store(y + row * width + out, line[out]);
  }
}

// Walks the next task's weights while this one computes, so that memory is never idle.
struct Ahead {
  uintptr_t at, stride;

  INLINE void fetch() {
    UNROLL for (size_t line = 0; line < kOuts * sizeof(Floats); line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(at + (stride > line ? line : 0)), 0, 2);
    at += stride;
  }
};

// x is [chunks, parts, kRows]. Adds to `sums` one Four of rows for each of the tile's outs.
template <class F, int Rows, int Outs, class W>
INLINE void tile(const Floats* x, const W* w, Index stride, Index chunks, Four* sums, Ahead& ahead) {
  Floats sum[Outs][kRows] = {};
  for (const W* end = w + chunks * F::kChunk; w != end; w += F::kChunk) {
    ahead.fetch();
    UNROLL for (int part = 0; part < F::kParts; ++part, x += kRows) {
      Floats weights[Outs];
      UNROLL for (int out = 0; out < Outs; ++out) weights[out] = F::part(load<Words>(w + out * stride), part);
      UNROLL for (int row = 0; row < Rows; ++row) {
        Floats own = in_register(x[row]);
        UNROLL for (int out = 0; out < Outs; ++out) sum[out][row] = F::add(sum[out][row], weights[out], own);
      }
      asm("" : "+r"(w));  // Has the words loaded again. Kept for the next part, they would push sums out of registers.
    }
  }
  UNROLL for (int out = 0; out < Outs; ++out) {
    const Floats* own = sum[out];
    sums[out] += add_pairs(add_pairs(fold(own[0]), fold(own[1])), add_pairs(fold(own[2]), fold(own[3])));
  }
}

// One tile's rows, by all of a task's outs.
template <class F, int Rows, class W, class Y>
__attribute__((noinline)) Ahead strip(const Floats* x, const W* w, Y* y, Index in, Index outs, Index width, Ahead ahead) {
  Four sums[kMostOutsATask] = {};
  Index whole = in / F::kChunk, passes = std::max<Index>(1, ceil_div(whole * F::kParts, kVectorsAPass));
  for (Index first = 0, most = ceil_div(whole, passes); first < whole; first += most) {
    Index chunks = std::min(most, whole - first), out = 0;
    const Floats* xs = x + first * F::kParts * kRows;
    const W* ws = w + first * F::kChunk;
    for (; out + kOuts <= outs; out += kOuts) tile<F, Rows, kOuts>(xs, ws + out * in, in, chunks, sums + out, ahead);
    for (; out < outs; ++out) tile<F, Rows, 1>(xs, ws + out * in, in, chunks, sums + out, ahead);
  }
  for (Index out = 0; in % F::kChunk && out < outs; ++out) {
    W last[F::kChunk] = {};
    std::copy(w + out * in + whole * F::kChunk, w + (out + 1) * in, last);
    tile<F, Rows, 1>(x + whole * F::kParts * kRows, last, 0, 1, sums + out, ahead);
  }
  store_turned<kRows>(y, width, Rows, outs, reinterpret_cast<const float*>(sums));
  return ahead;
}

// A step's padding is rows of zeros at its end, and costs nothing.
template <class X>
Index rows_in_use(const X* x, Index rows, Index in) {
  for (; rows; --rows) {
    uint32_t bits = 0;
    for (Index at = (rows - 1) * in; at < rows * in; ++at) bits |= same_bits<uint32_t>(widen(x[at]));
    if (bits << 1) break;
  }
  return rows;
}

template <class X, class W, class Y>
void few_rows(Threads& threads, const X* x, const W* w, Y* y, Index rows, Index in, Index width) {
  using F = Form<X, W>;
  Index a_tile = ceil_div(in, F::kChunk) * F::kParts * kRows;
  static thread_local std::vector<Floats> kept;
  Floats* sorted = at_least(kept, ceil_div(rows, kRows) * a_tile);
  threads.run(ceil_div(rows, kRows), rows * in * 8, [&](Index index, Index) {
    for (Index row = index * kRows; row < std::min(rows, (index + 1) * kRows); ++row) {
      X last[F::kChunk] = {};
      std::copy(x + row * in + in / F::kChunk * F::kChunk, x + (row + 1) * in, last);
      Floats* to = sorted + index * a_tile + row % kRows;
      for (Index at = 0; at < in; at += F::kChunk)
        UNROLL for (int part = 0; part < F::kParts; ++part, to += kRows)
          *to = F::sorted(at + F::kChunk <= in ? x + row * in + at : last, part);
    }
  });

  // Claiming a task costs as much as a few KiB of weights, and the next task's have to stay in the cache.
  const Index outs = rows > kRows ? 24 : in * sizeof(W) <= 4096 ? 48 : 12;
  threads.run(ceil_div(width, outs), rows * in * width, [&](Index task, Index next) {
    constexpr decltype(&strip<F, 1, W, Y>) strips[kRows] = {strip<F, 1>, strip<F, 2>, strip<F, 3>, strip<F, 4>};
    const Index out = task * outs, stride = ceil_div(kOuts * sizeof(Floats), ceil_div(rows, kRows));
    Ahead ahead{uintptr_t(w) + next * outs * in * sizeof(W), uintptr_t(stride)};
    for (Index row = 0; row < rows; row += kRows) {
      auto version = strips[std::min<Index>(kRows, rows - row) - 1];
      const Floats* xs = sorted + row / kRows * a_tile;
      ahead = version(xs, w + out * in, y + row * width + out, in, std::min(outs, width - out), width, ahead);
    }
  });
}

// Each row has a lane, and a task widens its weights once for all its rows. That leaves little but multiply-adds.
template <class X, class W, class Y>
void many_rows(Threads& threads, const X* x, const W* w, Y* y, Index rows, Index in, Index width) {
  constexpr Index kTile = 6, kVectors = 2, kPanel = kVectors * LANES, kPanelsATask = 16, kDepth = 2304 / LANES;
  using Line = Floats[kVectors];
  const Index panels = ceil_div(rows, kPanel), blocks = ceil_div(width, kMostOutsATask);
  static thread_local std::vector<Floats> kept;
  Line* turned = reinterpret_cast<Line*>(at_least(kept, panels * in * kVectors));
  threads.run(panels, rows * in * 16, [&](Index panel, Index) {
    float* to = reinterpret_cast<float*>(turned + panel * in);
    const X* from = x + panel * kPanel * in;
    const Index height = std::min(kPanel, rows - panel * kPanel);
    if (height < kPanel) std::fill_n(to, in * kPanel, 0);
    for (Index first = 0; first < in; first += 64)
      for (Index row = 0; row < height; ++row)
        for (Index at = first; at < std::min(in, first + 64); ++at) to[at * kPanel + row] = widen(from[row * in + at]);
  });

  const Index groups = ceil_div(panels, kPanelsATask), depth = ceil_div(in, ceil_div(in, kDepth));
  threads.run(blocks * groups, rows * in * width, [&](Index task, Index next) {
    const Index out = task % blocks * kMostOutsATask, outs = std::min(kMostOutsATask, width - out);
    const Index first = task / blocks * panels / groups, count = (task / blocks + 1) * panels / groups - first;
    Line sums[kPanelsATask][kMostOutsATask];
    alignas(64) float wide[kMostOutsATask][kDepth];
    std::memset(sums, 0, count * sizeof *sums);
    std::memset(wide + outs, 0, (kMostOutsATask - outs) * sizeof *wide);
    for (Index at = 0; at < in; at += depth) {
      const Index length = std::min(depth, in - at);
      for (Index i = 0; i < outs; ++i)
        for (Index k = 0; k < length; ++k) wide[i][k] = widen(w[(out + i) * in + at + k]);
      // Each tile asks memory for one row of the weights that come next.
      const W* coming = at + depth < in ? w + out * in + at + depth : w + next % blocks * kMostOutsATask * in;
      for (Index panel = 0, asked = 0; panel < count; ++panel)
        for (Index tile = 0; tile < outs; tile += kTile, ++asked) {
          for (Index k = 0; asked < outs && k < depth; k += 64 / sizeof(W)) __builtin_prefetch(coming + asked * in + k, 0, 2);
          Line own[kTile];
          UNROLL for (int i = 0; i < kTile; ++i) UNROLL for (int v = 0; v < kVectors; ++v) own[i][v] = sums[panel][tile + i][v];
          multiply<false>(own, wide[tile], kDepth, 1, turned + (first + panel) * in + at, length);
          UNROLL for (int i = 0; i < kTile; ++i) UNROLL for (int v = 0; v < kVectors; ++v) sums[panel][tile + i][v] = own[i][v];
        }
    }
    for (Index panel = 0, row = first * kPanel; panel < count; ++panel, row += kPanel)
      store_turned<kPanel>(y + row * width + out, width, std::min(kPanel, rows - row), outs, reinterpret_cast<float*>(sums[panel]));
  });
}

template <class X, class W, class Y>
void run(Threads& threads, const X* x, const W* w, Y* y, Index all_rows, Index in, Index width) {
  Index rows = rows_in_use(x, all_rows, in);
  std::fill(y + rows * width, y + all_rows * width, Y{});
#ifdef __AVX512BF16__
  if constexpr (kPaired<W>)
    if (rows > paired::kFewRows && in % 2 == 0) return paired::run(threads, x, w, y, rows, in, width);
#endif
  if (rows) (rows > kFewRows ? many_rows<X, W, Y> : few_rows<X, W, Y>)(threads, x, w, y, rows, in, width);
}

}  // namespace product
