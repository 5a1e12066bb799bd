/* What happened to a job, from the events of one or more of its launchers.
 *
 * Each launcher's events are read into a record, at once or as they come, and the records are
 * folded into a history. Both are JSON. Whatever the events held, each member below is there with
 * the type given; only texts are still the user's, and must be escaped. Times are seconds since the
 * epoch, "?" marks what may be null, and a generation or node that is not known is -1.
 *
 * A launcher (a record has these members too, and others that are private):
 *   name, host, job_id, script, dialect, release, control?, log_dir?, submission?    texts
 *   pid, nodes (the most), min_nodes, node_rank (as asked for), max_restarts, standby (boolean)
 *   start, last (the time of its last event), end?, status?, outcome?, error?
 *   set_aside?    {time, why}
 *   damaged_lines    how many were passed over as not being events
 *   running       false, until the caller, who knows that it lives, sets it in the record
 *   clock_offset  in a history only: what was added to its times to agree with the others'
 *
 * A history:
 *   name, job_id, script, dialect    of the first launcher
 *   start, end (now while it runs; the last event if it never ended), running
 *   outcome       as in docs/events.md, or "running", or "unfinished": no end is on record
 *   status?, error?, max_restarts
 *   restarts      the generations after the first, whatever caused them
 *   complete      whether the events of every node of every generation are here
 *   launchers     [launcher], by their start
 *   generations   [generation], in order
 *   changes       [{time, what, launcher}], of membership, each once
 *   server_restarts    [{time, generation, rank, server, checkpoint?, lost_from?, lost_to?,
 *                        launcher}]
 *   late_ranks    [{time, generation, rank, seconds, text, launcher}]
 *   hang_warnings [{time, generation, seconds, text, launcher}]
 *   sections      [{name, count, seconds, longest}], each of its slowest rank in each generation
 *   spans         [{kind, start, end}], which cover start to end, with a kind named in `time`
 *   time          {wall, training, startup, recovery, hang, waiting (for nodes), stopping,
 *                  unknown (other nodes may have trained)} in seconds; the rest add up to `wall`
 *   typical_recovery?    the median of the generations' `recovery`
 *   recovery_until?      as theirs, and "heartbeat" only if it is that for all
 *
 * A generation:
 *   number, start, end, nodes, restarts (those counted against max_restarts), step?
 *   stopped       when it failed or was told to stop; else its end
 *   training_from, training_to    equal if it never trained
 *   first_progress    what `training_from` is the time of: "heartbeat", "output" or "start"
 *   hangs         [{start, end}], between those two, which are no training
 *   trained       the seconds that are left
 *   ends_in_hang  whether the time from `training_to` to `stopped` was one
 *   recovery?     seconds from `stopped` until a later generation trained
 *   recovery_until?    that generation's `first_progress`
 *   section?      the one that the failure's rank ended in
 *   warm, cold    how many workers were started in each way under --standby
 *   ending        "running", "succeeded", "failed", "hung", "membership", "requested" (a restart),
 *                 "signalled", "ended" (with another outcome), or "unknown"
 *   cause         that in one line of words; empty while it runs
 *   failure?      {reason, rank, node_rank, host, status, exception, lines: [text], log,
 *                  report: the whole failure report}
 *   parts         [part], by node_rank
 *
 * A part, which is one node's share of a generation:
 *   launcher (an index into `launchers`), node_rank, start, end
 *   lost          whether its launcher's events stop before its workers did
 *   warm, cold    as above
 *   workers       [{rank, role, index (within that), pid, logs: [stdout?, stderr?],
 *                   log_offsets: [bytes, bytes], exit?: {time, exit_code, signal},
 *                   started?: "warm" or "cold", why?}]
 *   first_output?, last_output?, first_heartbeat?, last_heartbeat?, step?
 *
 * docs/report.md says what counts as training. */
#pragma once

#include "base/error.h"

#include <jansson.h>

enum {
    /* Of one launcher's events. A failure of a node with 8 workers takes about 4 KB. */
    HISTORY_MAX_FILE_BYTES = 256 << 20,
    HISTORY_MAX_LINE_BYTES = 4 << 20,
};

json_t *history_record_new(void);

/* Adds the events in `text`, passing over what is no event or is not known. Fails on a newer
 * version, naming `source`. If `used` is given, more may follow: a last line with no newline is
 * then left alone, and `*used` is where it begins. */
bool history_record_read(json_t *record, const char *text, size_t length, size_t *used,
                         const char *source, struct error *error);

/* Whether it has a "job_started" event. A record with none is left out of a history. */
bool history_record_has_job(const json_t *record);

/* The record of a whole file, or NULL if that cannot be read, is too large or holds no job. */
json_t *history_record_load(const char *path, struct error *error);

/* Whether two records are of launchers that served one job at the same time. A node and the one
 * that replaced it may never have, so gather all that match any launcher found so far. */
bool history_same_job(const json_t *a, const json_t *b);

/* Folds an array of records, which it leaves as they are; of two with one name it takes the longer.
 * Returns NULL if none has a job. The history shares values with them: copy before changing one. */
json_t *history_fold(const json_t *records, double now);
