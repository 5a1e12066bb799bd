#include "testing.h"

#include "base/buffer.h"
#include "base/text.h"
#include "scratch.h"
#include "submit/chorus.h"
#include "submit/file_set.h"
#include "submit/kubernetes/bundle.h"
#include "submit/node_job.h"
#include "submit/shell_words.h"
#include "submit/tool.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <zlib.h>

#define SECOND INT64_C(1000000000)

static struct arena arena;
static struct error error;

TEST(every_server_and_trainer_gets_one_node_and_the_nodes_are_even)
{
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        struct topology topology = {.servers = 1 + (int)pick(&seed, 20),
                                    .trainers = 1 + (int)pick(&seed, 20)};
        int all = topology.servers + topology.trainers;
        topology.roles_apart = pick(&seed, 4) == 0;
        topology.nodes = topology.roles_apart ? all : 1 + (int)pick(&seed, (unsigned)all);
        struct share sum = {0};
        for (int node = 0; node < topology.nodes; node++) {
            struct share share = shape_share(&topology, node);
            assert_in_range(share.servers + share.trainers, all / topology.nodes,
                            (all + topology.nodes - 1) / topology.nodes);
            sum = (struct share){sum.servers + share.servers, sum.trainers + share.trainers};
        }
        assert_int_equal(sum.servers, topology.servers);
        assert_int_equal(sum.trainers, topology.trainers);
    }
}

static const char *random_text(uint64_t *seed, const char *const *pieces, unsigned count)
{
    struct buffer text = {0};
    for (unsigned length = pick(seed, 10); length > 0; length--)
        buffer_add(&text, pieces[pick(seed, count)]);
    return buffer_finish(&text, &arena);
}

TEST(words_that_need_no_shell_are_those_that_a_shell_finds)
{
    static const char *const pieces[] = {"a",  "b",  "é", " ", " ", "'", "'", "\"", "\"",
                                         "\\", "\n", "$", "=", "#", "~", "*", "-"};
    uint64_t seed = 2;
    for (int compared = 0; compared < 150;) {
        const char *text = random_text(&seed, pieces, COUNT_OF(pieces));
        struct shell_words split;
        if (!shell_words_split(&arena, text, &split) || split.needs_shell)
            continue;
        const char *script =
            arena_printf(&arena, "printf '[%%s]' first %s", text + strspn(text, " \n"));
        /* Before its first word, the end of a line would end the printf. */
        if (text_starts(text + strspn(text, " \n"), "\\\n"))
            continue;
        struct tool_result result;
        assert_true(tool_succeeds(
            &arena, (struct tool_call){(const char *const[]){"sh", "-c", script, NULL}}, &result,
            &error));
        const char *words = strlist_join(&arena, &split.words, "][");
        assert_string_equal(result.output, split.words.count
                                               ? arena_printf(&arena, "[first][%s]", words)
                                               : "[first]");
        compared++;
    }
}

TEST(what_only_a_shell_can_do_is_noticed)
{
    static const char *const lines[] = {"a | b", "A=1 a", "a \"$B\"", "a *.py", "a\nb",
                                        "a > b", "~/a",   "a # b",    "a && b", "a `b`"};
    struct shell_words split;
    for (size_t i = 0; i < COUNT_OF(lines); i++)
        assert_true(shell_words_split(&arena, lines[i], &split) && split.needs_shell);
    assert_true(shell_words_split(&arena, "a --b=1 '$c' \\\n d#\n", &split) && !split.needs_shell);
    assert_string_equal(strlist_join(&arena, &split.words, "|"), "a|--b=1|$c|d#");
    assert_false(shell_words_split(&arena, "a 'b", &split));
}

static const char *line_of(const struct node_job *job, int node)
{
    struct strlist line = node_job_line(&arena, job, (struct node_assignment){node, "m:1", NULL});
    return strlist_join(&arena, &line, " ");
}

TEST(a_job_file_of_version_1_gives_each_node_its_line)
{
    struct node_job job, again;
    const char *text = file_read(&arena, FIXTURES "/submitted-v1/job.json", 4096);
    assert_true(node_job_parse(&arena, text, &job, &error));
    assert_true(
        node_job_parse(&arena, json_finish(node_job_describe(&job), &arena), &again, &error));
    assert_string_equal(env_get(&again.variables, "NOTE"), "a\n'b'");
    assert_string_equal(line_of(&again, 1), "run --job_id=ctr --server_num=0 --trainer_num=2 "
                                            "--nnodes=2 --master=m:1 --rank=1 train.py a b");
    job = (struct node_job){.command = "torchrun", .operands = job.operands, .topology = {4, 2}};
    assert_string_equal(
        line_of(&job, 1),
        "torchrun --nnodes=2:4 --rdzv-backend=c10d --rdzv-endpoint=m:1 train.py a b");
    assert_false(node_job_parse(&arena, "{\"version\": 2}", &job, &error));
    assert_contains(error.message, "version 2");
}

