/* A command line and variables, through either command, as far as the plan. */
#include "fuzzing.h"

#include "base/log.h"
#include "base/subprocess.h"
#include "job/paddle/paddle.h"
#include "job/plan.h"
#include "job/torchrun/torchrun.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_PLANNED_JOB = 64
};

static void discard(void *context, const char *text, size_t length)
{
    (void)context;
    (void)text;
    (void)length;
}

static void make_plan(const struct job_spec *spec)
{
    struct generation generation;
    generation_init(&generation, spec);
    struct job_dirs dirs = dirs_preview(spec);
    plan_free(plan_make(spec, &dirs, &generation, true));
    generation_close(&generation);
}

/* Words are separated by blanks, and those in capitals are variables. This node is always given an
 * address, since finding one would look up names. */
static void split_input(struct arena *arena, const char *text, bool torchrun, struct strlist *words,
                        struct strlist *variables)
{
    struct strlist all = strlist_split(arena, text, ' ');
    strlist_add(arena, variables, "POD_IP=127.0.0.1");
    strlist_add(arena, words, "--dry-run");
    if (!torchrun)
        strlist_add(arena, words, "--host=127.0.0.1");
    for (int i = 0; i < all.count; i++)
        if (!strstr(all.items[i], "--ho") && !strstr(all.items[i], "SLURM") &&
            !strstr(all.items[i], "/dev"))
            strlist_add(arena, isupper((unsigned char)*all.items[i]) ? variables : words,
                        all.items[i]);
    strlist_add(arena, words, "train.py");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct strlist words = {0};
    struct strlist variables = {0};
    bool torchrun = size % 2;
    const char *text = as_text(&arena, data, size);
    split_input(&arena, text, torchrun, &words, &variables);
    log_set_handler(discard, NULL);
    struct options options;
    struct error error = {0};
    struct job_spec spec;
    spec_init(&spec, &arena, (char *const *)variables.items);
    if (options_parse(&options, &arena, torchrun ? torchrun_options : paddle_options, words.items,
                      &error) &&
        options.operands.count > 0 &&
        (!torchrun       ? paddle_read
         : size % 4 == 1 ? torchrun_read
                         : torchrun_read_launch)(&spec, &options, &error)) {
        require(spec.workers >= 1 && spec.workers <= MAX_WORKERS);
        require(spec.nodes.self >= 0 && spec.nodes.self < spec.nodes.hosts.count);
        if (spec.workers * spec.nodes.hosts.count <= MAX_PLANNED_JOB)
            make_plan(&spec);
    }
    if (options_parse(&options, &arena, torchrun_options, ARGV("train.py"), &error))
        options_inherit(&options, text, paddle_options, &error);
    arena_free(&arena);
    return 0;
}
