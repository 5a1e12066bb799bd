/* Prints the logs of a job's workers on standard output, in whole lines. It reports on standard
 * error where a generation begins, and where output is gone. */
#pragma once

#include "cli/watch/log_reader.h"
#include "supervise/output/console.h"

struct log_printer {
    bool has_prefixes;
    bool is_live; /* a person watches, and wants to see prompts and progress bars too */
    struct console console;
    int generation; /* the latest that was announced */
    int gaps;
    int64_t unreported_bytes; /* in the gaps that were too many to report one by one */
};

void log_printer_init(struct log_printer *printer, bool is_live);
/* Prints what was read, and advances the log's position. */
void log_printer_write(struct log_printer *printer, const struct log_slice *slice);
/* Prints the log's last line, even if it is unfinished. */
void log_printer_close_log(struct log_printer *printer, struct worker_log *log);
/* False if standard output can take no more. */
bool log_printer_flush(struct log_printer *printer);
void log_printer_finish(const struct log_printer *printer);
