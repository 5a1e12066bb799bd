/* xxHash chooses its instructions when it is compiled, so this file compiles it a second time. */
#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC target("avx2")
#endif

#include "ps/checkpoint/checksum.h"
#include "state/blocks.h"

uint64_t block_hash_avx2(const void *data, size_t length, uint64_t seed)
{
    return XXH3_64bits_withSeed(data, length, seed);
}
