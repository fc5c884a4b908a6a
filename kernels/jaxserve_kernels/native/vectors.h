// Defines the widest SIMD vectors that the compiler may use, bfloat16, and the small operations on both.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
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
using HalfWords = uint16_t __attribute__((vector_size(2 * LANES)));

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
INLINE To bit_cast(From x) {
  return load<To>(&x);
}

// Keeps a vector in a register. GCC would load it again for each use, and a core can do fewer loads in a cycle than
// multiplications.
INLINE Floats in_register(Floats x) {
#if defined(__AVX512F__) || (defined(__AVX__) && LANES == 8)
  asm("" : "+v"(x));
#endif
  return x;
}

// Converts to float32.
INLINE float to_float(float x) { return x; }
INLINE float to_float(int8_t x) { return x; }
INLINE float to_float(Bfloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

INLINE void store(float* to, float x) { *to = x; }
INLINE void store(Bfloat16* to, float x) {
  uint32_t bits = bit_cast<uint32_t>(x);
  // This rounds to the nearest, and a tie to even. NaN stays NaN.
  to->bits = (x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
}

// These do the same for LANES numbers. Compilers vectorise a loop of so few badly, or not at all.
INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
INLINE Floats load_floats(const Bfloat16* from) {
  return Floats(__builtin_convertvector(load<HalfWords>(from), Words) << 16);
}

INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
INLINE void store(Bfloat16* to, Floats x) {
  Words bits = Words(x);
  Words rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : Words{} + 0x7fc00000;
  HalfWords halves = __builtin_convertvector(rounded >> 16, HalfWords);
  std::memcpy(to, &halves, sizeof halves);
}

template <class To, class From>
INLINE void convert(To* __restrict to, const From* __restrict from, Index count) {
  for (Index i = 0; i < count; ++i) {
    store(to + i, to_float(from[i]));
  }
}

// Takes words that each hold 4 / sizeof(T) numbers, and returns one of those from every word.
template <class T>
INLINE Floats widen(Words words, int index) {
  if constexpr (std::is_same_v<T, float>) {
    return Floats(words);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return Floats(index ? words & 0xffff0000 : words << 16);
  } else {
    return __builtin_convertvector(Ints(words << (24 - 8 * index)) >> 24, Floats);
  }
}

// Takes alternate runs of Run lanes from a and from b: the even runs of both, or with Odd their odd runs.
template <int Run, bool Odd, int... Lane>
INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((Lane & Run ? LANES + Lane - Run : Lane) + Odd * Run)...);
#else
  return __builtin_shuffle(a, b, Ints{((Lane & Run ? LANES + Lane - Run : Lane) + Odd * Run)...});
#endif
}

template <int Run, bool Odd>
INLINE Floats interleave(Floats a, Floats b) {
  return interleave<Run, Odd>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int Run = LANES / 2>
INLINE void transpose(Floats (&square)[LANES]) {
  UNROLL for (int i = 0; i < LANES; ++i) {
    if (!(i & Run)) {
      Floats even_runs = interleave<Run, false>(square[i], square[i + Run]);
      square[i + Run] = interleave<Run, true>(square[i], square[i + Run]);
      square[i] = even_runs;
    }
  }
  if constexpr (Run > 1) {
    transpose<Run / 2>(square);
  }
}

// Returns the sum of the lanes of vector i in lane i. It overwrites the vectors.
template <int Run = LANES / 2>
INLINE Floats sum_each(Floats (&vectors)[LANES]) {
  UNROLL for (int i = 0; i < Run; ++i) {
    Floats a = vectors[i];
    Floats b = vectors[i + Run];
    vectors[i] = interleave<Run, false>(a, b) + interleave<Run, true>(a, b);
  }
  if constexpr (Run > 1) {
    return sum_each<Run / 2>(vectors);
  }
  return vectors[0];
}

INLINE float sum_lanes(Floats x) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < LANES; ++lane) {
    sum += x[lane];
  }
  return sum;
}

// Returns the largest number of x in every lane.
template <int Run = LANES / 2>
INLINE Floats largest(Floats x) {
  Floats even_runs = interleave<Run, false>(x, x);
  Floats odd_runs = interleave<Run, true>(x, x);
  Floats larger = even_runs > odd_runs ? even_runs : odd_runs;
  if constexpr (Run > 1) {
    return largest<Run / 2>(larger);
  }
  return larger;
}

// AVX-512 BF16 has one instruction for the dot product of two pairs of bfloat16. With it, a lane holds such a pair.
#ifdef __AVX512BF16__
template <class T>
constexpr bool kPaired = std::is_same_v<T, Bfloat16>;
#else
template <class T>
constexpr bool kPaired = false;
#endif

template <bool Paired>
INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
  if constexpr (Paired) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
#endif
  return sum + a * b;
}

// Returns the four bytes at `from` in every lane.
INLINE Floats broadcast(const void* from) { return Floats(Words{} + load<uint32_t>(from)); }

INLINE Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }

// Returns a scratch buffer of at least `count` elements. It never shrinks, since fresh memory would fault on every page
// at every call.
template <class T>
T* scratch_buffer(std::vector<T>& scratch, Index count) {
  if (Index(scratch.size()) < count) {
    scratch.resize(count);
  }
  return scratch.data();
}

// Returns exp(x) for x <= 0, to float32's precision. NaN stays NaN. Below -60 it returns 0, so that multiplying by it
// gives no subnormal number.
INLINE Floats exponential(Floats x) {
  constexpr float kRoundingBias = 12582912;  // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
  Floats shifted = x * 1.44269504f + kRoundingBias;
  Floats n = shifted - kRoundingBias;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first multiplies exactly.
  Floats series = (((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
  return x < -60 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// The register-tiled inner loop of a matmul: sums[i] += a[i * i_stride + k * k_stride] * b[k], for all i and k.
template <bool Paired, int Tile, int Vectors>
INLINE void multiply(Floats (&sums)[Tile][Vectors], const float* a, Index i_stride, Index k_stride,
                     const Floats (*b)[Vectors], Index count) {
  _Pragma("GCC unroll 2") for (Index k = 0; k < count; ++k, a += k_stride) {
    UNROLL for (int i = 0; i < Tile; ++i) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[i][v] = multiply_add<Paired>(sums[i][v], broadcast(a + i * i_stride), b[k][v]);
      }
    }
  }
}
