/* What can be done with only a job's receipt. Each logs in afresh. */
#pragma once

#include "submit/back_end.h"

bool errand_inspect(const struct job_record *job_record, struct submission_state *progress,
                    struct error *error);
bool errand_reach(const struct job_record *job_record, const struct submission_state *progress,
                  const struct strlist *words, struct strlist *command);
bool errand_replay(const struct job_record *job_record, struct error *error);
bool errand_cancel(const struct job_record *job_record, bool now, struct error *error);

/* Runs `longboat WORDS` on that node, and returns its status. Neither a login's banner nor its
 * shell's way of quoting has any effect on it. */
int errand_visit(const struct job_record *job_record, int node, const struct strlist *words);