static const char *names_in(const struct file_set *file_set)
{
    struct strlist names = {0};
    for (int i = 0; i < file_set->count; i++)
        strlist_add(&arena, &names, file_set->items[i].name);
    return strlist_join(&arena, &names, " ");
}

TEST(file_set_keeps_paths_below_the_dir_and_each_file_once)
{
    static const char *const files[] = {"out.txt", "job/a.py", "job/b[1].py", "job/d/e/f",
                                        "job/d/__pycache__/x"};
    dir_make("job/d/e", 0700);
    dir_make("job/d/__pycache__", 0700);
    for (size_t i = 0; i < COUNT_OF(files); i++)
        assert_true(file_write(files[i], "12", true, 0600));
    assert_int_equal(chdir("job") | symlink("..", "d/e/loop"), 0);
    struct file_set file_set = {0};
    int matches;
    assert_true(file_set_add_matches(&arena, &file_set, "./*.py", &matches, &error) &&
                matches == 2);
    assert_true(file_set_add_matches(&arena, &file_set, "b[1].py", &matches, &error) &&
                matches == 1);
    assert_true(file_set_add(&arena, &file_set, "d/", &error) &&
                file_set_add(&arena, &file_set, "../out.txt", &error));
    assert_true(file_set_add(&arena, &file_set, "d/../a.py", &error) &&
                file_set_finish(&file_set, &error));
    assert_string_equal(names_in(&file_set), "a.py b[1].py d/e/f out.txt");
    assert_int_equal(file_set.size, 8);
    file_write("out.txt", "another", true, 0600);
    assert_true(file_set_add(&arena, &file_set, "out.txt", &error));
    assert_false(file_set_finish(&file_set, &error));
    assert_contains(error.message, "would arrive as out.txt");
}

/* What is at "file" after a copy from the time 20 has been offered for it. */
static const char *after_install(const char *there, int64_t modified, mode_t mode,
                                 struct strlist *newer)
{
    unlink("file");
    assert_true(file_write("file", there, true, 0600) && file_write("draft", "sent", true, mode));
    modification_time_set("file", modified * SECOND);
    assert_true(file_set_install(&arena, "draft", "file", 20 * SECOND, newer));
    assert_int_equal(access("draft", F_OK), -1);
    return file_read(&arena, "file", 100);
}

TEST(a_copy_replaces_any_file_but_a_newer_one)
{
    struct strlist newer = {0};
    struct stat status;
    assert_string_equal(after_install("older", 19, 0600, &newer), "sent");
    assert_true(stat("file", &status) == 0 && modification_time(&status) == 20 * SECOND);
    assert_string_equal(after_install("twin", 20, 0600, &newer), "sent");
    assert_string_equal(after_install("sent", 21, 0600, &newer), "sent");
    assert_true(stat("file", &status) == 0 && modification_time(&status) == 21 * SECOND);
    assert_string_equal(after_install("sent", 21, 0700, &newer), "sent");
    assert_true(stat("file", &status) == 0 && status.st_mode & S_IXUSR);
    assert_int_equal(newer.count, 0);
    assert_string_equal(after_install("mine", 21, 0600, &newer), "mine");
    assert_contains(file_set_describe_newer(&arena, &newer), "keeps them: file;");
}

TEST(a_bundle_opens_only_with_its_token_and_yields_to_what_the_job_wrote)
{
    struct file_set file_set = {0};
    struct buffer bundle = {0};
    struct stat status;
    assert_true(file_write("private", "sent", true, 0600) && dir_make("parts", 0700));
    modification_time_set("private", ((int64_t)time(NULL) + 3600) * SECOND);
    assert_true(file_set_add(&arena, &file_set, "private", &error) &&
                bundle_pack(&file_set, "token", &bundle, &error));
    int part = file_open_log("parts/0", true, 0600);
    write_all(part, bundle.data, bundle.length);
    close(part);
    buffer_free(&bundle);
    assert_false(bundle_unpack("parts", NULL, "work", &error));
    assert_false(bundle_unpack("parts", "other", "work", &error));
    assert_true(bundle_unpack("parts", "token", "work", &error));
    assert_true(stat("work/private", &status) == 0 && (status.st_mode & ACCESSPERMS) == 0600);
    assert_true(file_write("work/private", "mine", true, 0600));
    modification_time_set("work/private", ((int64_t)time(NULL) + 60) * SECOND);
    assert_true(bundle_unpack("parts", "token", "work", &error));
    assert_string_equal(file_read(&arena, "work/private", 100), "mine");
}

