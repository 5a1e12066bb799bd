/* Loading slot files. Longboat finds them, and divides them among the workers. */
#pragma once

#include "options.h"
#include "slots.h"

/* With no sparse slots in `options`, they are those of the first training sample. */
bool find_schema(struct schema *schema, const struct options *options, struct error_text *error);

/* Each worker takes a range of the files under `path`. With too few for that, they split lines. */
bool load_worker_part(struct dataset *dataset, const struct schema *schema, const char *path,
                      int worker, int workers, struct error_text *error);

/* This worker's files of the configuration's training data. */
bool load_configured(struct dataset *dataset, const struct schema *schema,
                     const struct options *options, struct error_text *error);

/* Refuses a slot that no file under `path` has. A rare one may be missing from a worker's part. */
bool check_slots_occur(struct schema *schema, const char *path, struct error_text *error);
