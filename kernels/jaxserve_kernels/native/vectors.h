// The widest vectors that the compiler may use, and the types that arrays are stored in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

struct Bfloat16 {
  uint16_t bits;
};

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
INLINE To same_bits(From x) {
  return load<To>(&x);
}

// GCC would rather load a vector again for each use, and a core loads fewer a cycle than it multiplies.
INLINE Floats in_register(Floats x) {
#if defined(__AVX512F__) || (defined(__AVX__) && LANES == 8)
  asm("" : "+v"(x));
#endif
  return x;
}

INLINE float widen(float x) { return x; }
INLINE float widen(int8_t x) { return x; }
INLINE float widen(Bfloat16 x) { return same_bits<float>(uint32_t{x.bits} << 16); }

INLINE void store(float* to, float x) { *to = x; }
INLINE void store(Bfloat16* to, float x) {
  uint32_t bits = same_bits<uint32_t>(x);
  to->bits = (x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;  // To the nearest, and a tie to even.
}

// Where one instruction multiplies two pairs of bfloat16 and adds both products, a lane holds such a pair.
#ifdef __AVX512BF16__
template <class T>
constexpr bool kPaired = std::is_same_v<T, Bfloat16>;
#else
template <class T>
constexpr bool kPaired = false;
#endif

template <bool Paired>
INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
  if constexpr (Paired) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return sum + a * b;
}

// The four bytes at `from`, in every lane.
INLINE Floats spread(const void* from) { return Floats(Words{} + load<uint32_t>(from)); }

INLINE Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }

// Grows and never shrinks, since fresh memory would fault on every page at every call.
template <class T>
T* at_least(std::vector<T>& kept, Index count) {
  if (Index(kept.size()) < count) kept.resize(count);
  return kept.data();
}

// e to the x for x <= 0, to float32's precision. NaN stays NaN. Below -60 it is 0, so no product with it is subnormal.
INLINE Floats exponential(Floats x) {
  constexpr float kRounds = 12582912;  // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
  Floats shifted = x * 1.44269504f + kRounds, n = shifted - kRounds;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first multiplies exactly.
  Floats series = (((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
  return x < -60 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// sums[i] += the sum over k of a[i * across + k * along] * b[k], for a tile's worth of i.
template <bool Paired, int Tile, int Vectors>
INLINE void multiply(Floats (&sums)[Tile][Vectors], const float* a, Index across, Index along, const Floats (*b)[Vectors],
                     Index count) {
  _Pragma("GCC unroll 2") for (Index k = 0; k < count; ++k, a += along)
    UNROLL for (int i = 0; i < Tile; ++i)
      UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = add_product<Paired>(sums[i][v], spread(a + i * across), b[k][v]);
}
