/* `longboat stacks`: where each rank of a running job is. */
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "cli/watch/ranks.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"
#include "observe/roles_json.h"
#include "observe/stacks/comparison.h"

#include <stdio.h>

enum {
    STACKS_VERSION = 1
};

static const struct option_def definitions[] = {
    {"json", .kind = OPTION_SWITCH, .help = "Print one JSON object."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {NULL, definitions, TIER_NATIVE};

static json_t *select_ranks(const json_t *answers, const struct rank_choice *choice,
                            struct role_counts *roles)
{
    json_t *chosen = json_array();
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *response = json_array_get(answers, i);
        const json_t *ranks = json_object_get(response, "ranks");
        if (json_array_size(ranks) > 0)
            *roles = roles_from_json(response);
        for (size_t j = 0; j < json_array_size(ranks); j++)
            if (rank_choice_has(choice, json_get_int(json_array_get(ranks, j), "rank")))
                json_array_append(chosen, json_array_get(ranks, j));
    }
    return chosen;
}

static void print_json(const struct stack_comparison *comparison, json_t *missing)
{
    const json_t *odd = comparison->is_clear ? comparison->odd : NULL;
    print_json_line(json_pack("{si so so sO sO}", "version", STACKS_VERSION, "summary",
                              json_text(comparison->summary), "odd_rank",
                              odd ? json_integer(json_get_int(odd, "rank")) : json_null(), "groups",
                              comparison->groups, "missing", missing));
}

static void print_text(const struct stack_comparison *comparison)
{
    struct buffer text = {0};
    /* With one group, its heading says the same. */
    if (json_array_size(comparison->groups) > 1 ||
        !text_starts(comparison->details, comparison->summary)) {
        write_wrapped(&text, comparison->summary, 0, screen_width());
        buffer_add(&text, "\n");
    }
    printf("%s%s%s", buffer_text(&text), comparison->details,
           text_ends(comparison->details, "\n") ? "" : "\n");
    buffer_free(&text);
}

static int print_stacks(const struct invocation *invocation, const struct job *job,
                        const json_t *reply, const struct rank_choice *choice)
{
    struct arena *arena = invocation->arena;
    struct role_counts roles = {0};
    json_t *ranks = select_ranks(json_object_get(reply, "answers"), choice, &roles);
    json_t *missing = json_incref(json_object_get(reply, "missing"));
    struct stack_comparison comparison = stacks_compare(arena, ranks, &roles);
    int status = json_array_size(missing) ? STATUS_TIMED_OUT
                 : json_array_size(ranks) ? 0
                                          : STATUS_USAGE;
    if (json_array_size(ranks) == 0)
        log_error("job %s has no %s%s just now", text_printable_line(arena, job->name),
                  choice->text ? "rank " : "workers", choice->text ? choice->text : "");
    else if (option(&invocation->options, "json")->number)
        print_json(&comparison, missing);
    else
        print_text(&comparison);
    fflush(stdout);
    for (size_t i = 0; i < json_array_size(missing); i++)
        log_warning("no answer from %s",
                    text_printable_line(arena, json_string_value(json_array_get(missing, i))));
    json_decref(comparison.groups);
    json_decref(missing);
    json_decref(ranks);
    return status;
}

static int run(struct invocation *invocation)
{
    struct rank_choice choice;
    struct job job;
    struct error error;
    if (!rank_choice_read(&invocation->options, &choice, &error) ||
        !job_resolve(invocation, JOB_RUNNING, &job, &error))
        return error_report(&error);
    json_t *reply = job_query(&job, QUERY_STACKS, NULL, &error);
    int status = reply ? print_stacks(invocation, &job, reply, &choice) : error_report(&error);
    json_decref(reply);
    return status;
}

const struct cli_command stacks_command = {
    .name = "stacks",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "Show where each rank of a running job is",
    .description = "It takes the Python stacks of all ranks on all nodes, groups equal ones, and "
                   "names the odd one out first. The job goes on. " JOB_OPERAND_HELP ".",
    .options = (const struct option_group *const[]){&rank_options, &group, &token_options, NULL},
    .run = run,
    .run_submitted = submitted_stacks,
};
