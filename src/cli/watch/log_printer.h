/* Puts the pieces of a job's output on standard output, in whole lines. */
#pragma once

#include "cli/watch/log_reader.h"
#include "supervise/output/console.h"

struct outlets {
    bool has_prefixes;
    bool is_live; /* a person watches, and wants to see prompts and progress bars too */
    struct console console;
    int attempt; /* the latest that was announced */
    int gaps;
    int64_t untold_bytes; /* in the gaps that were too many to tell of */
};

void outlets_begin(struct outlets *outlets, bool is_live);
/* Shows what was read, and moves the piece on. */
void outlets_show(struct outlets *outlets, const struct reading *reading);
/* Shows the piece's last line, though it is unfinished. */
void outlets_close(struct outlets *outlets, struct piece *piece);
/* False if standard output can take no more. */
bool outlets_flush(struct outlets *outlets);
void outlets_end(const struct outlets *outlets);
