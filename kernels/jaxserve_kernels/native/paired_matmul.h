// The matmul of more than a few rows, with AVX-512's bfloat16 instructions. Each row has a lane, and each pair of
// weights is read in place.
#pragma once
#ifdef __AVX512BF16__

#include "threads.h"

namespace paired {

constexpr Index kFewRows = 8;
constexpr Index kOuts = 48;
constexpr Index kVectors = 4;
constexpr Index kPanel = kVectors * LANES;  // A panel is this many rows of x.
constexpr Index kPanelsPerTask = 8;

INLINE __mmask16 first_lanes(Index count) { return count < LANES ? (1 << count) - 1 : 0xffff; }
INLINE void store(float* to, Floats x, __mmask16 lanes) { _mm512_mask_storeu_ps(to, lanes, x); }
INLINE void store(Bfloat16* to, Floats x, __mmask16 lanes) {
  _mm256_mask_storeu_epi16(to, lanes, __m256i(_mm512_cvtneps_pbh(x)));
}

// Multiplies one panel, x[pairs, Vectors]. Meanwhile it prefetches `prefetch_step` bytes for each pair of weights.
template <int Vectors, class Y>
void multiply_panel(const Floats* x, const float* w, Y* y, Index rows, Index pairs, Index outs, Index out_features,
                    uintptr_t prefetch_address, Index prefetch_step) {
  constexpr int kTile = Vectors == 1 ? 8 : 6;
  Floats sums[Vectors][kOuts] = {};
  for (Index out = 0; out < outs; out += kTile) {
    Floats tile_sums[kTile][Vectors] = {};
    const float* from[kTile];
    UNROLL for (int i = 0; i < kTile; ++i) {
      from[i] = w + std::min(out + i, outs - 1) * pairs;
    }
    for (Index k = 0; k < pairs; ++k, prefetch_address += prefetch_step * kTile) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), 0, 2);
      UNROLL for (int i = 0; i < kTile; ++i) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
          tile_sums[i][v] = multiply_add<true>(tile_sums[i][v], x[k * Vectors + v], broadcast(from[i] + k));
        }
      }
    }
    UNROLL for (int i = 0; i < kTile; ++i) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[v][out + i] = tile_sums[i][v];
      }
    }
  }
  for (Index row = 0; row < rows; row += LANES) {
    for (Index out = 0; out < outs; out += LANES) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) {
        square[i] = sums[row / LANES][out + i];
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) {
        if (row + i < rows) {
          store(y + (row + i) * out_features + out, square[i], first_lanes(outs - out));
        }
      }
    }
  }
}

template <class Y>
void run(ThreadPool& threads, const Bfloat16* x, const Bfloat16* w, Y* y, Index rows, Index in, Index out_features) {
  const Index pairs = in / 2;
  const Index panels = ceil_div(rows, kPanel);
  const Index blocks = ceil_div(out_features, kOuts);
  auto vectors = [&](Index index) { return std::min(kVectors, ceil_div(rows - index * kPanel, LANES)); };
  static thread_local std::vector<Floats> scratch;
  Floats* x_transposed = scratch_buffer(scratch, ceil_div(rows, LANES) * pairs);
  threads.run(ceil_div(rows, LANES), rows * in * 8, [&](Index vector, Index) {
    const Index row = vector * LANES;
    const Index index = vector / kVectors;
    const Index stride = vectors(index);
    Floats* to = x_transposed + index * kVectors * pairs + vector % kVectors;
    for (Index at = 0; at < pairs; at += LANES) {
      Floats square[LANES];
      UNROLL for (int i = 0; i < LANES; ++i) {
        square[i] =
            row + i < rows ? _mm512_maskz_loadu_ps(first_lanes(pairs - at), x + (row + i) * in + 2 * at) : Floats{};
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; ++i) {
        if (at + i < pairs) {
          to[(at + i) * stride] = square[i];
        }
      }
    }
  });

  const Index groups = ceil_div(panels, kPanelsPerTask);
  threads.run(blocks * groups, rows * in * out_features, [&](Index task, Index next) {
    constexpr decltype(&multiply_panel<1, Y>) versions[kVectors] = {multiply_panel<1>, multiply_panel<2>,
                                                                    multiply_panel<3>, multiply_panel<4>};
    const Index out = task % blocks * kOuts;
    const Index begin = task / blocks * panels / groups;
    const Index end = (task / blocks + 1) * panels / groups;
    const uintptr_t next_weights = uintptr_t(w + next % blocks * kOuts * in);
    for (Index index = begin, row = begin * kPanel; index < end; ++index, row += kPanel) {
      versions[vectors(index) - 1](x_transposed + index * kVectors * pairs,
                                   reinterpret_cast<const float*>(w + out * in), y + row * out_features + out,
                                   std::min(kPanel, rows - row), pairs, std::min(kOuts, out_features - out),
                                   out_features, next_weights, index + 1 == end ? 4 : 0);
    }
  });
}

}  // namespace paired
#endif
