/* Run-time dispatch on the CPU's vector instructions. A kernel is written once, compiled for each
 * level, and called through a table that is indexed by simd_best_level(). */
#pragma once

#include <float.h>

enum simd_level {
    SIMD_BASELINE,
    SIMD_AVX2,
    SIMD_AVX512,
};

static inline enum simd_level simd_best_level(void)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl"))
        return SIMD_AVX512;
    if (__builtin_cpu_supports("avx2"))
        return SIMD_AVX2;
#endif
    return SIMD_BASELINE;
}

#define INLINED static inline __attribute__((always_inline))

/* Makes the table `step_by_level` of functions of `type`. The caller defines COMPILE(step, level,
 * attributes) to make one of them. */
#if defined(__x86_64__)
#define COMPILE_FOR_EACH_LEVEL(type, step)                                            \
    COMPILE(step, baseline, )                                                         \
    COMPILE(step, avx2, __attribute__((target("avx2"))))                              \
    COMPILE(step, avx512, __attribute__((target("avx512f,avx512vl"))))                \
    static __typeof__(type) *const step##_by_level[] = {step##_baseline, step##_avx2, \
                                                        step##_avx512};
#else
#define COMPILE_FOR_EACH_LEVEL(type, step) \
    COMPILE(step, baseline, )              \
    static __typeof__(type) *const step##_by_level[] = {step##_baseline};
#endif

/* Saturates a sum of squares: a finite gradient's square can overflow, and a row never recovers
 * from an infinite sum. */
INLINED float saturate(float squares)
{
    return squares < FLT_MAX ? squares : FLT_MAX;
}
