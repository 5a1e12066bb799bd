/* What is done to a job on its cluster, by its receipt. */
#pragma once

#include "submit/kubernetes/kubectl.h"
#include "submit/kubernetes/survey.h"

/* Notes in a receipt's place what the rest needs to know of the job. */
void cluster_note_terms(const struct submission *submission, json_t *place);
/* `change` is a key of that Job's spec with its value, in JSON. */
bool cluster_change_spec(const struct job_record *job_record, const char *job, const char *change,
                         struct error *error);

/* The survey needs to be freed only if it was taken. */
bool cluster_survey(const struct job_record *job_record, bool is_interruptible,
                    struct survey *survey, struct error *error);
/* Why the job lacks running pods, from its events if its pods do not say. NULL if nothing does. */
const char *cluster_explain_wait(const struct job_record *job_record, struct survey *survey);

/* Removes the pods that an ended job has left waiting, and keeps those with its logs. */
bool cluster_sweep(const struct job_record *job_record, const struct survey *survey,
                   struct error *error);
/* Deletes all of the job. Its pods get SIGTERM and their grace time. */
bool cluster_delete(const struct job_record *job_record, struct error *error);
/* Cuts that time short. */
bool cluster_kill(const struct job_record *job_record, struct error *error);

/* It has the last lines of a job that `longboat stop` has deleted. */
const char *cluster_stop_file(const struct job_record *job_record);
bool cluster_was_stopped(const struct job_record *job_record);

/* The command that runs `longboat WORDS` in a pod. False if none runs. */
bool cluster_reach(const struct job_record *job_record, const struct survey *survey,
                   const char *const *words, struct strlist *command);
