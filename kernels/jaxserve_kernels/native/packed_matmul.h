// The matmul of more than a few rows, which is bound by arithmetic. Each output has a lane. A task transposes a chunk
// of its weights into float32 once for all its rows, which leaves little but multiply-adds.
#pragma once

#include "threads.h"

namespace packed {

constexpr Index kFewRows = 16;  // Up to this many, transposing the weights costs more than it saves.
// A tile of sums is kRows by kVectors, and stays in registers.
constexpr int kRows = LANES == 16 ? 8 : 4;
constexpr int kVectors = 3;
constexpr Index kOuts = kVectors * LANES;
constexpr Index kDepth = 128;  // The columns in a chunk. Its weights stay in the L1 cache.
constexpr Index kMaxRowsPerTask = 256;

using OutputRun = Floats[kVectors];

// The offsets of a chunk's cache lines from its first weight, and then zeros. Each step of a tile prefetches one.
template <class W>
struct ChunkLines {
  static constexpr Index kLinesPerRow = kDepth * sizeof(W) / 64;
  static constexpr Index kNumTiles = (kOuts * kLinesPerRow + kDepth - 1) / kDepth;
  Index offsets[(kNumTiles + 1) * kDepth] = {};

  explicit ChunkLines(Index in) {
    for (Index line = 0; line < kOuts * kLinesPerRow; ++line) {
      offsets[line] = line / kLinesPerRow * in * sizeof(W) + line % kLinesPerRow * 64;
    }
  }
  const Index* for_tile(Index tile) const { return offsets + std::min(tile, kNumTiles) * kDepth; }
};

// Transposes the first `depth` columns of w[outs, in] into chunk[depth]. Lanes past `outs` get no useful number.
template <class W>
void pack_weights(OutputRun* chunk, const W* w, Index in, Index outs, Index depth) {
  constexpr int kParts = 4 / sizeof(W);
  constexpr Index kColumns = kParts * LANES;
  for (Index column = 0; column < depth; column += kColumns) {
    for (Index vector = 0; vector * LANES < outs; ++vector) {
      const W* from = w + vector * LANES * in + column;
      Index stride = in;
      W edge[LANES][kColumns];
      if (column + kColumns > depth || (vector + 1) * LANES > outs) {
        std::memset(edge, 0, sizeof edge);
        for (Index out = 0; out < std::min<Index>(LANES, outs - vector * LANES); ++out) {
          std::copy_n(from + out * in, std::min(kColumns, depth - column), edge[out]);
        }
        from = edge[0];
        stride = kColumns;
      }
      Floats square[LANES];
      UNROLL for (int out = 0; out < LANES; ++out) {
        square[out] = load<Floats>(from + out * stride);
      }
      transpose(square);
      UNROLL for (int word = 0; word < LANES; ++word) {
        UNROLL for (int part = 0; part < kParts; ++part) {
          chunk[column + word * kParts + part][vector] = widen<W>(Words(square[word]), part);
        }
      }
    }
  }
}

// Adds x[Rows, kDepth] times a chunk to sums[Rows]. Meanwhile it prefetches the next tile's rows of x, and the weights
// at these offsets from `ahead`.
template <int Rows>
void multiply_tile(OutputRun* sums, const float* x, const OutputRun* chunk, Index depth, uintptr_t ahead,
                   const Index* offsets) {
  OutputRun tile[Rows];
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      tile[row][v] = sums[row][v];
    }
  }
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offsets[k]), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(x) + (kDepth + k) * kRows * sizeof(float)), 0, 3);
    OutputRun weights;
    UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = in_register(chunk[k][v]);
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      Floats input = broadcast(x + row * kDepth + k);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        tile[row][v] += input * weights[v];
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = tile[row][v];
    }
  }
}

template <class X, class W, class Y>
void run(ThreadPool& threads, const X* x, const W* w, Y* y, Index rows, Index in, Index out_features) {
  // x becomes [chunks, rows, kDepth] in float32, with a row of zeros if that makes the number of rows even.
  const Index even_rows = rows + rows % 2;
  static thread_local std::vector<float> scratch;
  float* x_chunks = scratch_buffer(scratch, ceil_div(in, kDepth) * even_rows * kDepth);
  threads.run(ceil_div(rows, kRows), rows * in * 8, [&](Index tile, Index) {
    for (Index column = 0; column < in; column += kDepth) {
      const Index depth = std::min(kDepth, in - column);
      for (Index row = tile * kRows; row < std::min(even_rows, (tile + 1) * kRows); ++row) {
        float* to = x_chunks + column * even_rows + row * kDepth;
        if (row == rows) {
          std::fill_n(to, depth, 0);
        } else {
          convert(to, x + row * in + column, depth);
        }
      }
    }
  });

  const Index blocks = ceil_div(out_features, kOuts);
  const Index rows_per_task = ceil_div(ceil_div(rows, ceil_div(rows, kMaxRowsPerTask)), kRows) * kRows;
  const ChunkLines<W> lines(in);
  threads.run(blocks * ceil_div(rows, rows_per_task), rows * in * out_features, [&](Index task, Index next) {
    constexpr decltype(&multiply_tile<2>) versions[] = {multiply_tile<2>, multiply_tile<4>,
                                                        multiply_tile<std::min(6, kRows)>, multiply_tile<kRows>};
    const Index out = task % blocks * kOuts;
    const Index outs = std::min(kOuts, out_features - out);
    const Index first_row = task / blocks * rows_per_task;
    const Index num_rows = std::min(rows_per_task, even_rows - first_row);
    OutputRun sums[kMaxRowsPerTask];
    OutputRun chunk[kDepth];
    std::memset(sums, 0, num_rows * sizeof *sums);
    if (outs < kOuts) {
      std::memset(chunk, 0, sizeof chunk);
    }
    for (Index column = 0; column < in; column += kDepth) {
      const Index depth = std::min(kDepth, in - column);
      pack_weights(chunk, w + out * in + column, in, outs, depth);
      const Index next_weight = column + kDepth < in ? out * in + column + kDepth : next % blocks * kOuts * in;
      for (Index row = 0; row < num_rows; row += kRows) {
        auto version = versions[std::min<Index>(kRows, num_rows - row) / 2 - 1];
        version(sums + row, x_chunks + column * even_rows + (first_row + row) * kDepth, chunk, depth,
                uintptr_t(w) + next_weight * sizeof(W), lines.for_tile(row / kRows));
      }
    }
    for (Index row = 0; row < std::min(num_rows, rows - first_row); ++row) {
      convert(y + (first_row + row) * out_features + out, reinterpret_cast<const float*>(sums[row]), outs);
    }
  });
}

}  // namespace packed
