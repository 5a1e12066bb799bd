#include "submit/kubernetes/as_yaml.h"

#include "base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool needs_no_quotes(const char *text)
{
    static const char *const special[] = {"y",   "n",    "yes",   "no",  "on",
                                          "off", "true", "false", "null"};
    for (size_t i = 0; i < COUNT_OF(special); i++)
        if (strcasecmp(text, special[i]) == 0)
            return false;
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("-_./", *at))
            return false;
    return isalpha((unsigned char)*text) || *text == '/';
}

static unsigned code_point(const char *text, size_t length)
{
    unsigned point = (unsigned char)*text & (length == 1 ? 0xffU : 0xffU >> (length + 1));
    for (size_t i = 1; i < length; i++)
        point = point << 6 | ((unsigned char)text[i] & 0x3fU);
    return point;
}

static void add_text(struct buffer *out, const char *text)
{
    if (needs_no_quotes(text)) {
        buffer_add(out, text);
        return;
    }
    buffer_add(out, "\"");
    for (size_t length; *text; text += length) {
        length = text_utf8_length(text) ? text_utf8_length(text) : 1;
        unsigned point = code_point(text, length);
        if (point == '\n')
            buffer_add(out, "\\n");
        else if (point < ' ' || !utf8_is_printable(text) || (point >= 0xfeff && point <= 0xffff))
            buffer_printf(out, "\\U%08x", point);
        else
            buffer_printf(out, "%s%.*s", strchr("\"\\", *text) ? "\\" : "", (int)length, text);
    }
    buffer_add(out, "\"");
}

static bool is_block(const json_t *json)
{
    return json_object_size(json) > 0 || json_array_size(json) > 0;
}

static void add_leaf(struct buffer *out, const json_t *json)
{
    if (json_is_string(json)) {
        add_text(out, json_string_value(json));
    } else {
        char *text = json_dumps(json, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        buffer_add(out, text ? text : "null");
        free(text);
    }
    buffer_add(out, "\n");
}

/* The first line has been indented already.
 * NOLINTNEXTLINE(misc-no-recursion): as deep as the backend file, which is limited */
static void add_value(struct buffer *out, json_t *json, int indent)
{
    if (!is_block(json))
        add_leaf(out, json);
    for (size_t i = 0; i < json_array_size(json); i++) {
        buffer_printf(out, "%*s- ", i ? indent : 0, "");
        add_value(out, json_array_get(json, i), indent + 2);
    }
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        json_t *value = json_object_iter_value(at);
        int inner = json_is_array(value) ? indent : indent + 2;
        buffer_printf(out, "%*s", at == json_object_iter(json) ? 0 : indent, "");
        add_text(out, json_object_iter_key(at));
        if (is_block(value))
            buffer_printf(out, ":\n%*s", inner, "");
        else
            buffer_add(out, ": ");
        add_value(out, value, inner);
    }
}

void as_yaml(struct buffer *out, json_t *object)
{
    buffer_add(out, "---\n");
    add_value(out, object, 0);
}
