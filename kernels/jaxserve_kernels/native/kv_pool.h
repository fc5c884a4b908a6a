// Reads and writes the vectors of a KV pool, and applies RoPE. `attention/fp8.py` describes a pool in fp8.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace kv_pool {

// Two codes of fp8: dimension i of a vector in the low byte, and dimension i + dim / 2 in the high byte.
struct Fp8Word {
  uint16_t bits;
};

// Returns how many elements of the pool's type hold one vector.
template <class Pool>
INLINE Index width(Index dim) {
  return std::is_same_v<Pool, Fp8Word> ? dim / 2 : dim;
}

// Takes the code in the low byte. As in the other backends, NaN becomes 480.
INLINE float from_fp8(uint32_t code) {
  uint32_t magnitude = code & 0x7f;
  // A code with an exponent of 0 is a multiple of 2^-9. This avoids subnormal floats, which XLA's threads take for 0.
  uint32_t is_subnormal = -uint32_t{magnitude < 8};
  float as_normal = bit_cast<float>((magnitude << 20) + (120 << 23) + (is_subnormal & 1 << 23));
  float number = as_normal - bit_cast<float>(is_subnormal & 121 << 23);
  return bit_cast<float>(bit_cast<uint32_t>(number) | (code & 0x80) << 24);
}

// Rounds to the nearest code, and a tie to even. A number that is too large becomes the largest one.
INLINE uint32_t to_fp8(float x) {
  constexpr float kLargest = 448;
  constexpr float kSmallestNormal = 1.f / 64;
  constexpr float kSubnormalBias = 16384;  // Adding 2^14 leaves the nearest multiple of 2^-9 in the low bits.
  float magnitude = std::min(std::abs(x), kLargest);
  uint32_t bits = bit_cast<uint32_t>(magnitude);
  uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1) - (120 << 23)) >> 20;
  uint32_t subnormal = bit_cast<uint32_t>(magnitude + kSubnormalBias) & 0xf;
  uint32_t code = x != x ? 0x7f : magnitude < kSmallestNormal ? subnormal : normal;
  return code | (bit_cast<uint32_t>(x) >> 24 & 0x80);
}

// Copies `count` vectors out of a page, converting them as needed. It leaves out the scale of fp8.
template <class To, class Pool>
INLINE void read(To* __restrict to, const Pool* __restrict from, Index count, Index dim) {
  if constexpr (std::is_same_v<To, Pool>) {
    std::copy_n(from, count * dim, to);
  } else if constexpr (std::is_same_v<Pool, Fp8Word>) {
    const Index half = dim / 2;
    for (const Pool* end = from + count * half; from < end; from += half, to += dim) {
      for (Index d = 0; d < half; ++d) {
        store(to + d, from_fp8(from[d].bits));
        store(to + half + d, from_fp8(from[d].bits >> 8));
      }
    }
  } else {
    convert(to, from, count * dim);
  }
}

template <class Pool, class T>
INLINE void write(Pool* __restrict to, const T* __restrict vector, Index dim, float fp8_scale) {
  if constexpr (std::is_same_v<Pool, Fp8Word>) {
    const Index half = dim / 2;
    for (Index d = 0; d < half; ++d) {
      to[d].bits = to_fp8(to_float(vector[d]) / fp8_scale) | to_fp8(to_float(vector[half + d]) / fp8_scale) << 8;
    }
  } else {
    std::copy_n(vector, dim, to);
  }
}

// Applies RoPE to one vector, or copies it if `cos` is null.
template <class T>
INLINE void rotate(T* __restrict to, const T* __restrict from, const float* cos, const float* sin, Index dim) {
  if (!cos) {
    std::copy_n(from, dim, to);
    return;
  }
  const Index half = dim / 2;
  for (Index d = 0; d < half; ++d) {
    float first = to_float(from[d]);
    float second = to_float(from[half + d]);
    store(to + d, first * cos[d] - second * sin[d]);
    store(to + half + d, second * cos[d] + first * sin[d]);
  }
}

}  // namespace kv_pool
