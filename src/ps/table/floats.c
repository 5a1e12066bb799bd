#include "ps/table/floats.h"

#include <stdint.h>

typedef bool float_test(const float *values, size_t count, uint32_t margin);

/* Whether all exponents are at least `margin` below that of infinity. It has no early exit, so that
 * it is vectorised. */
INLINED bool are_below(const float *values, size_t count, uint32_t margin)
{
    const uint32_t exponent = 0x7f800000;
    uint32_t overflows = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        overflows |= (bits & exponent) + (margin << 23); /* into the sign */
    }
    return overflows >> 31 == 0;
}

#define COMPILE(name, level, attributes)                                                      \
    attributes static bool name##_##level(const float *values, size_t count, uint32_t margin) \
    {                                                                                         \
        return name(values, count, margin);                                                   \
    }

COMPILE_FOR_EACH_LEVEL(float_test, are_below)

bool all_summable_at(enum simd_level level, const float *values, size_t count, int summands)
{
    /* A bit for each doubling, and one for rounding. */
    uint32_t margin = summands > 1 ? 2 : 1;
    for (int covered = 1; covered < summands; covered *= 2)
        margin++;
    return are_below_by_level[level](values, count, margin);
}
