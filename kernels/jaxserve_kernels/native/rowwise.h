// The norm and the activation between a layer's matmuls. XLA would run them as several kernels each, on one thread.
#pragma once

#include <cmath>

#include "threads.h"

namespace rowwise {

// Loads up to LANES numbers. The lanes past `count` are zero.
template <class T>
INLINE Floats load_up_to(const T* from, Index count) {
  if (count >= LANES) {
    return load_floats(from);
  }
  T padded[LANES] = {};
  std::copy_n(from, count, padded);
  return load_floats(padded);
}

template <class T>
INLINE void store_up_to(T* to, Floats x, Index count) {
  if (count >= LANES) {
    return store(to, x);
  }
  T padded[LANES];
  store(padded, x);
  std::copy_n(padded, count, to);
}

// x and y are [rows, width].
template <class T>
void rms_norm(ThreadPool& threads, const T* x, const T* scale, T* y, Index rows, Index width, float eps) {
  threads.run(rows, rows * width * 8, [&](Index row, Index) {
    const T* __restrict from = x + row * width;
    T* __restrict to = y + row * width;
    Floats squares{};
    for (Index at = 0; at < width; at += LANES) {
      Floats numbers = load_up_to(from + at, width - at);
      squares += numbers * numbers;
    }
    const float factor = 1 / std::sqrt(sum_lanes(squares) / width + eps);
    for (Index at = 0; at < width; ++at) {
      store(to + at, to_float(from[at]) * factor * to_float(scale[at]));
    }
  });
}

// x is [rows, 2, width], the gate and then what it multiplies. y is [rows, width].
template <class T>
void gated_silu(ThreadPool& threads, const T* x, T* y, Index rows, Index width) {
  threads.run(rows, rows * width * 32, [&](Index row, Index) {
    const T* gates = x + row * 2 * width;
    for (Index at = 0; at < width; at += LANES) {
      const Floats gate = load_up_to(gates + at, width - at);
      const Floats decay = exponential(gate < 0 ? gate : -gate);
      const Floats sigmoid = (gate < 0 ? decay : Floats{} + 1) / (1 + decay);
      const Floats result = gate * sigmoid * load_up_to(gates + width + at, width - at);
      store_up_to(y + row * width + at, result, width - at);
    }
  });
}

}  // namespace rowwise
