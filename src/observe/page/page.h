/* The HTML report: a job's history as one page, which has no script and loads nothing. */
#pragma once

#include "base/buffer.h"
#include "observe/history.h"

/* Times are shown in this process's time zone. */
void page_write(struct buffer *html, const struct job_history *history);
