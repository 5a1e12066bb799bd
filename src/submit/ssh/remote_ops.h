/* What later commands do to an ssh job, with only its record. Each logs in afresh. */
#pragma once

#include "submit/back_end.h"

bool ssh_inspect(const struct job_record *record, struct submission_state *state,
                 struct error *error);
bool ssh_remote_command(const struct job_record *record, const struct submission_state *state,
                        struct strlist *argv);
bool ssh_replay(const struct job_record *record, struct error *error);
bool ssh_cancel(const struct job_record *record, bool now, struct error *error);

/* Runs `longboat ARGUMENTS` on that node, and returns its status. Neither a login's banner nor its
 * shell's way of quoting has any effect on it. */
int ssh_exec(const struct job_record *record, int node, const struct strlist *arguments);
