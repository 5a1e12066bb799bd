/* torchrun's --duplicate-stdout-filters and --duplicate-stderr-filters: copies the lines that
 * contain one of some strings to a log that all workers share. */
#pragma once

#include "base/line_splitter.h"
#include "base/strlist.h"
#include "observe/logfile.h"

struct filter {
    struct strlist needles;
    struct logfile *log;
};

/* One stream's input to a filter. */
struct filter_source {
    struct filter *filter;
    const char *prefix; /* or NULL */
    struct line_splitter lines;
};

struct filter_source filter_source_open(struct filter *filter, const char *prefix);
void filter_feed(struct filter_source *source, const char *data, size_t length);
void filter_source_close(struct filter_source *source);
