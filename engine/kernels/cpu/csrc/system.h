// Every header that a backend needs. They come before its target pragma, which must not apply to them.
#pragma once

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "kernels.h"
#include "pool.h"

#if defined(__SANITIZE_ADDRESS__) // Instrumenting every copy of every loop would take minutes.
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features)                                                                               \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET _Pragma("clang attribute pop")
#else
#define BEGIN_TARGET(features) _Pragma("GCC push_options") PRAGMA(GCC target(features))
#define END_TARGET _Pragma("GCC pop_options")
#endif

// Older compilers know no bfloat16 dot product. They build the AVX2 backend alone.
#if defined(__x86_64__) && (__clang_major__ >= 10 || __GNUC__ >= 11)
#define BUILDS_AVX512
#endif

// Vectors of LANES elements.
#define VECTOR_TYPES                                                                                         \
    typedef float Floats __attribute__((vector_size(4 * LANES)));                                            \
    typedef int32_t Ints __attribute__((vector_size(4 * LANES)));                                            \
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));                                          \
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));                                         \
    typedef int8_t Bytes __attribute__((vector_size(LANES)))
typedef float Quad __attribute__((vector_size(16)));

static inline void *allocate(size_t bytes) { return aligned_alloc(64, ROUND_UP(bytes + 1, 64)); }
