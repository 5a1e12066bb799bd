/* Reading a config.yaml, and resolving it to config.json. */
#include "testing.h"

#include "submit/paddlerec/config_json.h"
#include "submit/paddlerec/uploads.h"

#define TOP "workspace: w\nmode: fit\n"
#define DATA "dataset: [{name: d, data_path: '{workspace}\\d'}]\n"
#define PHASES                                                                                     \
    "phase: [{name: p1, model: m.py, dataset_name: d}, {name: p12, model: m.py, dataset_name: d, " \
    "thread_num: 3}]\n"
/* The keys are on line 6. */
#define WITH(keys) TOP DATA PHASES "runner:\n- {name: fit, " keys "}\n"

static struct arena arena;
static struct rec_config config;
static struct rec_runner runner;

static int tear_down(void **state)
{
    (void)state;
    arena_free(&arena);
    return 0;
}

/* The message with which the file is rejected, or "". */
static const char *error_for(const char *text)
{
    const struct value *root;
    struct strlist modes = {0};
    struct rec_command command;
    struct error error = {0};
    if (!document_parse(&arena, "f", text, strlen(text), &root, &error) ||
        !rec_config_read(&arena, root, &config, &error) ||
        !rec_config_modes(&config, NULL, &modes, &error) ||
        !rec_runner_read(&config, modes.items[0], &runner, &error) ||
        !rec_command_choose(&runner, NULL, "f", &command, &error)) {
        assert_int_equal(error.kind, ERROR_INVALID);
        return arena_strdup(&arena, error.message);
    }
    assert_int_equal(error.kind, ERROR_NONE);
    return "";
}

