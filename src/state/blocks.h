/* The loops over a tensor's bytes. They go block by block, so that a block is read from memory once
 * and is then in the cache for its checksum and its other checks.
 *
 * A tensor's checksum is the sum of its blocks' XXH3 hashes, each seeded with the block's index.
 * So threads can share a tensor out. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BLOCK_BYTES = 128 * 1024
};

struct dtype {
    const char *name;
    size_t size;
    size_t float_size; /* of each number in it, or 0 if they cannot be NaN */
    uint64_t exponent; /* the mask of those bits */
};

/* NULL if safetensors has no such type. */
const struct dtype *dtype_find(const char *name);

/* The length of the block that starts at `at`, in a tensor of `bytes`. */
static inline size_t block_length(uint64_t bytes, uint64_t at)
{
    return bytes - at < BLOCK_BYTES ? (size_t)(bytes - at) : BLOCK_BYTES;
}

/* Of the part of a tensor that starts at `at`, which is a multiple of BLOCK_BYTES. */
uint64_t blocks_checksum(const void *data, uint64_t bytes, uint64_t at);
/* Copies past the cache, which the destination would only fill. */
void block_copy(void *to, const void *from, size_t length);
/* False if it holds NaN or +inf. */
bool block_is_finite(const void *data, size_t length, const struct dtype *dtype);

uint64_t block_hash_avx2(const void *data, size_t length, uint64_t seed);

/* Gets the pages of new memory in one call, and not by a fault for each, from Linux 5.14 on. */
void memory_populate(void *start, size_t bytes);
