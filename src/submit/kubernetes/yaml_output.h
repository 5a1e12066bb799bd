/* Shows a manifest as YAML, for a dry run. kubectl itself is sent JSON. */
#pragma once

#include <jansson.h>
#include <stdio.h>

/* Prints one document, from its "---" on, that any YAML reader takes for the same as `object`. */
void yaml_print_json(FILE *out, json_t *object);
