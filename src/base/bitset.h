/* A set of small numbers: local ranks, exit codes, signals, CPUs. */
#pragma once

#include "base/alloc.h"

#include <limits.h>
#include <stdbool.h>

enum {
    BITSET_SIZE = 4096,
    BITSET_WORD_BITS = sizeof(unsigned long) * CHAR_BIT,
};

/* Laid out as the kernel's CPU mask, so that it can be given to sched_setaffinity(). */
struct bitset {
    unsigned long words[BITSET_SIZE / BITSET_WORD_BITS];
};

void bitset_add(struct bitset *set, int number);
bool bitset_has(const struct bitset *set, int number);
int bitset_count(const struct bitset *set);

/* The smallest member that is at least `from`, or -1. */
int bitset_next(const struct bitset *set, int from);

void bitset_unite(struct bitset *set, const struct bitset *other);
void bitset_intersect(struct bitset *set, const struct bitset *other);
void bitset_subtract(struct bitset *set, const struct bitset *other);

/* Reads a list such as "0,2-5" whose numbers are at most `max`. */
bool bitset_parse(struct bitset *set, const char *text, int max);

/* Writes such a list, with `offset` added to each number. */
const char *bitset_format(struct arena *arena, const struct bitset *set, int offset);