TEST(a_wrong_file_is_refused_with_its_line_and_key)
{
    static const char *const cases[][2] = {
        {"", "f:1: the key 'workspace' is missing"},
        {"\nWorkspace: w", "f:2: Workspace: the key 'workspace' is missing; is this it?"},
        {"runner: {train_data_dir: d}", "f:1: runner: this is a file of PaddleRec 2"},
        {"workspace: 7", "f:1: workspace: expected a directory's path"},
        {TOP "runner: {name: fit}", "f:3: runner: expected a list of maps"},
        {TOP "runner:\n" PHASES, "f:3: runner: this key needs a value"},
        {TOP PHASES "runner: [fit]", "f:4: runner[0]: expected a map"},
        {TOP PHASES "runner: [{class: train}]", "f:4: runner[0]: the key 'name' is missing"},
        {WITH("") "hyper_parameters: 1", "f:7: hyper_parameters: expected a map"},
        {WITH("") "mode: []", "f:7: mode: expected the name of a runner"},
        {WITH("") "mode: [fit, fitt]",
         "f:7: mode[1]: no runner is named 'fitt'; did you mean 'fit'?"},
        {WITH(""), "f:6: runner[0]: the key 'class' is missing"},
        {WITH("class: cluster"), "f:6: runner[0].class: expected one of train, infer,"},
        {WITH("class: train"), "f:6: runner[0]: the key 'epochs' is missing"},
        {WITH("class: train, epochs: 1.5"), "f:6: runner[0].epochs: expected a whole number"},
        {WITH("class: infer, distribute_strategy: lazy"), "distribute_strategy: expected one of"},
        {WITH("class: cluster_train, fleet_mode: collective"),
         "fleet_mode: collective mode needs a GPU"},
        {WITH("class: infer, device: gpu, selected_gpus: '0,0'"),
         "selected_gpus: expected the numbers"},
        {WITH("class: local_cluster_train, worker_num: 0"),
         "worker_num: expected a whole number from 1"},
        {WITH("class: infer, phases: [p1, p3]"),
         "f:6: runner[0].phases[1]: no phase is named 'p3'"},
        {WITH("class: infer, phases: []"), "phases: a runner needs at least one phase"},
        {WITH("class: infer") "dataset: [{name: other}]",
         "f:4: phase[0].dataset_name: no dataset is named 'd'"},
        {WITH("class: infer") "dataset: [{name: d}]",
         "f:7: dataset[0]: the key 'data_path' is missing"},
        {WITH("class: local_cluster_train") "dataset: []",
         "f:4: phase[0]: a local cluster needs data"},
        {WITH("class: infer") "hyper_parameters: {optimizer: {class: lamb}}",
         "optimizer.class: expected one of SGD"},
        {WITH("class: infer") "hyper_parameters: {optimizer: {learning_rate: '0,1'}}",
         "learning_rate: expected a number"},
        {WITH("class: infer, command: \"a 'b\""), "f:6: runner[0].command: a quote is not closed"},
        {WITH("class: infer, command: []"), "command: expected a program to run"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_contains(error_for(cases[i][0]), cases[i][1]);
}

TEST(what_crashes_upstream_is_read)
{
    assert_string_equal(error_for(WITH("class: INFER, selected_gpus: 0, save_checkpoint_interval: "
                                       "0, phases: p12") "- {name: unused}\n"),
                        "");
    assert_true(runner.infers && !runner.on_gpu);
    assert_int_equal(runner.phase_count, 1);
    assert_string_equal(runner.phases[0].keys->key, "p12");
    assert_string_equal(error_for(WITH("class: infer, phases: 'p12, p1'")), "");
    assert_int_equal(runner.phase_count, 2);
}

TEST(the_device_decides_a_local_clusters_mode)
{
    assert_string_equal(
        error_for(WITH("class: infer, device: gpu, selected_gpus: [0, 1], epochs: 1")), "");
    assert_true(runner.engine == ENGINE_LOCAL_CLUSTER && runner.is_collective &&
                runner.workers == 2);
    assert_string_equal(error_for(WITH("class: local_cluster_train, fleet_mode: pslib, epochs: 1")),
                        "");
    assert_string_equal(rec_runner_fleet_mode(&runner), "PS");
}

TEST(the_resolved_file_is_flattened_and_substituted)
{
    assert_string_equal(
        error_for(WITH(
            "class: train, epochs: 1, phases: [p12, p1], a: {b: 1}") "- {name: fit, epochs: 2, a: "
                                                                     "{c: ['{workspace}']}}\n"
                                                                     "workspace: ./\nmore: {phase: "
                                                                     "[{name: 7, x: 1e-3}]}"),
        "");
    const char *text = rec_config_json(&runner, &(struct file_set){0}, true);
    assert_contains(text, "\"runner\":{\"name\":\"fit\",\"class\":\"train\",\"epochs\":2,"
                          "\"phases\":[\"p1\",\"p12\"]");
    assert_contains(text, "\"runner.fit.a.b\":1,\"runner.fit.a.c\":[\"{workspace}\"]");
    assert_contains(text, "\"dataset.d.data_path\":\".//d\"");
    assert_contains(text, "\"more.phase.7.x\":\"1e-3\",\"debug\":false");
    assert_int_equal(runner.max_threads, 3);
}

TEST(known_keys_reach_the_job_with_the_types_that_they_were_checked_as)
{
    assert_string_equal(
        error_for(TOP "debug: 'true'\nhyper_parameters: {epochs: '7', model: 8}\n"
                      "runner: [{name: fit, class: cluster_train, epochs: '3', worker_num: 9}]\n"
                      "phase: [{name: p, model: m.py, dataset_name: 1, shuffle_filelist: 1}]\n"
                      "dataset: [{name: 1, data_path: 20200601, batch_size: '64'}]"),
        "");
    const char *text = rec_config_json(&runner, &(struct file_set){0}, true);
    assert_contains(text, "\"class\":\"cluster_train\",\"epochs\":3,\"print_interval\"");
    assert_contains(text, "\"dataset_name\":\"1\",\"shuffle_filelist\":true");
    assert_contains(text, "\"dataset.1.data_path\":\"20200601\",\"dataset.1.batch_size\":64");
    assert_contains(
        text, "\"debug\":true,\"hyper_parameters.epochs\":\"7\",\"hyper_parameters.model\":8");
    assert_null(strstr(text, "\"server_num\""));
}

TEST(paths_follow_the_uploaded_files)
{
    struct file_entry entries[] = {{.source = "/x/w/data/a", .name = "data/a"},
                                   {.source = "/x/w/d/b/c", .name = "d/b/c"},
                                   {.source = "/x/w/m.py", .name = "m.py"}};
    struct file_set file_set = {.items = entries, .count = COUNT_OF(entries)};
    assert_string_equal(error_for(WITH("class: infer") "workspace: /x/w/"), "");
    assert_contains(rec_config_json(&runner, &file_set, true),
                    "\"dataset\":{\"name\":\"d\",\"data_path\":\"d\"");
    assert_string_equal(rec_uploads_path(&arena, &file_set, "/x/w/m.py"), "m.py");
    assert_string_equal(rec_uploads_path(&arena, &file_set, "/x/w"), "/x/w");
    assert_string_equal(rec_uploads_path(&arena, &file_set, "/x/w/dat"), "/x/w/dat");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_file_is_refused_with_its_line_and_key),
        cmocka_unit_test(what_crashes_upstream_is_read),
        cmocka_unit_test(the_device_decides_a_local_clusters_mode),
        cmocka_unit_test(the_resolved_file_is_flattened_and_substituted),
        cmocka_unit_test(known_keys_reach_the_job_with_the_types_that_they_were_checked_as),
        cmocka_unit_test(paths_follow_the_uploaded_files),
    };
    return cmocka_run_group_tests(tests, NULL, tear_down);
}
