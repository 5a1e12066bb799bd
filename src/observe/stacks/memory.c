#include "observe/stacks/memory.h"

#include <string.h>

void memory_refresh(struct remote_memory *memory)
{
    memset(memory->cached, 0, sizeof memory->cached);
    memory->failed = false;
}

static const uint8_t *block_at(struct remote_memory *memory, uint64_t start)
{
    if (start == 0 || memory->reads_left <= 0)
        return NULL;
    memory->reads_left--;
    size_t slot = start / MEMORY_BLOCK % MEMORY_CACHED_BLOCKS;
    if (memory->cached[slot] != start)
        memory->cached[slot] =
            memory->read_block(memory->context, start, memory->blocks[slot]) ? start : 0;
    return memory->cached[slot] ? memory->blocks[slot] : NULL;
}

void memory_read(struct remote_memory *memory, uint64_t address, void *to, size_t length)
{
    for (size_t done = 0; done < length;) {
        size_t within = (address + done) % MEMORY_BLOCK;
        const uint8_t *block = block_at(memory, address + done - within);
        if (!block) {
            memory->failed = true;
            memset(to, 0, length);
            return;
        }
        size_t part = MEMORY_BLOCK - within < length - done ? MEMORY_BLOCK - within : length - done;
        memcpy((uint8_t *)to + done, block + within, part);
        done += part;
    }
}

uint64_t memory_u64(struct remote_memory *memory, uint64_t address)
{
    uint64_t value;
    memory_read(memory, address, &value, sizeof value);
    return value;
}

uint32_t memory_u32(struct remote_memory *memory, uint64_t address)
{
    uint32_t value;
    memory_read(memory, address, &value, sizeof value);
    return value;
}

uint8_t memory_u8(struct remote_memory *memory, uint64_t address)
{
    uint8_t value;
    memory_read(memory, address, &value, sizeof value);
    return value;
}
