/* Uploads to all hosts at once, each at its own pace: the program to a shell that lacks it, and
 * then three archive streams, with the rest of the release, the job files and the user's files. */
#pragma once

#include "submit/ssh/release.h"
#include "submit/ssh/session.h"

/* The sessions have greeted, and are open afterwards. */
bool ssh_upload(struct ssh_pool *pool, const struct submission *submission,
                const struct release *release, struct error *error);

/* Such as "7.2 MB". */
const char *upload_size_text(struct arena *arena, off_t size);
