#pragma once

#include "cli/watch/log_reader.h"

/* Moves each piece on, so that only the last `lines` of each rank's output are left to show. */
void pieces_skip_to_last(struct pieces *pieces, int lines);
