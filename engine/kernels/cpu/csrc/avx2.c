// The primitives of `backend.h` in AVX2.
#include "system.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx2,fma,f16c")
#define BACKEND backend_avx2
#define BACKEND_NAME "avx2"

enum { LANES = 8, TILE_VECTORS = 2, TILE_ROWS = 6, INT4_TILE_ROWS = 4, ATTENTION_ROWS = 2 };
VECTOR_TYPES;

INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE bool any(Ints flags) { return _mm256_movemask_ps((__m256)flags); }
INLINE Floats from_float16(Halves values) { return _mm256_cvtph_ps((__m128i)values); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm256_cvtps_ph(values, 0); }
INLINE Words widen(Halves values) { return (Words)_mm256_cvtepu16_epi32((__m128i)values); }
INLINE Ints load_int8(const void *source) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)); }

INLINE Floats from_uint4(Words codes) { return _mm256_cvtepi32_ps((__m256i)(codes & 15)); }
INLINE Floats from_e2m1(Words codes) {
    Floats magnitude = _mm256_permutevar8x32_ps((Floats){0, .5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
    return (Floats)((Words)magnitude | codes >> 3 << 31);
}

INLINE Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
    __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

// Partial sums are pairs of 16-bit integers.
INLINE Ints begin_dots(Ints total) { return total & 0; }
INLINE Ints add_dots(Ints partial, Words nibbles, int32_t inputs) {
    __m256i products = _mm256_maddubs_epi16((__m256i)nibbles, _mm256_set1_epi32(inputs));
    partial = (Ints)_mm256_add_epi16((__m256i)partial, products);
    // Otherwise GCC reorders the sum, and keeps every product of a block on the stack until the end.
    __asm__("" : "+x"(partial));
    return partial;
}
INLINE Ints end_dots(Ints total, Ints partial) {
    return total + (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
}

#include "backend.h"
END_TARGET
#endif
