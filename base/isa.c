#include "base/isa.h"

#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
#else
#define HAS(feature) false
#endif

Isa isa_best(void) {
    /* Every processor with these two has F16C, which not every compiler can ask about. */
    if (!HAS("avx2") || !HAS("fma"))
        return ISA_NONE;
    return HAS("avx512f") && HAS("avx512bw") ? ISA_AVX512 : ISA_AVX2;
}

bool isa_has_vnni(void) {
    return HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni");
}

bool isa_has_bfloat16(void) {
    return HAS("avx512bf16");
}
