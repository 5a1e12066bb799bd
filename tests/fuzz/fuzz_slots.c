/* The example trainer's slot files. The first line also declares slots, as it does by default. */
#include "fuzzing.h"

#include "../../examples/ctr/slots.h"

#include <math.h>
#include <string.h>

static void check_samples(const struct dataset *dataset)
{
    size_t next = 0;
    for (size_t i = 0; i < dataset->sample_count; i++) {
        require(dataset->samples[i].first == next);
        next += dataset->samples[i].count;
    }
    require(next <= dataset->feature_count);
    for (size_t i = 0; i < dataset->feature_count; i++)
        require(isfinite(dataset->features[i].value));
}

static void read_with(FILE *file, const char *sparse, const char *dense)
{
    struct schema schema = {0};
    struct dataset dataset = {0};
    struct sample_filter filter = {.stride = 1};
    struct error_text error;
    if (fseek(file, 0, SEEK_SET) == 0 && schema_declare(&schema, sparse, dense, &error)) {
        if (dataset_read(&dataset, &schema, file, "input", &filter, &error))
            require(dataset.sample_count == filter.seen);
        else
            require(strncmp(error.text, "input:", strlen("input:")) == 0);
        check_samples(&dataset);
        if (fseek(file, 0, SEEK_SET) == 0)
            schema_mark_seen(&schema, file);
        require(dataset.sample_count == 0 || schema.slots[0].is_seen);
    }
    dataset_free(&dataset);
    schema_free(&schema);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    FILE *file = size ? fmemopen((void *)data, size, "r") : NULL;
    if (!file)
        return 0;
    char *line = first_sample(file);
    read_with(file, "0 1 2", "3:1 4:2");
    if (line) {
        read_with(file, line, "");
        read_with(file, "0", line);
    }
    free(line);
    fclose(file);
    return 0;
}
