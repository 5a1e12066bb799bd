/* A YAML file, as a backend file and as a config.yaml. What is accepted must resolve to JSON. */
#include "fuzzing.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/backend_file.h"
#include "submit/paddlerec/master.h"
#include "submit/paddlerec/program.h"
#include "submit/paddlerec/resolved.h"

#include <string.h>

#define CONFIG                                                    \
    "workspace: w\nmode: r\ndataset: [{name: d, data_path: d}]\n" \
    "phase: [{name: p, model: m, dataset_name: d}]\n"             \
    "runner:\n- name: r\n  class: cluster_train\n  epochs: 1\n"
#define BACKEND "backend: PaddleCloud\ncluster_type: k8s\nsubmit:\n  files: x\n"

static void try_config(struct arena *arena, const struct value *root)
{
    struct config config;
    struct strlist modes = {0};
    struct runner runner;
    struct program program;
    struct error error;
    if (!config_take(arena, root, &config, &error) ||
        !config_modes(&config, NULL, &modes, &error) ||
        !runner_read(&config, modes.items[0], &runner, &error) ||
        !program_choose(&runner, NULL, "f", &program, &error)) {
        require(error.kind == ERROR_INVALID && text_starts(error.message, "f:"));
        return;
    }
    require(program_script(&program.words) < program.words.count);
    json_t *json = json_loads(resolved_text(&runner, &(struct file_set){0}, true), 0, NULL);
    require(json_array_size(json_object_get(json, "phases")) > 0);
    json_decref(json);
}

static void try_backend(struct arena *arena, const struct value *root)
{
    struct submit_request request = {arena, .backend = root, .dry_run = true};
    struct submission submission;
    struct master master = {&submission};
    struct error error;
    if (!submission_begin(&submission, &request, true, &error) || !master_read(&master, &error))
        require(error.kind == ERROR_INVALID);
    require(!env_get(&submission.job.variables, "PATH"));
}

static void try_text(struct arena *arena, const char *text, size_t length)
{
    const struct value *root;
    struct error error;
    if (!document_parse(arena, "f", text, length, &root, &error)) {
        require(error.kind == ERROR_INVALID && text_starts(error.message, "f:"));
        return;
    }
    require(*value_python_text(arena, root) == '{');
    try_config(arena, root);
    try_backend(arena, root);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const starts[] = {CONFIG, CONFIG "  command: ", BACKEND};
    struct arena arena = {0};
    log_set_level(LOG_LEVEL_ERROR);
    try_text(&arena, (const char *)data, size);
    const char *text =
        arena_printf(&arena, "%s%s", starts[size % COUNT_OF(starts)], as_text(&arena, data, size));
    try_text(&arena, text, strlen(text));
    arena_free(&arena);
    return 0;
}
