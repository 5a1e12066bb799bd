#include "slots.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n\v\f"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define MAX_SLOT_WIDTH 1000000

bool set_error(struct error_text *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    return false;
}

static void *or_exit(void *memory)
{
    if (!memory) {
        fputs("ctr-fm: out of memory\n", stderr);
        exit(1);
    }
    return memory;
}

void *allocate(size_t count, size_t size)
{
    return or_exit(calloc(count ? count : 1, size));
}

void *grow_by_one(void *items, size_t count, size_t size)
{
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? or_exit(realloc(items, (count ? 2 * count : 1) * size)) : items;
}

/* FNV-1a. */
static uint64_t salt_of(const char *name)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (; *name; name++)
        hash = (hash ^ (unsigned char)*name) * 0x100000001b3;
    return hash;
}

static struct slot *find_slot(const struct schema *schema, const char *name)
{
    uint64_t salt = salt_of(name);
    for (size_t i = 0; i < schema->count; i++)
        if (schema->slots[i].salt == salt && strcmp(schema->slots[i].name, name) == 0)
            return &schema->slots[i];
    return NULL;
}

static struct slot *declare(struct schema *schema, const char *name)
{
    struct slot *known = find_slot(schema, name);
    if (known)
        return known;
    schema->slots = grow_by_one(schema->slots, schema->count, sizeof *schema->slots);
    schema->slots[schema->count] =
        (struct slot){.name = or_exit(strdup(name)), .salt = salt_of(name)};
    return &schema->slots[schema->count++];
}

/* Ends the word at its colon, and returns what follows, or NULL. */
static char *split_word(char *word)
{
    char *colon = strchr(word, ':');
    if (colon)
        *colon++ = '\0';
    return colon;
}

/* A negative number keeps its bits. */
static bool parse_integer(const char *text, uint64_t *value)
{
    char *end;
    errno = 0;
    *value = *text == '-' ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, 10);
    return isdigit((unsigned char)text[*text == '-']) && !*end && !errno;
}

static bool declare_dense(struct schema *schema, char *word, struct error_text *error)
{
    const char *text = split_word(word);
    uint64_t width;
    if (!text || !parse_integer(text, &width) || width < 1 || width > MAX_SLOT_WIDTH)
        return set_error(error, "dense slot %s needs its width, as in %s:13", word, word);
    struct slot *slot = declare(schema, word);
    if (slot == schema->slots)
        return set_error(error, "the label, %s, cannot be a dense slot", word);
    slot->width = width;
    return true;
}

bool schema_declare(struct schema *schema, const char *sparse, const char *dense,
                    struct error_text *error)
{
    char *words = or_exit(strdup(sparse));
    char *rest;
    for (char *word = strtok_r(words, BLANKS, &rest); word; word = strtok_r(NULL, BLANKS, &rest)) {
        split_word(word);
        declare(schema, word);
    }
    free(words);
    if (!schema->count)
        return set_error(error, "the sparse slots must name the label at least");
    words = or_exit(strdup(dense));
    char *word = strtok_r(words, BLANKS, &rest);
    while (word && declare_dense(schema, word, error))
        word = strtok_r(NULL, BLANKS, &rest);
    bool ok = !word;
    free(words);
    return ok;
}

void schema_free(struct schema *schema)
{
    for (size_t i = 0; i < schema->count; i++)
        free(schema->slots[i].name);
    free(schema->slots);
}

struct lines {
    FILE *file;
    char *buffer;
    char *rest; /* of the buffer, after a CR that ended a line; or NULL */
    size_t capacity, number;
    bool has_nul; /* the last line */
};

/* Lines end with LF, CR LF or CR, as they do for Python. */
static char *read_line(struct lines *lines)
{
    if (!lines->rest) {
        ssize_t length = getline(&lines->buffer, &lines->capacity, lines->file);
        if (length < 0)
            return NULL;
        lines->rest = lines->buffer;
        lines->has_nul = strlen(lines->buffer) != (size_t)length;
    }
    char *line = strsep(&lines->rest, "\r");
    if (lines->rest && (!*lines->rest || *lines->rest == '\n'))
        lines->rest = NULL;
    lines->number++;
    return line;
}

/* The next that is not blank, or NULL. */
static char *next_line(struct lines *lines)
{
    for (char *line; (line = read_line(lines));) {
        /* On any line, since files get joined. */
        if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
            line += strlen(BYTE_ORDER_MARK);
        if (lines->has_nul || line[strspn(line, BLANKS)])
            return line;
    }
    return NULL;
}

char *first_sample(FILE *file)
{
    struct lines lines = {.file = file};
    const char *line = next_line(&lines);
    char *copy = line ? or_exit(strdup(line)) : NULL;
    free(lines.buffer);
    return copy;
}

