// The primitives of `backend.h` in the compiler's own 128-bit vectors, with tiles for Arm's 32 registers.
#include "system.h"

#define BACKEND backend_portable
#define BACKEND_NAME "portable"

enum { LANES = 4, TILE_VECTORS = 4, TILE_ROWS = 6, INT4_TILE_ROWS = 2, ATTENTION_ROWS = 4 };
VECTOR_TYPES;
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

#if defined(__aarch64__)
#include <arm_neon.h>
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

INLINE Floats splat(float value) { return (Floats){value, value, value, value}; }
INLINE Words blend(Ints first, Words a, Words b) { return ((Words)first & a) | (~(Words)first & b); }
INLINE Floats maximum(Floats a, Floats b) { return (Floats)blend(a > b, (Words)a, (Words)b); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)blend(a < b, (Words)a, (Words)b); }
INLINE bool any(Ints flags) { return flags[0] | flags[1] | flags[2] | flags[3]; }
INLINE Words widen(Halves values) { return __builtin_convertvector(values, Words); }

INLINE Floats from_float16(Halves values) {
    Words bits = widen(values), magnitude = (bits & 0x7FFF) << 13;
    Words finite = (Words)((Floats)magnitude * 0x1p112f);
    return (Floats)(blend(magnitude < 0x0F800000, finite, magnitude | 0x7F800000) | (bits & 0x8000) << 16);
}

INLINE Halves to_float16(Floats values) {
    Words bits = (Words)values, magnitude = bits & 0x7FFFFFFF;
    Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Adding a half leaves a small value's last place at float16's, and rounds there.
    Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3F000000;
    Words beyond = ((Words)(magnitude > 0x7F800000) & 0x200) | 0x7C00;
    Words result = blend(magnitude < 113 << 23, subnormal, blend(magnitude < 143 << 23, normal, beyond));
    return __builtin_convertvector(result | (bits >> 16 & 0x8000), Halves);
}

INLINE Ints load_int8(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return (Ints)((Words){word, word, word, word} << (Words){24, 16, 8, 0}) >> 24;
}

INLINE Floats from_uint4(Words codes) { return __builtin_convertvector((Ints)(codes & 15), Floats); }
INLINE Floats from_e2m1(Words codes) {
    Words level = codes & 7;
    Words magnitude = blend(level < 2, (Words)(from_uint4(level) * 0.5f), (level << 22) + (126 << 23));
    return (Floats)(magnitude | codes >> 3 << 31);
}

INLINE Quad sum_each(Floats a, Floats b, Floats c, Floats d) {
    Quad ab = (Quad){a[0], a[2], b[0], b[2]} + (Quad){a[1], a[3], b[1], b[3]};
    Quad cd = (Quad){c[0], c[2], d[0], d[2]} + (Quad){c[1], c[3], d[1], d[3]};
    return (Quad){ab[0], ab[2], cd[0], cd[2]} + (Quad){ab[1], ab[3], cd[1], cd[3]};
}

// Partial sums are pairs of 16-bit integers.
INLINE Ints begin_dots(Ints total) { return total & 0; }
INLINE Ints add_dots(Ints partial, Words nibbles, int32_t inputs) {
    Shorts weights = (Shorts)nibbles, values = (Shorts)(Ints){inputs, inputs, inputs, inputs};
    Shorts even = (Shorts)((UnsignedShorts)values << 8) >> 8;
    return (Ints)((Shorts)partial + (weights & 0xFF) * even + (weights >> 8) * (values >> 8));
}
INLINE Ints end_dots(Ints total, Ints partial) {
    return total + ((Ints)((Words)partial << 16) >> 16) + (partial >> 16);
}

#include "backend.h"
