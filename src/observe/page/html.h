/* Writing the report's HTML: escaping, and times and shares as the page shows them. Every text that
 * these functions return is safe to put in HTML. */
#pragma once

#include "base/buffer.h"
#include "observe/history.h"

struct html_page {
    struct buffer *html;
    struct arena *arena;
    const struct job_history *history;
    double wall; /* seconds from the job's start to its end */
};

struct time_use_label {
    const char *title;
    const char *meaning;
};

extern const struct time_use_label time_use_labels[TIME_USE_COUNT];

/* Appends markup. A text from the events must first pass through html_escape() or html_text(). */
#define html_printf(page, ...) buffer_printf((page)->html, __VA_ARGS__)

const char *html_escape(const struct html_page *page, const char *text);
/* The same, but cut short if it would fill more than a few lines. Empty for NULL. */
const char *html_text(const struct html_page *page, const char *text);

/* Such as "140 ms", "12.5 s" or "3 d 4 h". */
const char *html_duration(const struct html_page *page, double seconds);
/* As a percentage of the wall time. Only none is "0%", and only all is "100%". */
const char *html_share(const struct html_page *page, double seconds);
/* As strftime(). */
const char *html_date(const struct html_page *page, double time, const char *format);
/* The time of day, with the day if the job is long enough to need it. */
const char *html_time(const struct html_page *page, double time);
