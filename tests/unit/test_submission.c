#include "testing.h"

#include "base/buffer.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "scratch.h"
#include "submit/archive.h"
#include "submit/kubernetes/bundle.h"
#include "submit/node_job.h"
#include "submit/output_mux.h"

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
        struct node_roles sum = {0};
        for (int node = 0; node < topology.nodes; node++) {
            struct node_roles roles = topology_node_roles(&topology, node);
            assert_in_range(roles.servers + roles.trainers, all / topology.nodes,
                            (all + topology.nodes - 1) / topology.nodes);
            sum = (struct node_roles){sum.servers + roles.servers, sum.trainers + roles.trainers};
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
        struct subprocess_result result;
        assert_true(subprocess_check(&arena,
                                     (struct subprocess_options){.argv = ARGV("sh", "-c", script)},
                                     &result, &error));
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

static const char *command_of(const struct node_job *job, int node)
{
    struct strlist line =
        node_job_argv(&arena, job, (struct node_assignment){.index = node, .master = "m:1"});
    return strlist_join(&arena, &line, " ");
}

TEST(a_job_file_of_version_1_gives_each_node_its_line)
{
    struct node_job job, again;
    const char *text = file_read(&arena, FIXTURES "/submitted-v1/job.json", 4096);
    assert_true(node_job_parse(&arena, text, &job, &error));
    assert_true(
        node_job_parse(&arena, json_finish(node_job_to_json(&job), &arena), &again, &error));
    assert_string_equal(env_get(&again.variables, "NOTE"), "a\n'b'");
    assert_string_equal(command_of(&again, 1), "run --job_id=ctr --server_num=0 --trainer_num=2 "
                                               "--nnodes=2 --master=m:1 --rank=1 train.py a b");
    job = (struct node_job){.command = "torchrun", .operands = job.operands, .topology = {4, 2}};
    assert_string_equal(
        command_of(&job, 1),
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

static struct buffer archive_of(const struct file_set *files)
{
    struct buffer stream = {0};
    assert_true(archive_write(&(struct archive_writer){.files = files}, &stream, SIZE_MAX, &error));
    return stream;
}

/* What is at "file" after a copy from the time 20 has been extracted over it. */
static const char *after_extracting(const char *there, int64_t modified, mode_t mode,
                                    const char **warning)
{
    struct file_entry sent = {
        .name = "file", .bytes = "sent", .size = 4, .mode = mode, .modified = 20 * SECOND};
    struct buffer stream = archive_of(&(struct file_set){.items = &sent, .count = 1});
    struct archive_extractor extractor = {.arena = &arena, .dir = "."};
    unlink("file");
    assert_true(file_write("file", there, true, 0600));
    modification_time_set("file", modified * SECOND);
    assert_true(archive_extract(&extractor, stream.data, stream.length, &error));
    assert_true(archive_extract_finish(&extractor, &error));
    assert_true(archive_commit(&extractor, false, warning, &error));
    assert_int_equal(dir_list(&arena, ".").count, 1);
    buffer_free(&stream);
    return file_read(&arena, "file", 100);
}

TEST(a_copy_replaces_any_file_but_a_newer_one)
{
    const char *warning;
    struct stat status;
    assert_string_equal(after_extracting("older", 19, 0600, &warning), "sent");
    assert_true(!warning && stat("file", &status) == 0 &&
                modification_time(&status) == 20 * SECOND);
    assert_string_equal(after_extracting("twin", 20, 0600, &warning), "sent");
    assert_null(warning);
    assert_string_equal(after_extracting("sent", 21, 0600, &warning), "sent");
    assert_true(!warning && stat("file", &status) == 0 &&
                modification_time(&status) == 21 * SECOND);
    assert_string_equal(after_extracting("sent", 21, 0700, &warning), "sent");
    assert_true(!warning && stat("file", &status) == 0 && status.st_mode & S_IXUSR);
    assert_string_equal(after_extracting("mine", 21, 0600, &warning), "mine");
    assert_contains(warning, "./file");
}

TEST(an_archive_arrives_whole_in_chunks_of_any_size)
{
    for (uint64_t round = 0; round < 50; round++) {
        uint64_t seed = round;
        struct file_set files = {0};
        for (unsigned i = pick(&seed, 5); i > 0; i--) {
            const char *text = arena_printf(&arena, "%.*d", (int)pick(&seed, 3) * 100, 0);
            file_set_add_bytes(&arena, &files, arena_printf(&arena, "d/%u/a b", i), text,
                               strlen(text));
        }
        struct archive_writer writer = {.files = &files};
        struct archive_extractor extractor = {.arena = &arena, .dir = "."};
        while (!writer.is_done) {
            struct buffer chunk = {0};
            assert_true(archive_write(&writer, &chunk, 1 + pick(&seed, 150), &error));
            assert_true(archive_extract(&extractor, chunk.data, chunk.length, &error));
            buffer_free(&chunk);
        }
        assert_true(archive_extract_finish(&extractor, &error));
        assert_true(archive_commit(&extractor, false, &(const char *){NULL}, &error));
        for (int i = 0; i < files.count; i++)
            assert_string_equal(file_read(&arena, files.items[i].name, 1000), files.items[i].bytes);
        dir_remove("d");
    }
}

TEST(an_archive_that_is_cut_short_leaves_nothing_and_a_changed_file_is_noticed)
{
    struct file_set files = {0};
    assert_true(dir_make("d", 0700) && dir_make("work", 0700) &&
                file_write("d/a", "sent", true, 0600));
    assert_true(file_set_add(&arena, &files, "d", &error));
    struct buffer stream = archive_of(&files);
    struct archive_extractor extractor = {.arena = &arena, .dir = "work"};
    assert_true(archive_extract(&extractor, stream.data, stream.length - 1, &error));
    assert_false(archive_extract_finish(&extractor, &error));
    archive_abort(&extractor);
    assert_int_equal(dir_list(&arena, "work").count, 0);

    static const char *const changes[] = {"cut", "longer"};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        assert_true(file_write("d/a", changes[i], true, 0600));
        assert_false(
            archive_write(&(struct archive_writer){.files = &files}, &stream, SIZE_MAX, &error));
    }
    buffer_free(&stream);
}

TEST(a_bundle_opens_only_with_its_token_and_yields_to_what_the_job_wrote)
{
    struct file_set file_set = {0};
    struct buffer bundle = {0};
    struct stat status;
    assert_true(file_write("private", "sent", true, 0600) && dir_make("parts", 0700));
    assert_true(dir_make("work", 0700));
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
    assert_true(dir_make("parts", 0700) && dir_make("work", 0700));
    int part = file_open_log("parts/0", true, 0600);
    write_all(part, packed, length);
    close(part);
    assert_true(bundle_unpack("parts", NULL, "work", &error));
    assert_string_equal(file_read(&arena, "work/d/a b", 100), "hi");
    assert_int_equal(access("work/d/a b", X_OK), 0);
}

static void write_text(struct output_mux *mux, int node, const char *text)
{
    output_mux_write(mux, node, STDOUT_FILENO, text, strlen(text));
}

TEST(the_mux_keeps_lines_whole_and_shows_a_shared_message_once)
{
    int console = dup(STDOUT_FILENO), file = file_open_log("shown", true, 0600);
    dup2(file, STDOUT_FILENO);
    struct output_mux *mux = output_mux_new(2);
    output_mux_set_name(mux, 1, "b");
    write_text(mux, 0, "step ");
    write_text(mux, 1, "step 1\nlongboat: job failed\n  where\n");
    write_text(mux, 0, "1\nlongboat: job failed\n  where\nlongboat: mine\n  where\n");
    write_text(mux, 0, "longboat: mine\nend");
    output_mux_free(mux);
    dup2(console, STDOUT_FILENO);
    close(console);
    close(file);
    assert_string_equal(file_read(&arena, "shown", 4096),
                        "[b] step 1\n[node 0] step 1\n"
                        "[node 0] longboat: mine\n[node 0]   where\n[node 0] longboat: mine\n"
                        "[node 0] end\nlongboat: job failed\n  where\n");
}

TEST(the_mux_breaks_a_long_line_only_for_another_node)
{
    const char *piece = arena_printf(&arena, "%0*d", 100000, 0);
    int console = dup(STDOUT_FILENO), file = file_open_log("shown", true, 0600);
    dup2(file, STDOUT_FILENO);
    struct output_mux *mux = output_mux_new(2);
    write_text(mux, 0, piece);
    write_text(mux, 0, piece);
    write_text(mux, 0, "end\n");
    write_text(mux, 0, piece);
    write_text(mux, 1, "other\n");
    write_text(mux, 0, piece);
    output_mux_free(mux);
    dup2(console, STDOUT_FILENO);
    close(console);
    close(file);
    assert_true(text_equal(
        file_read(&arena, "shown", 1 << 20),
        arena_printf(&arena, "[node 0] %s%send\n[node 0] %s\n[node 1] other\n[node 0] %s\n", piece,
                     piece, piece, piece)));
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
        TEST_WITH_DIR(an_archive_arrives_whole_in_chunks_of_any_size),
        TEST_WITH_DIR(an_archive_that_is_cut_short_leaves_nothing_and_a_changed_file_is_noticed),
        TEST_WITH_DIR(a_bundle_opens_only_with_its_token_and_yields_to_what_the_job_wrote),
        TEST_WITH_DIR(a_bundle_of_version_1_opens),
        TEST_WITH_DIR(the_mux_breaks_a_long_line_only_for_another_node),
        TEST_WITH_DIR(the_mux_keeps_lines_whole_and_shows_a_shared_message_once),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&arena);
    return failures;
}
