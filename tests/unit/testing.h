/* cmocka, and a seeded random generator for property tests. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#undef fail /* the product has its own */

#define TEST(name) static void name(void **state __attribute__((unused)))

/* A failure shows both texts. */
#define assert_contains(text, words) assert_string_equal(found_in((text), (words)), (words))

static inline const char *found_in(const char *text, const char *words)
{
    return strstr(text, words) ? words : text;
}

static inline unsigned pick(uint64_t *seed, unsigned limit)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)(*seed >> 33) % limit;
}

/* From -1 to 1. */
static inline float noise(uint64_t *seed)
{
    return (float)pick(seed, 2001) / 1000 - 1;
}
