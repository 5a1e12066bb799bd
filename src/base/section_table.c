#include "base/section_table.h"

#include <string.h>

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define STORE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELEASE)
#define ADD(field, amount) __atomic_add_fetch(&(field), (amount), __ATOMIC_RELAXED)
/* On failure, `seen` becomes what is there. */
#define COMPARE_EXCHANGE(field, seen, value)                                         \
    __atomic_compare_exchange_n(&(field), &(seen), (value), false, __ATOMIC_ACQ_REL, \
                                __ATOMIC_ACQUIRE)

uint64_t section_hash(const void *bytes, uint64_t length)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (uint64_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash ? hash : 1;
}

uint64_t section_table_begin(struct section_table *table, const struct section_entry *entry)
{
    uint64_t number = ADD(table->begun, 1);
    if (!entry->is_in_background)
        STORE(table->changed_at, entry->began_at);
    for (int i = 0; i < MAX_OPEN_SECTIONS; i++) {
        struct section_slot *slot = &table->slots[i];
        uint64_t seen = 0;
        if (!COMPARE_EXCHANGE(slot->number, seen, number))
            continue;
        slot->entry = *entry;
        STORE(slot->check, section_hash(entry, sizeof *entry) ^ number);
        return number;
    }
    return 0;
}

static void add_to_total(struct section_table *table, const char *name, int64_t time)
{
    uint64_t hash = section_hash(name, SECTION_NAME_SIZE);
    for (int i = 0; i < MAX_SECTION_NAMES; i++) {
        struct section_total *total = &table->totals[i];
        uint64_t seen = 0;
        if (COMPARE_EXCHANGE(total->name_hash, seen, hash))
            memcpy(total->name, name, SECTION_NAME_SIZE);
        else if (seen != hash)
            continue;
        ADD(total->count, 1);
        ADD(total->time, time);
        int64_t longest = LOAD(total->longest);
        while (time > longest && !COMPARE_EXCHANGE(total->longest, longest, time))
            continue;
        return;
    }
}

void section_table_end(struct section_table *table, uint64_t number, int32_t pid, int64_t now)
{
    for (int i = 0; number && i < MAX_OPEN_SECTIONS; i++) {
        struct section_slot *slot = &table->slots[i];
        if (LOAD(slot->number) != number || slot->entry.pid != pid)
            continue;
        if (!slot->entry.is_in_background)
            STORE(table->changed_at, now);
        add_to_total(table, slot->entry.name, now - slot->entry.began_at);
        STORE(slot->number, 0);
        return;
    }
}

bool section_table_note_timeout(struct section_table *table, int64_t timeout)
{
    int64_t shortest = LOAD(table->shortest_timeout);
    while (timeout > 0 && (shortest == 0 || timeout < shortest))
        if (COMPARE_EXCHANGE(table->shortest_timeout, shortest, timeout))
            return true;
    return false;
}

bool section_table_is_saving(const struct section_table *table)
{
    for (int i = 0; i < MAX_OPEN_SECTIONS; i++)
        if (LOAD(table->slots[i].number) && LOAD(table->slots[i].entry.is_saving))
            return true;
    return false;
}
