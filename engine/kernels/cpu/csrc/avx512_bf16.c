// AVX-512 with the bfloat16 dot product, which does two multiplications a lane.
#include "system.h"

#if defined(BUILDS_AVX512)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,avx2,fma,f16c")
#define BACKEND backend_avx512_bf16
#define BACKEND_NAME "avx512_bf16"
#include "avx512.h"

#define HAS_BFLOAT16_DOT
INLINE Floats add_bfloat16_dots(Floats total, Words weights, int32_t inputs) {
    return _mm512_dpbf16_ps(total, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(inputs));
}

#include "backend.h"
END_TARGET
#endif
