#include "observe/stacks/memory.h"

#include <elf.h>
#include <string.h>

enum {
    MAX_HEADERS = 64,
    MAX_DYNAMIC_ENTRIES = 512,
    MAX_CHAIN = 256,
    /* In struct r_debug and struct link_map, which are the same in glibc and musl. */
    DEBUG_FIRST_LINK = 8,
    LINK_BASE = 0,
    LINK_DYNAMIC = 16,
    LINK_NEXT = 24,
};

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

/* ---- Symbols ---- */

/* The program, or a shared library. */
struct elf_object {
    uint64_t base, symbols, names, gnu_hash, sysv_hash, debug;
};

static struct elf_object read_object(struct remote_memory *memory, uint64_t base, uint64_t dynamic)
{
    struct elf_object object = {.base = base};
    for (uint64_t i = 0; i < MAX_DYNAMIC_ENTRIES; i++) {
        Elf64_Dyn entry;
        memory_read(memory, dynamic + i * sizeof entry, &entry, sizeof entry);
        /* glibc relocates these in place, and musl does not. */
        uint64_t address = entry.d_un.d_ptr + (entry.d_un.d_ptr < base ? base : 0);
        if (entry.d_tag == DT_NULL)
            break;
        if (entry.d_tag == DT_SYMTAB)
            object.symbols = address;
        else if (entry.d_tag == DT_STRTAB)
            object.names = address;
        else if (entry.d_tag == DT_GNU_HASH)
            object.gnu_hash = address;
        else if (entry.d_tag == DT_HASH)
            object.sysv_hash = address;
        else if (entry.d_tag == DT_DEBUG)
            object.debug = entry.d_un.d_ptr;
    }
    return object;
}

static struct elf_object read_program(struct remote_memory *memory, struct elf_program program)
{
    uint64_t base = 0;
    uint64_t dynamic = 0;
    for (uint64_t i = 0; i < program.header_count && i < MAX_HEADERS; i++) {
        Elf64_Phdr header;
        memory_read(memory, program.headers + i * sizeof header, &header, sizeof header);
        if (header.p_type == PT_PHDR)
            base = program.headers - header.p_vaddr;
        else if (header.p_type == PT_DYNAMIC)
            dynamic = header.p_vaddr;
    }
    return dynamic ? read_object(memory, base, base + dynamic) : (struct elf_object){0};
}

static uint64_t address_if_named(struct remote_memory *memory, const struct elf_object *object,
                                 uint64_t index, const char *name)
{
    Elf64_Sym symbol;
    memory_read(memory, object->symbols + index * sizeof symbol, &symbol, sizeof symbol);
    if (symbol.st_shndx == SHN_UNDEF)
        return 0;
    for (size_t i = 0, length = strlen(name); i <= length; i++)
        if (memory_u8(memory, object->names + symbol.st_name + i) != (uint8_t)name[i])
            return 0;
    return object->base + symbol.st_value;
}

static uint64_t find_by_gnu_hash(struct remote_memory *memory, const struct elf_object *object,
                                 const char *name)
{
    uint32_t hash = 5381;
    for (const char *at = name; *at; at++)
        hash = hash * 33 + (uint8_t)*at;
    struct {
        uint32_t buckets, first_symbol, filter_words, filter_shift;
    } table;
    memory_read(memory, object->gnu_hash, &table, sizeof table);
    if (table.buckets == 0)
        return 0;
    uint64_t buckets = object->gnu_hash + sizeof table + 8ULL * table.filter_words;
    uint64_t chains = buckets + 4ULL * table.buckets;
    uint64_t first = memory_u32(memory, buckets + 4ULL * (hash % table.buckets));
    for (uint64_t index = first; first && index < first + MAX_CHAIN; index++) {
        uint32_t link = memory_u32(memory, chains + 4 * (index - table.first_symbol));
        uint64_t address =
            (link | 1) == (hash | 1) ? address_if_named(memory, object, index, name) : 0;
        if (address || (link & 1))
            return address;
    }
    return 0;
}

static uint64_t find_by_sysv_hash(struct remote_memory *memory, const struct elf_object *object,
                                  const char *name)
{
    uint32_t hash = 0;
    for (const char *at = name; *at; at++) {
        hash = (hash << 4) + (uint8_t)*at;
        hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
    }
    uint64_t bucket_count = memory_u32(memory, object->sysv_hash);
    if (bucket_count == 0)
        return 0;
    uint64_t buckets = object->sysv_hash + 8;
    uint64_t index = memory_u32(memory, buckets + 4 * (hash % bucket_count));
    for (int step = 0; index && step < MAX_CHAIN; step++) {
        uint64_t address = address_if_named(memory, object, index, name);
        if (address)
            return address;
        index = memory_u32(memory, buckets + 4 * (bucket_count + index));
    }
    return 0;
}

uint64_t symbol_find(struct remote_memory *memory, struct elf_program program, const char *name,
                     int *objects)
{
    struct elf_object object = read_program(memory, program);
    /* The loader's list begins with the program itself. */
    uint64_t link = object.debug ? memory_u64(memory, object.debug + DEBUG_FIRST_LINK) : 0;
    for (int searched = 1; searched <= *objects; searched++) {
        uint64_t address = object.gnu_hash ? find_by_gnu_hash(memory, &object, name)
                                           : find_by_sysv_hash(memory, &object, name);
        if (address) {
            *objects = searched;
            return address;
        }
        if (!link || !(link = memory_u64(memory, link + LINK_NEXT)))
            break;
        object = read_object(memory, memory_u64(memory, link + LINK_BASE),
                             memory_u64(memory, link + LINK_DYNAMIC));
    }
    return 0;
}
