/* Looks up dynamic symbols in a process's memory, as its loader does. That is quicker than reading
 * its maps, and works when a file has been replaced or is in another mount namespace. */
#pragma once

#include "observe/stacks/memory.h"

/* Where the program's ELF program headers are: AT_PHDR and AT_PHNUM of its auxiliary vector. */
struct elf_program {
    uint64_t headers;
    uint64_t header_count;
};

/* The address of `name` in the first of the program and its libraries to define it, or 0.
 * `*objects` says how many of them to search. It becomes the number that it took to find it. */
uint64_t symbol_find(struct remote_memory *memory, struct elf_program program, const char *name,
                     int *objects);
