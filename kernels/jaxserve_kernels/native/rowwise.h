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

INLINE Floats sigmoid(Floats x) {
  const Floats decay = exponential(x < 0 ? x : -x);
  return (x < 0 ? decay : Floats{} + 1) / (1 + decay);
}

// x and y are [rows, width].
template <class T>
void rms_norm(ThreadPool& threads, const T* x, const T* scale, T* y, Index rows, Index width, float eps, float offset) {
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
      store(to + at, to_float(from[at]) * factor * (to_float(scale[at]) + offset));
    }
  });
}

// `activation.py` gives the formula. Without a limit, `limit` is infinite.
struct Activation {
  float slope, cubic, limit, up_offset;
};

// x is [rows, 2, width], the gate and then what it multiplies. y is [rows, width].
template <class T>
void activate(ThreadPool& threads, const T* x, T* y, Index rows, Index width, Activation activation) {
  threads.run(rows, rows * width * 32, [&](Index row, Index) {
    const T* gates = x + row * 2 * width;
    const Floats limit = Floats{} + activation.limit;
    for (Index at = 0; at < width; at += LANES) {
      Floats gate = load_up_to(gates + at, width - at);
      Floats up = load_up_to(gates + width + at, width - at);
      gate = gate > limit ? limit : gate;  // NaN stays NaN.
      up = up > limit ? limit : up;
      up = up < -limit ? -limit : up;
      const Floats logit = gate * (activation.slope + activation.cubic * gate * gate);
      const Floats result = gate * sigmoid(logit) * (up + activation.up_offset);
      store_up_to(y + row * width + at, result, width - at);
    }
  });
}

}  // namespace rowwise
