/* DeepSpeed's command line as far as the plan, its --include and --exclude, and .deepspeed_env. */
#include "fuzzing.h"

#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/deepspeed/deepspeed.h"
#include "job/deepspeed/exports.h"
#include "job/plan.h"

#include <ctype.h>
#include <string.h>

#define HOSTS "a slots=2\nb slots=1\nc slots=70\n"

enum {
    ALL_SLOTS = 73,
    MAX_PLANNED_JOB = 64,
};

static void discard(void *context, const char *text, size_t length)
{
    (void)context, (void)text, (void)length;
}

/* A shell must find one word, with no command in it. */
static void try_env_file(struct arena *arena, const char *text, size_t size)
{
    struct deepspeed_exports exports = {.literal.arena = arena, .expanded.arena = arena};
    if (!deepspeed_parse_env_file("input", text, size, &exports, &(struct error){0}))
        return;
    for (int i = 0; i < exports.expanded.entries.count; i++) {
        const char *entry = exports.expanded.entries.items[i];
        struct shell_words split;
        require(shell_words_split(arena, entry, &split) && split.words.count == 1);
        for (const char *at = entry; *at; at += *at == '\\' ? 2 : 1)
            require(*at != '`' && !text_starts(at, "$("));
        require(!env_get(&exports.literal, env_entry_name(arena, entry)));
    }
}

/* The slots that are left, or -1 if the filter is refused. */
static int slots_after(struct arena *arena, const char *text, bool excludes)
{
    struct option_value filter = {.source = "--include", .text = text};
    struct hosts hosts;
    struct error error;
    int slots = 0;
    require(hosts_parse(arena, "hosts", true, HOSTS, strlen(HOSTS), &hosts, &error));
    if (!deepspeed_filter_hosts(arena, &filter, excludes, &hosts, &error))
        return -1;
    for (int i = 0; i < hosts.count; i++) {
        require(strlist_split(arena, hosts.items[i].devices, ',').count == hosts.items[i].slots);
        slots += hosts.items[i].slots;
    }
    return slots;
}

/* Words are separated by blanks, and those in capitals are variables. None may name a file. */
static void try_command_line(struct arena *arena, const char *text)
{
    struct strlist all = strlist_split(arena, text, ' '), words = {0}, variables = {0};
    strlist_add(arena, &variables, "DS_ACCELERATOR=cpu");
    for (int i = 0; i < all.count; i++)
        if (!strstr(all.items[i], "SLURM") && !strstr(all.items[i], "/dev"))
            strlist_add(arena, isupper((unsigned char)*all.items[i]) ? &variables : &words,
                        all.items[i]);
    argv_extend(arena, &words, (const char *const[]){"--dry-run", "-Hnone", "train.py", NULL});
    struct options options;
    struct deepspeed_resources resources;
    struct error error;
    struct job_spec spec;
    spec_init(&spec, arena, (char *const *)variables.items);
    if (!options_parse(&options, arena, deepspeed_options, words.items, &error) ||
        options.operands.count != 1 || !option(&options, "dry-run")->number ||
        !deepspeed_read_resources(&options, &spec.inherited, all.count % 2, &resources, &error) ||
        !deepspeed_read(&spec, &options, &resources, &error))
        return;
    require(spec.workers >= 1 && spec.workers <= MAX_WORKERS);
    if (spec.workers > MAX_PLANNED_JOB)
        return;
    struct generation generation;
    generation_init(&generation, &spec);
    struct job_dirs dirs = dirs_preview(&spec);
    plan_free(plan_make(&spec, &dirs, &generation, true));
    generation_close(&generation);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    log_set_handler(discard, NULL);
    try_env_file(&arena, size ? (const char *)data : "", size);
    int included = slots_after(&arena, text, false), rest = slots_after(&arena, text, true);
    require(included < 0 || included + (rest < 0 ? 0 : rest) == ALL_SLOTS);
    try_command_line(&arena, text);
    arena_free(&arena);
    return 0;
}
