/* `longboat submit`: sends a job to this machine or to a cluster. */
#include "submit/submit.h"
#include "base/text.h"
#include "cli/commands.h"
#include "submit/paddlerec/engine.h"

static const struct option_def definitions[] = {
    {"model", .letter = 'm', .kind = OPTION_PATH, .value = "FILE",
     .help = "PaddleRec's config.yaml, which says what to run."},
    {"backend", .letter = 'b', .kind = OPTION_PATH, .value = "FILE",
     .help = "A backend.yaml, which says where to run it."},
    {"on", .kind = OPTION_CHOICE, .value = "local|ssh|slurm|kubernetes",
     .help = "The back end, in place of the one that the file names."},
    {"mode", .value = "NAME", .help = "The runner to run, in place of config.yaml's mode."},
    {"hosts", .value = "LIST", .help = "For ssh: the hosts, separated by commas."},
    {"hostfile", .kind = OPTION_PATH, .value = "FILE", .help = "For ssh: a file of hosts."},
    {"image", .value = "NAME", .help = "For Kubernetes: the container image."},
    {"dry-run", .kind = OPTION_SWITCH,
     .help = "Print what would be submitted, and neither ask a cluster nor start anything."},
    {"detach", .letter = 'd', .kind = OPTION_SWITCH,
     .help = "Print the job's id and return. status, logs and stop take that id."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {"Options", definitions, TIER_NATIVE};

static bool read_request(const struct invocation *invocation, struct submit_request *request,
                         struct error *error)
{
    const struct options *options = &invocation->options;
    *request = (struct submit_request){
        .arena = invocation->arena,
        .model = option(options, "model")->text,
        .mode = option(options, "mode")->text,
        .backend_path = option(options, "backend")->text,
        .on = option(options, "on")->text,
        .hosts = option(options, "hosts")->text,
        .hostfile = option(options, "hostfile")->text,
        .image = option(options, "image")->text,
        .dry_run = option(options, "dry-run")->number,
        .detached = option(options, "detach")->number,
    };
    if (!request->model && options->operands.count == 0)
        return fail_invalid(error, "submit needs -m CONFIG.yaml, or a line such as '-- torchrun "
                                   "train.py'; see 'longboat submit --help'");
    if (request->model && options->operands.count > 0)
        return fail_invalid(error, "with -m the runner says what to run, so '%s' cannot be given",
                            options->operands.items[0]);
    if (!request->model && text_ends(options->operands.items[0], ".yaml"))
        return fail_invalid(
            error, "give %s after -m if it is a config.yaml, or after -b if it is a backend file",
            options->operands.items[0]);
    if (request->mode && !request->model)
        return fail_invalid(error, "--mode names a runner of a config.yaml, and needs -m");
    if (!request->backend_path)
        return true;
    return document_read(request->arena, request->backend_path, &request->backend, error);
}

/* A command line may be pasted whole, with the program's name. */
static struct strlist without_program(const struct strlist *line)
{
    const char *first = line->items[0];
    bool is_named = text_equal(first, "longboat") || text_ends(first, "/longboat");
    return strlist_slice(line, is_named, line->count - is_named);
}

static int run(struct invocation *invocation)
{
    struct submit_request request;
    struct submission submission;
    struct error error;
    if (!read_request(invocation, &request, &error))
        return error_report(&error);
    if (request.model)
        return engine_submit(&request);
    struct strlist line = without_program(&invocation->options.operands);
    if (!submission_read_backend_file(&submission, &request, true, &error) ||
        !master_prepare(&submission, &line, &error))
        return error_report(&error);
    if (!submission.back_end && request.dry_run)
        return 0; /* PaddleCloud's table is all that there is to show */
    return submission_resolve(&submission, &line, &error) ? submission_run(&submission)
                                                          : error_report(&error);
}

const struct cli_command submit_command = {
    .name = "submit",
    .operands = "[-- run|torchrun|deepspeed ARGUMENT...]",
    .summary = "Send a job to this machine, ssh hosts, Slurm or Kubernetes",
    .description =
        "The job is a config.yaml of PaddleRec's, or any line for Longboat's run, "
        "torchrun or deepspeed. Each node gets a launcher. This follows the job's output, "
        "stops it on Ctrl-C, and exits with its status.",
    .options = (const struct option_group *const[]){&group, NULL},
    .run = run,
};
