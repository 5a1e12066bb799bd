/* PaddleRec's slot format: a sample a line, as `slot:value` words. A slot may be repeated, one that
 * is not declared is ignored, and one that is absent is padding, as the sparse value 0 is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

struct error_text {
    char text[1024];
};

struct slot {
    char *name;
    uint64_t salt; /* added to its values, so that the slots can share a table */
    size_t width;  /* of a dense slot; 0 for a sparse one */
    bool is_seen;  /* by schema_mark_seen() */
};

/* The first slot is the label. */
struct schema {
    struct slot *slots;
    size_t count;
};

struct feature {
    uint64_t key;
    float value; /* 1 in a sparse slot */
};

struct sample {
    size_t first, count; /* of its features */
    bool label;
};

struct dataset {
    struct sample *samples;
    struct feature *features;
    size_t sample_count, feature_count;
};

/* Of every `stride` samples, the one at `offset` is kept. */
struct sample_filter {
    size_t offset, stride;
    size_t seen;
};

/* Returns false. */
__attribute__((format(printf, 2, 3))) bool set_error(struct error_text *error, const char *format,
                                                     ...);
/* Zeros. These two end the program when memory runs out. */
void *allocate(size_t count, size_t size);
/* For an array of `count` items that only this function has sized. */
void *grow_by_one(void *items, size_t count, size_t size);

/* Both are as in PaddleRec's configuration: "click user ad" and "price:1 history:13". */
bool schema_declare(struct schema *schema, const char *sparse, const char *dense,
                    struct error_text *error);
void schema_free(struct schema *schema);

/* Marks the slots that occur in the file, and stops reading once all are marked. */
void schema_mark_seen(struct schema *schema, FILE *file);
/* NULL if all are marked. */
const struct slot *schema_first_unseen(const struct schema *schema);

/* The file's first sample, to be freed, or NULL. It can stand for `sparse` above. */
char *first_sample(FILE *file);

bool dataset_read(struct dataset *dataset, const struct schema *schema, FILE *file,
                  const char *name, struct sample_filter *filter, struct error_text *error);
void dataset_free(struct dataset *dataset);
