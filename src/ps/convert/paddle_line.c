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
    MAX_NUMBER_LENGTH = 32
};

/* One description of a line's columns both formats and parses it. */
struct paddle_columns {
    struct buffer *out; /* or NULL, to read `in` */
    const char *in;
    size_t count;
    struct error *error;
};

static bool has_more(const struct paddle_columns *columns)
{
    return columns->in[strspn(columns->in, BLANKS)] != '\0';
}

static void reject_field(struct paddle_columns *columns, const char *what)
{
    if (columns->error && !columns->error->kind)
        error_set(columns->error, ERROR_INVALID, "field %zu %s", columns->count, what);
}

static double read_number(struct paddle_columns *columns, double largest)
{
    char *end;
    columns->count++;
    if (!has_more(columns))
        reject_field(columns, "is missing; is this the table that was saved?");
    double value = strtod(columns->in, &end);
    bool ok = end != columns->in && strchr(BLANKS, *end) && value >= -largest && value <= largest;
    if (!ok)
        reject_field(columns, "is no finite number");
    columns->in = end;
    return ok ? value : 0;
}

static void write_number(struct paddle_columns *columns, double value, int digits)
{
    char text[MAX_NUMBER_LENGTH];
    int length = snprintf(text, sizeof text, "%s%.*g", columns->count++ ? " " : "", digits, value);
    buffer_append(columns->out, text, (size_t)length);
}

static double double_column(struct paddle_columns *columns, double value)
{
    if (!columns->out)
        return read_number(columns, DBL_MAX);
    write_number(columns, value, DBL_DECIMAL_DIG);
    return value;
}

static void float_columns(struct paddle_columns *columns, float *values, size_t count)
{
    /* FLT_MAX in nine digits is a little above it. */
    const double largest = 0x1.fffffefp127;
    for (size_t i = 0; i < count; i++)
        if (columns->out)
            write_number(columns, values[i], FLT_DECIMAL_DIG);
        else
            values[i] = (float)read_number(columns, largest);
}

static void counter_columns(struct paddle_columns *columns, const struct table_config *table,
                            struct ctr_row *row)
{
    if (table->ctr.layout == CTR_UNIT)
        float_columns(columns, &row->slot, 1);
    double days = double_column(columns, row->unseen_days);
    if (days < 0 || days > UINT32_MAX)
        reject_field(columns, "is no number of days");
    else
        row->unseen_days = (uint32_t)days;
    float_columns(columns, &row->delta_score, 1);
    row->show = double_column(columns, row->show);
    row->click = double_column(columns, row->click);
    float_columns(columns, row->embed, sparse_rule_width(&table->rule, 1));
    if (table->ctr.layout == CTR_CLASSIC)
        float_columns(columns, &row->slot, 1);
}

static size_t row_columns(struct paddle_columns *columns, const struct table_config *table,
                          struct row_record *record)
{
    if (table->kind == TABLE_SPARSE) {
        float_columns(columns, record->values, sparse_rule_width(&table->rule, table->dim));
        return record_min_size(table);
    }
    struct ctr_row *row = (struct ctr_row *)record->values;
    if (!columns->out)
        *row = (struct ctr_row){.slot = -1};
    counter_columns(columns, table, row);
    if (!columns->out)
        row->embedx = has_more(columns);
    if (!row->embedx)
        return record_min_size(table);
    float *embedx = record->values + ctr_row_floats(table);
    size_t state = sparse_rule_width(&table->ctr.embedx_rule, table->dim) - table->dim;
    if (table->ctr.layout != CTR_UNIT)
        float_columns(columns, embedx + table->dim, state);
    float_columns(columns, embedx, table->dim);
    if (table->ctr.layout == CTR_UNIT)
        float_columns(columns, embedx + table->dim, state);
    return record_max_size(table);
}

/* What a float64 summary has beyond its weight has no column. */
static void element_columns(struct paddle_columns *columns, const struct table_config *table,
                            float *record, struct dense_progress *progress)
{
    enum dense_rule_kind kind = table->dense_rule.kind;
    float_columns(columns, record, 1);
    if (kind == DENSE_ADAM_D2SUM) {
        double_column(columns, 0);
        progress->decayed_steps = double_column(columns, progress->decayed_steps);
    }
    if (kind == DENSE_ADAM_D2SUM || kind == DENSE_ADAM)
        float_columns(columns, record + 1, 2);
}

void paddle_format_row(const struct table_config *table, const struct row_record *record,
                       struct buffer *text)
{
    char key[MAX_NUMBER_LENGTH];
    buffer_append(text, key, (size_t)snprintf(key, sizeof key, "%" PRIu64, (uint64_t)record->key));
    row_columns(&(struct paddle_columns){.out = text, .count = 1}, table,
                (struct row_record *)record);
    buffer_add(text, "\n");
}

void paddle_format_element(const struct table_config *table, const struct dense_progress *progress,
                           const float *record, struct buffer *text)
{
    struct dense_progress copy = *progress;
    element_columns(&(struct paddle_columns){.out = text}, table, (float *)record, &copy);
    buffer_add(text, "\n");
}

static size_t finish(struct paddle_columns *columns, size_t size)
{
    columns->count++;
    if (has_more(columns))
        reject_field(columns, "is one too many; is this the table that was saved?");
    return columns->error->kind ? 0 : size;
}

size_t paddle_parse_row(const struct table_config *table, const char *line,
                        struct row_record *record, struct error *error)
{
    char *end;
    line += strspn(line, BLANKS);
    errno = error->kind = 0;
    record->key = strtoull(line, &end, 10);
    struct paddle_columns columns = {.out = NULL, .in = end, .count = 1, .error = error};
    if (!isdigit((unsigned char)*line) || errno || !strchr(BLANKS, *end))
        reject_field(&columns, "is no key from 0 to 2^64 - 1");
    return finish(&columns, row_columns(&columns, table, record));
}

size_t paddle_parse_element(const struct table_config *table, const char *line, float *record,
                            struct dense_progress *progress, struct error *error)
{
    struct paddle_columns columns = {.out = NULL, .in = line, .count = 0, .error = error};
    size_t size = dense_record_floats(table) * sizeof *record;
    error->kind = 0;
    memset(record, 0, size);
    element_columns(&columns, table, record, progress);
    return finish(&columns, size);
}
