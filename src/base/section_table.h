/* A worker's sections, which follow its heartbeats in the same mapped file. As there, no lock is
 * taken, and an entry that was read while half written fails its checksum. */
#pragma once

#include "base/heartbeat_file.h"

#include <stdbool.h>

enum {
    SECTION_NAME_SIZE = 64,
    MAX_OPEN_SECTIONS = 32,
    MAX_SECTION_NAMES = 32,
};

/* Times are nanoseconds on CLOCK_MONOTONIC. */
struct section_entry {
    int64_t began_at;
    int64_t timeout; /* 0 for none */
    int32_t pid, session;
    uint32_t is_saving;
    uint32_t is_in_background; /* in a thread that is not its process's first */
    char name[SECTION_NAME_SIZE];
};

struct section_slot {
    uint64_t number; /* counted from 1; 0 while the slot is free */
    uint64_t check;
    struct section_entry entry;
};

/* Of the sections of one name that have ended. */
struct section_total {
    uint64_t name_hash; /* 0 while it is free */
    uint64_t count;
    int64_t time, longest;
    char name[SECTION_NAME_SIZE];
};

struct section_table {
    uint64_t begun;
    int64_t changed_at;       /* when one last began or ended, but for those in the background */
    int64_t shortest_timeout; /* of all so far, or 0 */
    struct section_slot slots[MAX_OPEN_SECTIONS];
    struct section_total totals[MAX_SECTION_NAMES];
};

/* The whole file that LONGBOAT_HEARTBEAT names. */
struct progress_file {
    struct heartbeat_file beats;
    uint16_t expects_beats;
    uint16_t has_unnumbered_beats;
    uint32_t signal_waits; /* set by the launcher while it defers a stop signal for a save */
    struct section_table sections;
};

/* 64-bit FNV-1a, but never 0. It is part of the file's format. */
uint64_t section_hash(const void *bytes, uint64_t length);

/* Returns the section's number, or 0 if too many are open. */
uint64_t section_table_begin(struct section_table *table, const struct section_entry *entry);
/* Does nothing unless the process `pid` began that section, and it is open. */
void section_table_end(struct section_table *table, uint64_t number, int32_t pid, int64_t now);

/* Returns whether `timeout` is shorter than all before it. */
bool section_table_note_timeout(struct section_table *table, int64_t timeout);
bool section_table_is_saving(const struct section_table *table);
