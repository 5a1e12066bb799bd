/* What the page's sections share. Each text that these functions return is fit for HTML. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "observe/history_values.h"

#include <stdbool.h>

struct page {
    struct buffer *html;
    struct arena *arena;
    const json_t *history;
    const json_t *launchers;
    const json_t *generations;
    double start;
    double wall;
};

/* A use of the job's time. */
struct kind {
    const char *name;
    const char *title;
    const char *meaning;
};

/* Ends with a zeroed one. */
extern const struct kind page_kinds[];

/* Writes markup. A text of the user's must first pass through a function below. */
#define put(page, ...) buffer_printf((page)->html, __VA_ARGS__)

const char *page_escape(const struct page *page, const char *text);
/* A member that is a text, cut short if it would fill more than a few lines. */
const char *page_text(const struct page *page, const json_t *object, const char *key);

/* Such as "140 ms", "12.5 s" or "3 d 4 h". */
const char *page_duration(const struct page *page, double seconds);
/* Of the wall time. Only none is "0%", and only all is "100%". */
const char *page_share(const struct page *page, double seconds);
const char *page_date(const struct page *page, double time, const char *format);
/* With the day if the job is long enough to need it. */
const char *page_moment(const struct page *page, double time);

void page_add_headline(const struct page *page);
void page_add_timeline(const struct page *page);
void page_add_time_spent(const struct page *page);
void page_add_failures(const struct page *page);
void page_add_tables(const struct page *page);
