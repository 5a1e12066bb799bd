/* What the submitting machine keeps of a job, so that later commands can reach it.
 * docs/submitting.md has the format. */
#pragma once

#include "base/error.h"
#include "base/json.h"

struct job_record {
    struct arena *arena;
    const char *id;
    const char *dir; /* private to the user; a back end may keep files in it */
    const char *back_end;
    const char *script;
    double submitted;
    json_t *place; /* an object, in which the back end notes where the job is */
    bool has_ended;
    int status;
    bool is_presumed; /* the end, since the cluster could tell no more of the job */
};

/* Makes the directory, and removes the oldest of jobs that have ended. */
bool job_record_open(struct arena *arena, const char *id, struct job_record *job_record,
                     struct error *error);
bool job_record_save(const struct job_record *job_record, struct error *error);
void job_record_note_end(struct job_record *job_record, int status);
/* What a later look has found. An end with 125 may only mean that the cluster could not tell, so it
 * stands until another look finds more. Any other end stands for good. */
void job_record_note_sighting(struct job_record *job_record, bool has_ended, int status);
void job_record_discard(const struct job_record *job_record);

bool job_record_exists(struct arena *arena, const char *id);
bool job_record_load(struct arena *arena, const char *id, struct job_record *job_record,
                     struct error *error);
bool job_record_parse(struct arena *arena, const char *text, struct job_record *job_record,
                      struct error *error);
void job_record_free(struct job_record *job_record);

struct job_records {
    struct job_record *items;
    int count;
};

/* It has a directory for each id. NULL for a user with no state directory. */
const char *job_records_dir(struct arena *arena);
/* Those that can be read, oldest first. */
struct job_records job_records_load(struct arena *arena, struct strlist ids);
void job_records_free(struct job_records *job_records);
