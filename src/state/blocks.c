#include "state/blocks.h"

#include "base/text.h"
#include "ps/checkpoint/checksum.h"
#include "ps/rules/simd.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum {
    CACHE_LINE = 64,
    MIN_STREAMED_BYTES = 4096,
};

static const struct dtype dtypes[] = {
    {.name = "F32", .size = 4, .float_size = 4, .exponent = 0x7f800000},
    {.name = "BF16", .size = 2, .float_size = 2, .exponent = 0x7f80},
    {.name = "F16", .size = 2, .float_size = 2, .exponent = 0x7c00},
    {.name = "F64", .size = 8, .float_size = 8, .exponent = 0x7ff0000000000000},
    {.name = "C64", .size = 8, .float_size = 4, .exponent = 0x7f800000},
    {.name = "I64", .size = 8},
    {.name = "U64", .size = 8},
    {.name = "I32", .size = 4},
    {.name = "U32", .size = 4},
    {.name = "I16", .size = 2},
    {.name = "U16", .size = 2},
    {.name = "I8", .size = 1},
    {.name = "U8", .size = 1},
    {.name = "BOOL", .size = 1},
    {.name = "F8_E4M3", .size = 1},
    {.name = "F8_E5M2", .size = 1},
    {.name = "F8_E8M0", .size = 1},
};

const struct dtype *dtype_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (text_equal(name, dtypes[i].name))
            return &dtypes[i];
    return NULL;
}

uint64_t blocks_checksum(const void *data, uint64_t bytes, uint64_t at)
{
    bool has_avx2 = simd_best_level() >= SIMD_AVX2;
    uint64_t sum = 0;
    for (uint64_t done = 0; done < bytes; done += BLOCK_BYTES) {
        const char *block = (const char *)data + done;
        size_t length = block_length(bytes, done);
        uint64_t index = (at + done) / BLOCK_BYTES;
        sum += has_avx2 ? block_hash_avx2(block, length, index)
                        : XXH3_64bits_withSeed(block, length, index);
    }
    return sum;
}

void memory_populate(void *start, size_t bytes)
{
    size_t into_page = (uintptr_t)start % (uintptr_t)getpagesize();
    madvise((char *)start - into_page, bytes + into_page, MADV_POPULATE_WRITE);
}

void block_copy(void *to, const void *from, size_t length)
{
    size_t done = 0;
#if defined(__x86_64__)
    if (length >= MIN_STREAMED_BYTES) {
        done = -(uintptr_t)to % CACHE_LINE;
        memcpy(to, from, done);
        for (; done + CACHE_LINE <= length; done += CACHE_LINE) {
            const __m128i *source = (const void *)((const char *)from + done);
            __m128i *target = (void *)((char *)to + done);
            for (size_t i = 0; i < CACHE_LINE / sizeof *source; i++)
                _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
        }
        _mm_sfence();
    }
#endif
    memcpy((char *)to + done, (const char *)from + done, length - done);
}

/* Read as signed integers, +inf and the positive NaNs are the highest. Read as unsigned ones, only
 * the negative NaNs are above -inf. A maximum has no branch, so the loop is vectorised. */
#define DEFINE_IS_FINITE(bits)                                                        \
    INLINED bool is_finite_##bits(const char *data, size_t length, uint64_t exponent) \
    {                                                                                 \
        const uint##bits##_t sign = (uint##bits##_t)1 << ((bits)-1);                  \
        int##bits##_t highest_signed = 0;                                             \
        uint##bits##_t highest = 0;                                                   \
        for (size_t at = 0; at + sizeof highest <= length; at += sizeof highest) {    \
            uint##bits##_t number;                                                    \
            memcpy(&number, data + at, sizeof number);                                \
            int##bits##_t as_signed = (int##bits##_t)number;                          \
            highest = number > highest ? number : highest;                            \
            highest_signed = as_signed > highest_signed ? as_signed : highest_signed; \
        }                                                                             \
        return (uint64_t)highest_signed < exponent && highest <= (sign | exponent);   \
    }
DEFINE_IS_FINITE(16)
DEFINE_IS_FINITE(32)
DEFINE_IS_FINITE(64)

INLINED bool is_finite(const void *data, size_t length, const struct dtype *dtype)
{
    switch (dtype->float_size) {
    case 2:
        return is_finite_16(data, length, dtype->exponent);
    case 4:
        return is_finite_32(data, length, dtype->exponent);
    case 8:
        return is_finite_64(data, length, dtype->exponent);
    default:
        return true;
    }
}

#define COMPILE(step, level, attributes)                                   \
    attributes static bool step##_##level(const void *data, size_t length, \
                                          const struct dtype *dtype)       \
    {                                                                      \
        return step(data, length, dtype);                                  \
    }
COMPILE_FOR_EACH_LEVEL(block_is_finite, is_finite)

bool block_is_finite(const void *data, size_t length, const struct dtype *dtype)
{
    return is_finite_by_level[simd_best_level()](data, length, dtype);
}
