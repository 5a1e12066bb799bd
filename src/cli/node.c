/* `longboat node`: starts one node of a submitted job from its job files, with no agent. */
#include "cli/commands.h"
#include "job/rdzv_config.h"
#include "submit/node_dir.h"

static const struct option_def definitions[] = {
    {"index", .kind = OPTION_INTEGER, .value = "N", .max = 2 * MAX_NODES, .default_text = "0",
     .help = "This node's number."},
    {"first", .kind = OPTION_INTEGER, .value = "N", .max = MAX_NODES, .default_text = "0",
     .help = "Is added to that, where each role is numbered from 0."},
    {"master", .value = "HOST:PORT", .help = "Where node 0 is."},
    {"address", .value = "ADDRESS", .help = "This node's address, for the others to use."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {"Options", definitions, TIER_NATIVE};

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct node_assignment assignment = {
        .index = (int)(option(options, "first")->number + option(options, "index")->number),
        .master = option(options, "master")->text,
        .address = option(options, "address")->text,
    };
    struct error error;
    node_exec_launcher(invocation->arena, NULL, options->operands.items[0], assignment, &error);
    return error_report(&error);
}

const struct cli_command node_command = {
    .name = "node",
    .operands = "DIR",
    .takes_options_anywhere = true,
    .summary = "Be one node of a submitted job",
    .description = "It becomes the launcher, as an agent of 'longboat submit' has it do. DIR has "
                   "the job files.",
    .options = (const struct option_group *const[]){&group, NULL},
    .run = run,
};
