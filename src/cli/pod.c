/* `longboat pod`: what each pod of a job on Kubernetes runs. */
#include "submit/kubernetes/pod.h"
#include "base/text.h"
#include "cli/commands.h"
#include "job/rdzv_config.h"

#include <stdlib.h>

static const struct option_def definitions[] = {
    {"first", .kind = OPTION_INTEGER, .value = "N", .max = MAX_NODES, .default_text = "0",
     .help = "The node that this Job's index 0 is."},
    {"master", .value = "HOST", .default_text = "localhost", .help = "The name of node 0."},
    {"port", .kind = OPTION_INTEGER, .value = "PORT", .min = 1, .max = MAX_PORT,
     .default_text = "29400", .help = "The coordinator's port."},
    {"encrypted", .kind = OPTION_SWITCH,
     .help = "Decrypt the job's files with " POD_TOKEN_VARIABLE "."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {"Options", definitions, TIER_NATIVE};

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    const char *index = getenv("JOB_COMPLETION_INDEX"), *own = getenv(POD_ADDRESS_VARIABLE);
    struct node_assignment assignment = {0};
    struct error error;
    bool is_encrypted = option(options, "encrypted")->number;
    const char *token = is_encrypted ? getenv(POD_TOKEN_VARIABLE) : NULL;
    if ((is_encrypted && !token) || !index ||
        !text_to_int(index, 0, MAX_NODES, &assignment.index)) {
        error_set(&error, ERROR_INVALID, "this is for the pods that 'longboat submit' creates");
        return error_report(&error);
    }
    assignment.index += (int)option(options, "first")->number;
    /* For a while, node 0's name is unknown, or still leads to the pod that it has replaced. */
    const char *host =
        assignment.index == 0 && !text_is_blank(own) ? own : option(options, "master")->text;
    assignment.master =
        endpoint_format(invocation->arena, host, (int)option(options, "port")->number);
    return pod_run(invocation->arena, assignment, token);
}

const struct cli_command pod_command = {
    .name = "pod",
    .operands = "",
    .summary = "Be one pod of a job on Kubernetes",
    .description = "The pods that 'longboat submit' creates run this.",
    .options = (const struct option_group *const[]){&group, NULL},
    .run = run,
};
