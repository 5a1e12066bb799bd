/* The record of a submitted job, which the submitting machine keeps so that later commands can
 * reach the job: <state directory>/submitted/<id>/receipt.json. */
#pragma once

#include "base/error.h"
#include "base/json.h"

struct job_record {
    struct arena *arena;
    const char *id;
    const char *dir; /* private to the user; a back end may keep files in it */
    const char *back_end;
    const char *script;
    const char *job_name; /* --name, or NULL */
    double submitted;
    json_t *location; /* an object, in which the back end notes where the job is */
    bool has_ended;
    int status;
    bool is_presumed; /* that it has ended, since the cluster no longer knows the job */
};

/* Makes the directory, and removes the oldest records of jobs that have ended. */
bool job_record_create(struct arena *arena, const char *id, struct job_record *record,
                       struct error *error);
bool job_record_save(const struct job_record *record, struct error *error);
/* For the process that saw the job end. */
void job_record_set_status(struct job_record *record, int status);
/* For a later inspection. An end with 125 may only mean that the cluster no longer knew the job, so
 * a better result replaces it. Any other end is final. */
void job_record_update(struct job_record *record, bool has_ended, int status);
void job_record_discard(const struct job_record *record);

bool job_record_exists(struct arena *arena, const char *id);
bool job_record_load(struct arena *arena, const char *id, struct job_record *record,
                     struct error *error);
bool job_record_parse(struct arena *arena, const char *text, struct job_record *record,
                      struct error *error);
void job_record_free(struct job_record *record);

struct job_records {
    struct job_record *items;
    int count;
};

/* It has a directory for each id. NULL for a user with no state directory. */
const char *job_records_dir(struct arena *arena);
/* Those that can be read, oldest first. */
struct job_records job_records_load(struct arena *arena, struct strlist ids);
void job_records_free(struct job_records *records);
