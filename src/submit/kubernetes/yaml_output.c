#include "submit/kubernetes/yaml_output.h"

#include "base/alloc.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

/* libyaml quotes what its syntax requires, but not text that would be read as another type. */
static bool is_plain_text(const char *text)
{
    static const char *const special[] = {"y",   "n",    "yes",   "no",  "on",
                                          "off", "true", "false", "null"};
    for (size_t i = 0; i < COUNT_OF(special); i++)
        if (strcasecmp(text, special[i]) == 0)
            return false;
    for (const char *at = text; *at; at++)
        if (!isgraph((unsigned char)*at))
            return false;
    return isalpha((unsigned char)*text) || *text == '/';
}

static int add_scalar(yaml_document_t *document, const char *text, bool is_plain)
{
    return yaml_document_add_scalar(document, NULL, (yaml_char_t *)text, (int)strlen(text),
                                    is_plain ? YAML_PLAIN_SCALAR_STYLE
                                             : YAML_DOUBLE_QUOTED_SCALAR_STYLE);
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the backend file, which is limited */
static int add_node(yaml_document_t *document, json_t *json)
{
    int node;
    if (json_is_object(json)) {
        node = yaml_document_add_mapping(document, NULL, YAML_BLOCK_MAPPING_STYLE);
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            const char *name = json_object_iter_key(at);
            int key = add_scalar(document, name, is_plain_text(name));
            yaml_document_append_mapping_pair(document, node, key,
                                              add_node(document, json_object_iter_value(at)));
        }
    } else if (json_is_array(json)) {
        node = yaml_document_add_sequence(document, NULL, YAML_BLOCK_SEQUENCE_STYLE);
        for (size_t i = 0; i < json_array_size(json); i++)
            yaml_document_append_sequence_item(document, node,
                                               add_node(document, json_array_get(json, i)));
    } else if (json_is_string(json)) {
        node =
            add_scalar(document, json_string_value(json), is_plain_text(json_string_value(json)));
    } else {
        char *text = json_dumps(json, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        node = add_scalar(document, text ? text : "null", true);
        free(text);
    }
    return node;
}

void yaml_print_json(FILE *out, json_t *object)
{
    yaml_emitter_t emitter;
    yaml_document_t document;
    yaml_emitter_initialize(&emitter);
    yaml_emitter_set_output_file(&emitter, out);
    yaml_emitter_set_unicode(&emitter, true);
    yaml_emitter_set_width(&emitter, -1);
    yaml_document_initialize(&document, NULL, NULL, NULL, false, true);
    add_node(&document, object);
    yaml_emitter_dump(&emitter, &document); /* frees the document */
    yaml_emitter_close(&emitter);
    yaml_emitter_delete(&emitter);
}
