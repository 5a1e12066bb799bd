/* The commands that the ssh back end runs: one on each host, and one to reach a job's launcher. */
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "job/rdzv_config.h"
#include "submit/ssh/host.h"
#include "submit/ssh/remote_ops.h"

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

enum exec_operand {
    EXEC_ID,
    EXEC_NODE,
    EXEC_ARGUMENTS,
};

static int usage_error(const struct cli_command *command)
{
    log_error("%s is run by 'longboat submit', with %s", command->name, command->operands);
    return STATUS_USAGE;
}

static int run_host(struct invocation *invocation)
{
    const char *const *operands = invocation->options.operands.items;
    if (invocation->options.operands.count != HOST_OPERANDS)
        return usage_error(&ssh_host_command);
    struct ssh_host_options options = {.arena = invocation->arena,
                                       .root = operands[HOST_DIR],
                                       .release = operands[HOST_RELEASE],
                                       .id = operands[HOST_ID],
                                       .link_timeout = strtoll(operands[HOST_TIMEOUT], NULL, 10),
                                       .made_root = text_equal(operands[HOST_MADE_DIR], "yes")};
    if (options.link_timeout <= 0 || !text_to_int(operands[HOST_NODE], 0, MAX_NODES, &options.node))
        return usage_error(&ssh_host_command);
    return ssh_host_run(&options);
}

static int run_exec(struct invocation *invocation)
{
    const struct strlist *operands = &invocation->options.operands;
    struct job_record record;
    struct error error;
    int node;
    if (operands->count <= EXEC_ARGUMENTS ||
        !text_to_int(operands->items[EXEC_NODE], 0, MAX_NODES, &node))
        return usage_error(&ssh_exec_command);
    if (!job_record_load(invocation->arena, operands->items[EXEC_ID], &record, &error))
        return error_report(&error);
    struct strlist arguments =
        strlist_slice(operands, EXEC_ARGUMENTS, operands->count - EXEC_ARGUMENTS);
    int status = ssh_exec(&record, node, &arguments);
    job_record_free(&record);
    return status;
}

const struct cli_command ssh_host_command = {
    .name = "ssh-host",
    .operands = "DIR RELEASE ID NODE MILLISECONDS MADE",
    .summary = "Be the host's end of an ssh session",
    .description = "The ssh back end runs this on each host, and sends it packets on its input.",
    .options = help_only,
    .run = run_host,
};

const struct cli_command ssh_exec_command = {
    .name = "ssh-exec",
    .operands = "ID NODE ARGUMENT...",
    .summary = "Run Longboat on a host of a submitted job",
    .description = "The commands that watch a job run this for one that was submitted through ssh.",
    .options = help_only,
    .run = run_exec,
};
