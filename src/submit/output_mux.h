/* Merges the consoles of a job's launchers into one. Lines stay whole, and with several nodes they
 * start with the node's name. A message that every launcher logs is shown once. A failure report is
 * held back until the end, where the other nodes' last lines cannot bury it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct output_mux;

struct output_mux *output_mux_new(int nodes);
/* Otherwise it is "node N". */
void output_mux_set_name(struct output_mux *mux, int node, const char *name);
/* From here on, `on_blocked` is called ten times a second while a write waits for a slow reader,
 * such as a pager. It must not use the mux. */
void output_mux_on_blocked(struct output_mux *mux, void (*on_blocked)(void *context),
                           void *context);
/* `fd` is STDOUT_FILENO or STDERR_FILENO: where the bytes are to go. False if that is closed. */
bool output_mux_write(struct output_mux *mux, int node, int fd, const char *bytes, size_t length);
/* For when the job goes on after a failure. */
void output_mux_flush_report(struct output_mux *mux);
/* Shows the lines that were left unfinished, and the report. Takes NULL too. */
void output_mux_free(struct output_mux *mux);
