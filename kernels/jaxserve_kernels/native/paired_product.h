// The product of more than a few rows, with AVX-512's bfloat16 instructions. Each row has a lane, and each pair of
// weights is read where it lies.
#pragma once
#ifdef __AVX512BF16__

#include "threads.h"

namespace paired {

constexpr Index kFewRows = 8, kOuts = 48, kVectors = 4, kPanel = kVectors * LANES, kPanelsATask = 8;

INLINE void transpose(Floats (&square)[LANES]) {
  constexpr Ints kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  UNROLL for (int round = 0; round < 4; ++round) {
    Floats mixed[LANES];
    UNROLL for (int i = 0; i < LANES; ++i)
      mixed[i] = _mm512_permutex2var_ps(square[i / 2], __m512i(kLow + i % 2 * 8), square[i / 2 + 8]);
    UNROLL for (int i = 0; i < LANES; ++i) square[i] = mixed[i];
  }
}

INLINE __mmask16 first(Index count) { return count < LANES ? (1 << count) - 1 : 0xffff; }
INLINE void store(float* to, Floats x, __mmask16 lanes) { _mm512_mask_storeu_ps(to, lanes, x); }
INLINE void store(Bfloat16* to, Floats x, __mmask16 lanes) {
  _mm256_mask_storeu_epi16(to, lanes, __m256i(_mm512_cvtneps_pbh(x)));
}

// x is [pairs, Vectors]. Meanwhile it asks memory for what lies at `ahead`: `pace` bytes for each pair of weights.
template <int Vectors, class Y>
void panel(const Floats* x, const float* w, Y* y, Index rows, Index pairs, Index outs, Index width, uintptr_t ahead,
           Index pace) {
  constexpr int kTile = Vectors == 1 ? 8 : 6;
  Floats sums[Vectors][kOuts] = {};
  for (Index out = 0; out < outs; out += kTile) {
    Floats own[kTile][Vectors] = {};
    const float* from[kTile];
    UNROLL for (int i = 0; i < kTile; ++i) from[i] = w + std::min(out + i, outs - 1) * pairs;
    for (Index k = 0; k < pairs; ++k, ahead += pace * kTile) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      UNROLL for (int i = 0; i < kTile; ++i)
        UNROLL for (int v = 0; v < Vectors; ++v) own[i][v] = add_product<true>(own[i][v], x[k * Vectors + v], spread(from[i] + k));
    }
    UNROLL for (int i = 0; i < kTile; ++i) UNROLL for (int v = 0; v < Vectors; ++v) sums[v][out + i] = own[i][v];
  }
  for (Index row = 0; row < rows; row += LANES)
    for (Index out = 0; out < outs; out += LANES) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) square[i] = sums[row / LANES][out + i];
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i)
        if (row + i < rows) store(y + (row + i) * width + out, square[i], first(outs - out));
    }
}

template <class Y>
void run(Threads& threads, const Bfloat16* x, const Bfloat16* w, Y* y, Index rows, Index in, Index width) {
  const Index pairs = in / 2, panels = ceil_div(rows, kPanel), blocks = ceil_div(width, kOuts);
  auto vectors = [&](Index index) { return std::min(kVectors, ceil_div(rows - index * kPanel, LANES)); };
  static thread_local std::vector<Floats> kept;
  Floats* turned = at_least(kept, ceil_div(rows, LANES) * pairs);
  threads.run(ceil_div(rows, LANES), rows * in * 8, [&](Index vector, Index) {
    const Index row = vector * LANES, index = vector / kVectors, stride = vectors(index);
    Floats* to = turned + index * kVectors * pairs + vector % kVectors;
    for (Index at = 0; at < pairs; at += LANES) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i)
        square[i] = row + i < rows ? _mm512_maskz_loadu_ps(first(pairs - at), x + (row + i) * in + 2 * at) : Floats{};
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) if (at + i < pairs) to[(at + i) * stride] = square[i];
    }
  });

  const Index groups = ceil_div(panels, kPanelsATask);
  threads.run(blocks * groups, rows * in * width, [&](Index task, Index next) {
    constexpr decltype(&panel<1, Y>) versions[kVectors] = {panel<1>, panel<2>, panel<3>, panel<4>};
    const Index out = task % blocks * kOuts, begin = task / blocks * panels / groups, end = (task / blocks + 1) * panels / groups;
    const uintptr_t coming = uintptr_t(w + next % blocks * kOuts * in);
    for (Index index = begin, row = begin * kPanel; index < end; ++index, row += kPanel)
      versions[vectors(index) - 1](turned + index * kVectors * pairs, reinterpret_cast<const float*>(w + out * in),
                                   y + row * width + out, std::min(kPanel, rows - row), pairs,
                                   std::min(kOuts, width - out), width, coming, index + 1 == end ? 4 : 0);
  });
}

}  // namespace paired
#endif
