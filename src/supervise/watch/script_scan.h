/* Searches a script's text for calls that send heartbeats.
 *
 * The Python package declares the same when it is imported, which also covers `-m` and helper
 * modules. But that may come after slow imports that print, and never comes from a standby or a
 * compiled program that has not asked for it. */
#pragma once

#include "observe/file_queue.h"

struct script_scan;

/* Reads the file on the queue's thread. One that cannot be read sends none. */
struct script_scan *script_scan_start(struct file_queue *queue, const char *path);
/* False until the file has been read. Both take NULL too. */
bool script_scan_found_heartbeats(const struct script_scan *scan);
void script_scan_free(struct script_scan *scan);

/* `text` may be a compiled program. */
bool script_text_has_heartbeats(const char *text, size_t length);
