#include "submit/paddlerec/env_table.h"

#include "base/buffer.h"
#include "base/env.h"
#include "base/shell_words.h"
#include "base/text.h"

#include <string.h>

enum {
    NAME_WIDTH = 45,
    GAP = 5,
    VALUE_WIDTH = 50,
    LONG_VALUE_TAIL = 46,
};

/* A list may hold maps, so its text counts as its name. */
const char *env_table_masked(struct arena *arena, const char *name, const char *text, bool is_list)
{
    char *label = arena_printf(arena, "%s %s", is_list ? text : "", name);
    for (char *sign = label; (sign = strchr(sign, '='));)
        *sign = ' ';
    const char *entry = arena_printf(arena, "%s=%s", label, text);
    return env_entry_redacted(arena, entry) != entry ? MASK : shell_redact_secrets(arena, text);
}

/* A row stays one line, and sends a terminal no commands. */
static const char *printable(struct arena *arena, const char *text)
{
    struct buffer out = {0};
    for (size_t length; *text; text += length) {
        length = text_utf8_length(text) ? text_utf8_length(text) : 1;
        if (utf8_is_printable(text) && *text != '\n' && *text != '\t')
            buffer_append(&out, text, length);
        else
            buffer_add(&out, " ");
    }
    return buffer_finish(&out, arena);
}

static int code_points(const char *text)
{
    int count = 0;
    for (; *text; text += text_utf8_length(text))
        count++;
    return count;
}

void env_table_set(struct env_table *table, const char *name, const char *value)
{
    name = printable(table->arena, name);
    value = printable(table->arena, value);
    int length = code_points(value), row = strlist_find(&table->names, name);
    if (length >= VALUE_WIDTH) {
        for (int i = LONG_VALUE_TAIL; i < length; i++)
            value += text_utf8_length(value);
        value = arena_printf(table->arena, "... %s", value);
    }
    if (row >= 0) {
        table->values.items[row] = value;
        return;
    }
    strlist_add(table->arena, &table->names, name);
    strlist_add(table->arena, &table->values, value);
}

static void print_rule(FILE *stream, char stroke, int name_width)
{
    for (int i = 0; i < name_width + GAP + VALUE_WIDTH; i++)
        fputc(stroke, stream);
    fputc('\n', stream);
}

static void print_row(FILE *stream, int indent, const char *name, int name_width, const char *value)
{
    fprintf(stream, "%*s%s%*s%s%*s\n", indent, "", name,
            name_width + GAP - indent - code_points(name), "", value,
            VALUE_WIDTH - code_points(value), "");
}

void env_table_print(const struct env_table *table, FILE *stream)
{
    int width = NAME_WIDTH;
    for (int i = 0; i < table->names.count; i++)
        if (code_points(table->names.items[i]) > width)
            width = code_points(table->names.items[i]);
    fputc('\n', stream);
    print_rule(stream, '=', width);
    print_row(stream, (width - code_points(table->title)) / 2, table->title, width, "Value");
    print_rule(stream, '-', width);
    for (int i = 0; i < table->names.count; i++)
        print_row(stream, 0, table->names.items[i], width, table->values.items[i]);
    print_rule(stream, '=', width);
    fputc('\n', stream);
    fflush(stream);
}
