// The primitives of `backend.h` in AVX-512 with VNNI.
enum { LANES = 16, TILE_VECTORS = 2, TILE_ROWS = 12, INT4_TILE_ROWS = 6, ATTENTION_ROWS = 4 };
VECTOR_TYPES;

INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE bool any(Ints flags) { return _mm512_test_epi32_mask((__m512i)flags, (__m512i)flags); }
INLINE Floats from_float16(Halves values) { return _mm512_cvtph_ps((__m256i)values); }
INLINE Halves to_float16(Floats values) { return (Halves)_mm512_maskz_cvtps_ph(0xFFFF, values, 0); }
INLINE Words widen(Halves values) { return (Words)_mm512_cvtepu16_epi32((__m256i)values); }
INLINE Ints load_int8(const void *source) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source)); }

INLINE Floats from_uint4(Words codes) {
    return _mm512_permutexvar_ps((__m512i)codes,
                                 (Floats){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
}
INLINE Floats from_e2m1(Words codes) {
    Floats values = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)codes, values);
}

INLINE Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
    __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE Ints begin_dots(Ints total) { return total; }
INLINE Ints add_dots(Ints partial, Words nibbles, int32_t inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)nibbles, _mm512_set1_epi32(inputs));
}
INLINE Ints end_dots(Ints total, Ints partial) {
    (void)total;
    return partial;
}
