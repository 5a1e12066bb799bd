/* A YAML file, as a backend file and as a config.yaml. What is accepted must resolve to JSON. */
#include "fuzzing.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/backend_file.h"
#include "submit/paddlerec/command.h"
#include "submit/paddlerec/config_json.h"
#include "submit/paddlerec/master.h"
#include "submit/yaml/pyyaml.h"

#include <string.h>

#define CONFIG                                                    \
    "workspace: w\nmode: r\ndataset: [{name: d, data_path: d}]\n" \
    "phase: [{name: p, model: m, dataset_name: d}]\n"             \
    "runner:\n- name: r\n  class: cluster_train\n  epochs: 1\n"
#define BACKEND "backend: PaddleCloud\ncluster_type: k8s\nsubmit:\n  files: x\n"

static void try_config(struct arena *arena, const struct value *root)
{
    struct rec_config config;
    struct strlist modes = {0};
    struct rec_runner runner;
    struct rec_command command;
    struct error error;
    if (!rec_config_read(arena, root, &config, &error) ||
        !rec_config_modes(&config, NULL, &modes, &error) ||
        !rec_runner_read(&config, modes.items[0], &runner, &error) ||
        !rec_command_choose(&runner, NULL, "f", &command, &error)) {
        require(error.kind == ERROR_INVALID && text_starts(error.message, "f:"));
        return;
    }
    require(rec_command_script_index(&command.words) < command.words.count);
    json_t *json = json_loads(rec_config_json(&runner, &(struct file_set){0}, true), 0, NULL);
    require(json_array_size(json_object_get(json, "phases")) > 0);
    json_decref(json);
}

static void try_backend(struct arena *arena, const struct value *root)
{
    struct submit_request request = {.arena = arena, .backend = root, .dry_run = true};
    struct submission submission;
    struct rec_master master = {.submission = &submission};
    struct error error;
    if (!submission_read_backend_file(&submission, &request, true, &error) ||
        !rec_master_read(&master, &error))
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
