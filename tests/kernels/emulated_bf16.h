// Emulates the two instructions of AVX-512 BF16 that the native kernels use, so that any CPU with AVX-512 can test
// their code for it. Unlike the real ones, these keep subnormal numbers.
#include <immintrin.h>

#include <cstdint>

namespace emulated {

using Words = uint32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));

inline __m512 dot_product_of_pairs(__m512 sum, Words a, Words b) {
  sum += __m512(a & 0xffff0000) * __m512(b & 0xffff0000);
  return sum + __m512(a << 16) * __m512(b << 16);
}

inline Halves round_to_bfloat16(__m512 x) {
  Words bits = Words(x);
  Words rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Halves);
}

}  // namespace emulated

#define _mm512_dpbf16_ps(sum, a, b) emulated::dot_product_of_pairs(sum, emulated::Words(a), emulated::Words(b))
#define _mm512_cvtneps_pbh(x) emulated::round_to_bfloat16(x)
#define __AVX512BF16__ 1
