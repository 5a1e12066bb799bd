/* Reads another process's memory through a small direct-mapped cache, and looks up dynamic symbols
 * in it. The contents are untrusted, and may change between two reads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MEMORY_BLOCK = 512, /* divides every page size, so a block is mapped whole or not at all */
    MEMORY_CACHED_BLOCKS = 64,
};

/* Reads the MEMORY_BLOCK bytes at `address`, which is a multiple of that. */
typedef bool block_reader(void *context, uint64_t address, uint8_t *block);

struct remote_memory {
    block_reader *read_block;
    void *context;
    long reads_left; /* bounds the work, whatever the pointers say */
    bool failed;     /* set by a read that fails, so that one check can follow many reads */
    uint64_t cached[MEMORY_CACHED_BLOCKS];
    uint8_t blocks[MEMORY_CACHED_BLOCKS][MEMORY_BLOCK];
};

/* Clears the cache and `failed`. */
void memory_refresh(struct remote_memory *memory);

/* Each gives zeroes for what cannot be read. */
void memory_read(struct remote_memory *memory, uint64_t address, void *to, size_t length);
uint64_t memory_u64(struct remote_memory *memory, uint64_t address);
uint32_t memory_u32(struct remote_memory *memory, uint64_t address);
uint8_t memory_u8(struct remote_memory *memory, uint64_t address);

/* Where the program's ELF program headers are: AT_PHDR and AT_PHNUM of its auxiliary vector. */
struct elf_program {
    uint64_t headers;
    uint64_t header_count;
};

/* The address of `name` in the first of the program and its libraries to define it, or 0.
 * `*objects` says how many of them to search. It becomes the number that it took to find it.
 * It searches memory as the loader does, which is quicker than reading the process's maps, and
 * works when a file has been replaced or is in another mount namespace. */
uint64_t symbol_find(struct remote_memory *memory, struct elf_program program, const char *name,
                     int *objects);