const struct slot *schema_first_unseen(const struct schema *schema)
{
    for (size_t i = 0; i < schema->count; i++)
        if (!schema->slots[i].is_seen)
            return &schema->slots[i];
    return NULL;
}

void schema_mark_seen(struct schema *schema, FILE *file)
{
    struct lines lines = {.file = file};
    for (char *line, *rest; schema_first_unseen(schema) && (line = next_line(&lines));) {
        for (char *word = strtok_r(line, BLANKS, &rest); word;
             word = strtok_r(NULL, BLANKS, &rest)) {
            split_word(word);
            struct slot *slot = find_slot(schema, word);
            if (slot)
                slot->is_seen = true;
        }
    }
    free(lines.buffer);
}

struct parser {
    struct dataset *dataset;
    const struct schema *schema;
    size_t *counts; /* of the line's values, by slot */
    struct sample sample;
    struct error_text error;
};

static bool add_feature(struct parser *parser, uint64_t key, float value)
{
    struct dataset *dataset = parser->dataset;
    dataset->features =
        grow_by_one(dataset->features, dataset->feature_count, sizeof *dataset->features);
    dataset->features[dataset->feature_count++] = (struct feature){key, value};
    parser->sample.count++;
    return true;
}

static bool parse_value(struct parser *parser, const struct slot *slot, const char *text)
{
    size_t index = parser->counts[slot - parser->schema->slots]++;
    if (slot->width) {
        char *end;
        float number = strtof(text, &end);
        if (end == text || *end || !isfinite(number))
            return set_error(&parser->error, "slot %s needs a finite number, not '%.40s'",
                             slot->name, text);
        return add_feature(parser, slot->salt + index, number);
    }
    uint64_t value;
    if (!parse_integer(text, &value))
        return set_error(&parser->error, "slot %s needs an integer of up to 64 bits, not '%.40s'",
                         slot->name, text);
    if (slot != parser->schema->slots)
        return value ? add_feature(parser, slot->salt + value, 1) : true;
    parser->sample.label = value;
    if (value > 1)
        return set_error(&parser->error, "the label, %s, must be 0 or 1, not %.40s", slot->name,
                         text);
    return true;
}

static bool check_counts(struct parser *parser)
{
    const struct slot *slots = parser->schema->slots;
    if (parser->counts[0] != 1)
        return set_error(&parser->error, "the label, %s, must be there once", slots[0].name);
    for (size_t i = 1; i < parser->schema->count; i++)
        if (slots[i].width && parser->counts[i] && parser->counts[i] != slots[i].width)
            return set_error(&parser->error, "slot %s needs %zu values, not %zu", slots[i].name,
                             slots[i].width, parser->counts[i]);
    return true;
}

static bool parse_sample(struct parser *parser, char *line)
{
    struct dataset *dataset = parser->dataset;
    parser->sample = (struct sample){.first = dataset->feature_count};
    memset(parser->counts, 0, parser->schema->count * sizeof *parser->counts);
    char *rest;
    for (char *word = strtok_r(line, BLANKS, &rest); word; word = strtok_r(NULL, BLANKS, &rest)) {
        const char *value = split_word(word);
        if (!value)
            return set_error(&parser->error, "'%.40s' is not slot:value", word);
        const struct slot *slot = find_slot(parser->schema, word);
        if (slot && !parse_value(parser, slot, value))
            return false;
    }
    if (!check_counts(parser))
        return false;
    dataset->samples =
        grow_by_one(dataset->samples, dataset->sample_count, sizeof *dataset->samples);
    dataset->samples[dataset->sample_count++] = parser->sample;
    return true;
}

bool dataset_read(struct dataset *dataset, const struct schema *schema, FILE *file,
                  const char *name, struct sample_filter *filter, struct error_text *error)
{
    struct parser parser = {
        .dataset = dataset, .schema = schema, .counts = allocate(schema->count, sizeof(size_t))};
    struct lines lines = {.file = file};
    bool ok = true;
    for (char *line; ok && (line = next_line(&lines));) {
        if (lines.has_nul)
            ok = set_error(&parser.error, "this is not text; is the file compressed?");
        else if (filter->seen++ % filter->stride == filter->offset)
            ok = parse_sample(&parser, line);
    }
    if (!ok)
        set_error(error, "%s:%zu: %s", name, lines.number, parser.error.text);
    else if (!feof(file))
        ok = set_error(error, "cannot read %s: %s", name, strerror(errno));
    free(lines.buffer);
    free(parser.counts);
    return ok;
}

void dataset_free(struct dataset *dataset)
{
    free(dataset->samples);
    free(dataset->features);
}
