// Chooses among the instruction sets at run time.
#include "system.h"

extern const Backend backend_avx512_bf16, backend_avx512, backend_avx2, backend_portable;

const Backend *tg_backend(int32_t rank) {
    const Backend *usable[4];
    int count = 0;
#if defined(BUILDS_AVX512)
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && __builtin_cpu_supports("avx512bf16"))
        usable[count++] = &backend_avx512_bf16;
    if (avx512)
        usable[count++] = &backend_avx512;
#endif
#if defined(__x86_64__)
    // Every CPU with these has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable[count++] = &backend_avx2;
#endif
    usable[count++] = &backend_portable;
    return rank >= 0 && rank < count ? usable[rank] : NULL;
}
