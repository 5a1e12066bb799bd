/* The backend file (backend.yaml): which back end a job goes to, and the keys that all share. */
#pragma once

#include "submit/submission.h"

/* NULL if the request names none, or PaddleCloud, or an unknown one. */
const struct back_end *request_back_end(const struct submit_request *request);
/* Chooses the back end, and reads the shared keys. A job that is not `for_cluster` runs on this
 * machine and takes no backend file. */
bool submission_read_backend_file(struct submission *submission,
                                  const struct submit_request *request, bool for_cluster,
                                  struct error *error);
/* Whether a top-level key is Longboat's, rather than PaddleRec's or the user's. */
bool backend_file_owns(const char *key);
/* Sets a variable that the key `source` asks for. It refuses the names that decide which code is
 * loaded, and those that Longboat controls a job with. */
bool submission_set_variable(struct submission *submission, const struct value *source,
                             const char *name, const char *text, struct error *error);
