// y[rows, out] = x[rows, in] times w[out, in], with the weights read as they lie and sums in float32.
#pragma once

#include <type_traits>

#include "threads.h"
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace product {

// A tile of sums stays in registers; a wider one spills with GCC. Each sum is a vector along `in`, folded at the end.
constexpr int kRows = 4, kOuts = LANES == 16 ? 4 : 2;
constexpr Index kRowsATask = 64, kMostOutsATask = 48;  // Their x and their weights stay in a core's own cache.
constexpr Index kVectorsAPass = 4096 / sizeof(Floats);  // Of each row of x, so that a tile's stay in the first level.

using Four = float __attribute__((vector_size(16)));

// How a vector of 32-bit words is multiplied. Each word holds kParts weights, and one part of every word is a vector
// of floats. Sorting x to match costs less than putting the weights in order.
template <class X, class W>
struct Form {
  static constexpr int kParts = 4 / sizeof(W), kChunk = kParts * LANES;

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
  static INLINE Floats add(Floats sum, Floats w, Floats x) { return sum + w * x; }
};

#ifdef __AVX512BF16__
template <>
struct Form<Bfloat16, Bfloat16> {  // One instruction multiplies both halves of each word.
  static constexpr int kParts = 1, kChunk = 2 * LANES;

  static INLINE Floats part(Words words, int) { return Floats(words); }
  static INLINE Floats sorted(const Bfloat16* chunk, int) { return load<Floats>(chunk); }
  static INLINE Floats add(Floats sum, Floats w, Floats x) { return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x)); }
};
#endif

INLINE Four fold(Floats x) {
  Four sum = load<Four>(&x);
  UNROLL for (int at = 1; at < LANES / 4; ++at) sum += Four{x[4 * at], x[4 * at + 1], x[4 * at + 2], x[4 * at + 3]};
  return sum;
}

INLINE Four add_pairs(Four a, Four b) { return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]}; }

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
  float flat[kMostOutsATask][kRows];
  std::memcpy(flat, sums, sizeof sums);
  for (Index out = 0; out < outs; ++out)
    UNROLL for (int row = 0; row < Rows; ++row) store(y + row * width + out, flat[out][row]);
  return ahead;
}

// A step's padding is rows of zeros at its end, and costs nothing.
template <class X>
Index rows_in_use(const X* x, Index rows, Index in) {
  for (; rows; --rows) {
    uint32_t bits = 0;
    for (Index at = (rows - 1) * in; at < rows * in; ++at) bits |= __builtin_bit_cast(uint32_t, widen(x[at]));
    if (bits << 1) break;
  }
  return rows;
}

template <class X, class W, class Y>
void run(Threads& threads, const X* x, const W* w, Y* y, Index all_rows, Index in, Index width) {
  using F = Form<X, W>;
  Index rows = rows_in_use(x, all_rows, in), chunks = ceil_div(in, F::kChunk), a_tile = chunks * F::kParts * kRows;
  std::fill(y + rows * width, y + all_rows * width, Y{});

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

  Index outs = rows <= kRows ? 12 : rows <= kRowsATask ? 24 : kMostOutsATask, blocks = ceil_div(width, outs);
  threads.run(blocks * ceil_div(rows, kRowsATask), rows * in * width, [&](Index task, Index next) {
    Index first = task / blocks * kRowsATask, end = std::min(rows, first + kRowsATask), out = task % blocks * outs;
    Ahead ahead{reinterpret_cast<uintptr_t>(w + next % blocks * outs * in),
                uintptr_t(ceil_div(kOuts * sizeof(Floats), ceil_div(end - first, kRows)))};
    for (Index row = first; row < end; row += kRows) {
      constexpr decltype(&strip<F, 1, W, Y>) strips[] = {strip<F, 1>, strip<F, 2>, strip<F, 3>, strip<F, 4>};
      ahead = strips[std::min<Index>(kRows, end - row) - 1](
          sorted + row / kRows * a_tile, w + out * in, y + row * width + out, in, std::min(outs, width - out), width, ahead);
    }
  });
}

}  // namespace product
