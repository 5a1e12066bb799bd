/* The commands that the ssh back end runs: one on each host, and one to reach a job's launcher. */
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "job/rdzv_config.h"
#include "submit/ssh/errands.h"
#include "submit/ssh/host/steward.h"

#include <stdlib.h>

enum host_operand {
    HOST_DIR,
    HOST_RELEASE,
    HOST_ID,
    HOST_NODE,
    HOST_TIMEOUT,
    HOST_MADE_DIR,
    HOST_OPERANDS,
};

enum visit_operand {
    VISIT_ID,
    VISIT_NODE,
    VISIT_WORDS,
};

static int refuse_operands(const struct cli_command *command)
{
    log_error("%s is run by 'longboat submit', with %s", command->name, command->operands);
    return STATUS_USAGE;
}

static int be_host(struct invocation *invocation)
{
    const char *const *words = invocation->options.operands.items;
    struct steward steward = {0};
    int node;
    if (invocation->options.operands.count != HOST_OPERANDS ||
        !text_to_int(words[HOST_NODE], 0, MAX_NODES, &node) ||
        (steward.link_timeout = strtoll(words[HOST_TIMEOUT], NULL, 10)) <= 0)
        return refuse_operands(&ssh_host_command);
    berth_find(&steward.berth, invocation->arena, words[HOST_DIR], words[HOST_RELEASE],
               words[HOST_ID], node, text_equal(words[HOST_MADE_DIR], "yes"));
    return steward_run(&steward);
}

static int visit(struct invocation *invocation)
{
    const struct strlist *operands = &invocation->options.operands;
    struct job_record job_record;
    struct error error;
    int node;
    if (operands->count <= VISIT_WORDS ||
        !text_to_int(operands->items[VISIT_NODE], 0, MAX_NODES, &node))
        return refuse_operands(&ssh_visit_command);
    if (!job_record_load(invocation->arena, operands->items[VISIT_ID], &job_record, &error))
        return error_report(&error);
    struct strlist words = strlist_slice(operands, VISIT_WORDS, operands->count - VISIT_WORDS);
    int status = errand_visit(&job_record, node, &words);
    job_record_free(&job_record);
    return status;
}

const struct cli_command ssh_host_command = {
    .name = "ssh-host",
    .operands = "DIR RELEASE ID NODE MILLISECONDS MADE",
    .summary = "Be the host's end of a login",
    .description = "The ssh back end runs this on each host, and speaks to it on its input.",
    .options = help_only,
    .run = be_host,
};

const struct cli_command ssh_visit_command = {
    .name = "ssh-visit",
    .operands = "ID NODE WORD...",
    .summary = "Run Longboat on a host of a submitted job",
    .description = "The commands that watch a job run this for one that was submitted through ssh.",
    .options = help_only,
    .run = visit,
};