TEST(a_bundle_of_version_1_opens)
{
    static const char plain[] = "longboat-files 1\0x2 d/a b\0hi";
    Bytef packed[100];
    uLongf length = sizeof packed;
    assert_int_equal(compress(packed, &length, (const Bytef *)plain, sizeof plain - 1), Z_OK);
    dir_make("parts", 0700);
    int part = file_open_log("parts/0", true, 0600);
    write_all(part, packed, length);
    close(part);
    assert_true(bundle_unpack("parts", NULL, "work", &error));
    assert_string_equal(file_read(&arena, "work/d/a b", 100), "hi");
    assert_int_equal(access("work/d/a b", X_OK), 0);
}

static void sing(struct chorus *chorus, int node, const char *text)
{
    chorus_feed(chorus, node, STDOUT_FILENO, text, strlen(text));
}

TEST(the_chorus_keeps_lines_whole_and_shows_a_shared_message_once)
{
    int console = dup(STDOUT_FILENO), file = file_open_log("heard", true, 0600);
    dup2(file, STDOUT_FILENO);
    struct chorus *chorus = chorus_new(2);
    chorus_name(chorus, 1, "b");
    sing(chorus, 0, "step ");
    sing(chorus, 1, "step 1\nlongboat: job failed\n  where\n");
    sing(chorus, 0, "1\nlongboat: job failed\n  where\nlongboat: mine\n  where\n");
    sing(chorus, 0, "longboat: mine\nend");
    chorus_free(chorus);
    dup2(console, STDOUT_FILENO);
    close(console);
    close(file);
    assert_string_equal(file_read(&arena, "heard", 4096),
                        "[b] step 1\n[node 0] step 1\n"
                        "[node 0] longboat: mine\n[node 0]   where\n[node 0] longboat: mine\n"
                        "[node 0] end\nlongboat: job failed\n  where\n");
}

TEST(the_chorus_breaks_a_long_line_only_for_another_node)
{
    const char *piece = arena_printf(&arena, "%0*d", 100000, 0);
    int console = dup(STDOUT_FILENO), file = file_open_log("heard", true, 0600);
    dup2(file, STDOUT_FILENO);
    struct chorus *chorus = chorus_new(2);
    sing(chorus, 0, piece);
    sing(chorus, 0, piece);
    sing(chorus, 0, "end\n");
    sing(chorus, 0, piece);
    sing(chorus, 1, "other\n");
    sing(chorus, 0, piece);
    chorus_free(chorus);
    dup2(console, STDOUT_FILENO);
    close(console);
    close(file);
    assert_true(text_equal(
        file_read(&arena, "heard", 1 << 20),
        arena_printf(&arena, "[node 0] %s%send\n[node 0] %s\n[node 1] other\n[node 0] %s\n", piece,
                     piece, piece, piece)));
}

static bool run_shell(const char *script, struct tool_call call, struct tool_result *result)
{
    call.words = (const char *const[]){"sh", "-c", script, NULL};
    return tool_succeeds(&arena, call, result, &error);
}

TEST(a_tool_is_fed_and_heard_at_once_and_is_given_up_in_time)
{
    size_t length = 1 << 20;
    struct tool_call call = {.input = arena_alloc(&arena, length, 1), .input_length = length};
    struct tool_result result;
    assert_true(run_shell("cat", call, &result));
    assert_int_equal(result.output_length, length);
    assert_false(run_shell("echo no >&2; exit 3", (struct tool_call){0}, &result));
    assert_string_equal(error.message, "sh failed with status 3: no");
    assert_false(run_shell("exec sleep 1000", (struct tool_call){.timeout = 10}, &result));
    assert_int_equal(error.kind, ERROR_TIMED_OUT);
    assert_false(tool_run(&arena, (struct tool_call){(const char *const[]){"no-such-tool", NULL}},
                          &result, &error));
    assert_int_equal(error.kind, ERROR_NOT_FOUND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_server_and_trainer_gets_one_node_and_the_nodes_are_even),
        cmocka_unit_test(words_that_need_no_shell_are_those_that_a_shell_finds),
        cmocka_unit_test(what_only_a_shell_can_do_is_noticed),
        cmocka_unit_test(a_job_file_of_version_1_gives_each_node_its_line),
        TEST_WITH_DIR(file_set_keeps_paths_below_the_dir_and_each_file_once),
        TEST_WITH_DIR(a_copy_replaces_any_file_but_a_newer_one),
        TEST_WITH_DIR(a_bundle_opens_only_with_its_token_and_yields_to_what_the_job_wrote),
        TEST_WITH_DIR(a_bundle_of_version_1_opens),
        TEST_WITH_DIR(the_chorus_breaks_a_long_line_only_for_another_node),
        TEST_WITH_DIR(the_chorus_keeps_lines_whole_and_shows_a_shared_message_once),
        cmocka_unit_test(a_tool_is_fed_and_heard_at_once_and_is_given_up_in_time),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&arena);
    return failures;
}
