/* Tells Longboat's launcher that training goes on. Build with `pkg-config --cflags --libs
 * longboat`.
 */
#ifndef LONGBOAT_HEARTBEAT_H
#define LONGBOAT_HEARTBEAT_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Says that this rank has reached `step`. Call it in each step, best after loading the batch: once
 * a collective has lined the ranks up, none looks late.
 *
 * It never fails or blocks, and does nothing without a launcher. Only the first call makes system
 * calls. Any thread may call it, and so may a child process, whose beats count as the rank's. */
void lb_heartbeat(int64_t step);

/* Says that heartbeats will follow, so that output before the first does not end --startup-timeout.
 * Call it early in main(). */
void lb_expect_heartbeats(void);

/* Says that the steps are counted from this process's start, and not the training's. The launcher
 * then does not warn that they have gone back after a restart. */
void lb_heartbeats_are_unnumbered(void);

typedef uint64_t lb_section;

/* Begins a phase of this rank, such as "evaluate", whose name `longboat status` and the reports
 * show. The name is copied, and cut to 63 bytes.
 *
 * With a `timeout` above 0, the job is hung once the rank has spent that many seconds here with no
 * heartbeat and no inner section, and --hang-timeout does not apply meanwhile. With `saving`, a
 * signal that stops the job waits for the section's end, within --shutdown-timeout.
 *
 * Sections may nest, and any thread may begin one. It never fails, and returns 0 without a launcher
 * or with 32 sections open. While a signal waits, a new saving section waits up to 1 s for it. */
lb_section lb_section_begin(const char *name, double timeout, bool saving);

/* Takes 0 too. A forked child cannot end its parent's sections. */
void lb_section_end(lb_section section);

#ifdef __cplusplus
}
#endif

#endif
