#include "system.h"

#if defined(BUILDS_AVX512)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx2,fma,f16c")
#define BACKEND backend_avx512
#define BACKEND_NAME "avx512"
#include "avx512.h"
#include "backend.h"
END_TARGET
#endif
