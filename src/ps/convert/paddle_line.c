#include "ps/convert/paddle_line.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n"

enum {
    MAX_NUMBER = 32
};

/* One description of a line's columns serves both ways. */
struct columns {
    struct buffer *out; /* or NULL, to read `in` */
    const char *in;
    size_t count;
    struct error *error;
};

static bool has_more(const struct columns *columns)
{
    return columns->in[strspn(columns->in, BLANKS)] != '\0';
}

static void object(struct columns *columns, const char *what)
{
    if (columns->error && !columns->error->kind)
        error_set(columns->error, ERROR_INVALID, "field %zu %s", columns->count, what);
}

static double read_number(struct columns *columns, double largest)
{
    char *end;
    columns->count++;
    if (!has_more(columns))
        object(columns, "is missing; is this the table that was saved?");
    double value = strtod(columns->in, &end);
    bool ok = end != columns->in && strchr(BLANKS, *end) && value >= -largest && value <= largest;
    if (!ok)
        object(columns, "is no finite number");
    columns->in = end;
    return ok ? value : 0;
}

static void write_number(struct columns *columns, double value, int digits)
{
    char text[MAX_NUMBER];
    int length = snprintf(text, sizeof text, "%s%.*g", columns->count++ ? " " : "", digits, value);
    buffer_append(columns->out, text, (size_t)length);
}

static double wide(struct columns *columns, double value)
{
    if (!columns->out)
        return read_number(columns, DBL_MAX);
    write_number(columns, value, DBL_DECIMAL_DIG);
    return value;
}

static void floats(struct columns *columns, float *values, size_t count)
{
    /* FLT_MAX in nine digits is a little above it. */
    const double largest = 0x1.fffffefp127;
    for (size_t i = 0; i < count; i++)
        if (columns->out)
            write_number(columns, values[i], FLT_DECIMAL_DIG);
        else
            values[i] = (float)read_number(columns, largest);
}

static void counter_columns(struct columns *columns, const struct table_config *table,
                            struct ctr_row *row)
{
    if (table->ctr.layout == CTR_UNIT)
        floats(columns, &row->slot, 1);
    double days = wide(columns, row->unseen_days);
    if (days < 0 || days > UINT32_MAX)
        object(columns, "is no number of days");
    else
        row->unseen_days = (uint32_t)days;
    floats(columns, &row->delta_score, 1);
    row->show = wide(columns, row->show);
    row->click = wide(columns, row->click);
    floats(columns, row->embed, sparse_rule_width(&table->rule, 1));
    if (table->ctr.layout == CTR_CLASSIC)
        floats(columns, &row->slot, 1);
}

static size_t row_columns(struct columns *columns, const struct table_config *table,
                          struct record *record)
{
    if (table->kind == TABLE_SPARSE) {
        floats(columns, record->values, sparse_rule_width(&table->rule, table->dim));
        return record_least_size(table);
    }
    struct ctr_row *row = (struct ctr_row *)record->values;
    if (!columns->out)
        *row = (struct ctr_row){.slot = -1};
    counter_columns(columns, table, row);
    if (!(row->embedx = columns->out ? row->embedx : has_more(columns)))
        return record_least_size(table);
    float *embedx = record->values + ctr_row_floats(table);
    size_t state = sparse_rule_width(&table->ctr.embedx_rule, table->dim) - table->dim;
    if (table->ctr.layout != CTR_UNIT)
        floats(columns, embedx + table->dim, state);
    floats(columns, embedx, table->dim);
    if (table->ctr.layout == CTR_UNIT)
        floats(columns, embedx + table->dim, state);
    return record_largest_size(table);
}

/* What a float64 summary has beyond its weight has no column. */
static void element_columns(struct columns *columns, const struct table_config *table,
                            float *record, struct dense_progress *progress)
{
    enum dense_rule_kind kind = table->dense_rule.kind;
    floats(columns, record, 1);
    if (kind == DENSE_ADAM_D2SUM) {
        wide(columns, 0);
        progress->decayed_steps = wide(columns, progress->decayed_steps);
    }
    if (kind == DENSE_ADAM_D2SUM || kind == DENSE_ADAM)
        floats(columns, record + 1, 2);
}

void paddle_format_row(const struct table_config *table, const struct record *record,
                       struct buffer *text)
{
    char key[MAX_NUMBER];
    buffer_append(text, key, (size_t)snprintf(key, sizeof key, "%" PRIu64, (uint64_t)record->key));
    row_columns(&(struct columns){text, .count = 1}, table, (struct record *)record);
    buffer_add(text, "\n");
}

void paddle_format_element(const struct table_config *table, const struct dense_progress *progress,
                           const float *record, struct buffer *text)
{
    struct dense_progress copy = *progress;
    element_columns(&(struct columns){text}, table, (float *)record, &copy);
    buffer_add(text, "\n");
}

static size_t finish(struct columns *columns, size_t size)
{
    columns->count++;
    if (has_more(columns))
        object(columns, "is one too many; is this the table that was saved?");
    return columns->error->kind ? 0 : size;
}

size_t paddle_parse_row(const struct table_config *table, const char *line, struct record *record,
                        struct error *error)
{
    char *end;
    line += strspn(line, BLANKS);
    errno = error->kind = 0;
    record->key = strtoull(line, &end, 10);
    struct columns columns = {NULL, end, 1, error};
    if (!isdigit((unsigned char)*line) || errno || !strchr(BLANKS, *end))
        object(&columns, "is no key from 0 to 2^64 - 1");
    return finish(&columns, row_columns(&columns, table, record));
}

size_t paddle_parse_element(const struct table_config *table, const char *line, float *record,
                            struct dense_progress *progress, struct error *error)
{
    struct columns columns = {NULL, line, 0, error};
    size_t size = dense_record_floats(table) * sizeof *record;
    error->kind = 0;
    memset(record, 0, size);
    element_columns(&columns, table, record, progress);
    return finish(&columns, size);
}
