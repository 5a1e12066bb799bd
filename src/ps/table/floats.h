/* Loops over floats on the hot path. */
#pragma once

#include "ps/rules/simd.h"

#include <stdbool.h>
#include <string.h>

/* Whether a sum of `summands` values of these magnitudes is sure to be finite. With 0 or 1, whether
 * all are finite. */
bool all_summable_at(enum simd_level level, const float *values, size_t count, int summands);

static inline bool all_summable(const float *values, size_t count, int summands)
{
    return all_summable_at(simd_best_level(), values, count, summands);
}

static inline bool all_finite(const float *values, size_t count)
{
    return all_summable(values, count, 1);
}

/* For a row of a common width, a call of memcpy() would take longer than the copy. */
static inline void copy_floats(float *to, const float *from, size_t count)
{
    if (count == 16)
        memcpy(to, from, 16 * sizeof *to);
    else if (count == 8)
        memcpy(to, from, 8 * sizeof *to);
    else
        memcpy(to, from, count * sizeof *to);
}
