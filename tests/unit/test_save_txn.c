/* A checkpoint's directory over many saves: what is kept, swept away and left alone. */
#include "ps/saving.h"
#include "scratch.h"
#include "testing.h"

#include "ps/checkpoint/save_txn.h"
#include "ps/server/path_policy.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define WHOLE ((struct threads){{1}})

static struct table_config table;
static struct split_table split;

static int listings_until_failure = -1;

/* The linker sends the product's calls here. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
bool __real_dir_read(struct strlist *names, struct arena *owner, const char *path);
bool __wrap_dir_read(struct strlist *names, struct arena *owner, const char *path);
struct strlist __wrap_dir_list(struct arena *owner, const char *path);

bool __wrap_dir_read(struct strlist *names, struct arena *owner, const char *path)
{
    if (listings_until_failure-- != 0)
        return __real_dir_read(names, owner, path);
    *names = (struct strlist){0};
    errno = EIO;
    return false;
}

struct strlist __wrap_dir_list(struct arena *owner, const char *path)
{
    struct strlist names;
    __wrap_dir_read(&names, owner, path);
    return names;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void train(struct split_table *trained, uint64_t round)
{
    split_train(trained, round, round == 1 ? 1000 : 10);
}

static void begin(void)
{
    table = sparse_config(SPARSE_ADAGRAD, 2);
    split = split_new(&table, WHOLE, (struct table_limit){0});
    train(&split, 1);
}

static void end(void)
{
    split_free(&split);
    arena_free(&arena);
}

static void expect_round(const char *path, uint64_t last)
{
    struct split_table model = split_new(&table, WHOLE, (struct table_limit){0});
    for (uint64_t round = 1; round <= last; round++)
        train(&model, round);
    expect_to_load_as(&model, path, WHOLE);
    split_free(&model);
}

/* With a save's directory as its number. */
static const char *listing(void)
{
    struct strlist names = dir_list(&arena, "model");
    for (int i = 0; i < names.count; i++)
        if (save_dir_number(names.items[i]))
            names.items[i] = arena_printf(&arena, "%d", save_dir_number(names.items[i]));
    return strlist_join(&arena, &names, " ");
}

static struct strlist list_kept(void)
{
    struct strlist kept;
    assert_true(checkpoint_list_kept(&kept, &arena, "model", &error));
    return kept;
}

static void save_five_rounds(struct save save)
{
    split_save(&split, "model", save);
    for (uint64_t round = 2; round <= 5; round++) {
        train(&split, round);
        split_save(&split, "model", save);
    }
    struct strlist kept = list_kept();
    assert_int_equal(kept.count, save.keep - 1);
    for (int i = 0; i < kept.count; i++)
        expect_round(kept.items[i], 5 - (uint64_t)(kept.count - i));
    expect_round("model", 5);
}

TEST(the_last_saves_are_kept_and_each_loads_as_it_was)
{
    begin();
    save_five_rounds((struct save){.keep = 3});
    assert_string_equal(listing(),
                        "manifest-00000003.json manifest-00000004.json manifest.json 3 4 5");
    split_save(&split, "model", (struct save){.keep = 1});
    assert_string_equal(listing(), "manifest.json 6");
    end();
}

TEST(files_stay_for_as_long_as_a_kept_save_builds_on_them)
{
    begin();
    save_five_rounds((struct save){.is_incremental = true, .keep = 2});
    split_save(&split, "model", (struct save){.keep = 2});
    assert_string_equal(listing(), "manifest-00000005.json manifest.json 1 2 3 4 5 6");
    expect_round("model/manifest-00000005.json", 5);
    split_save(&split, "model", (struct save){.keep = 2});
    assert_string_equal(listing(), "manifest-00000006.json manifest.json 6 7");
    end();
}

static bool save_without_tables(struct manifest manifest, int keep, bool keeps_last)
{
    struct save_txn txn;
    bool is_saved = save_txn_begin(&txn, "model", 0, &error);
    txn.keeps_last = keeps_last;
    is_saved = is_saved && save_txn_commit(&txn, &manifest, keep, &error);
    save_txn_close(&txn);
    return is_saved;
}

TEST(a_listing_that_fails_once_costs_no_kept_save)
{
    begin();
    int failing = 0;
    int refusals = 0;
    for (bool has_failed = true; has_failed;) {
        dir_remove("model");
        for (int i = 0; i < 3; i++)
            split_save(&split, "model", (struct save){.keep = 3});
        listings_until_failure = failing++;
        bool is_saved = save_without_tables((struct manifest){0}, 0, false);
        has_failed = listings_until_failure < 0;
        listings_until_failure = -1;
        if (!is_saved) {
            assert_contains(error.message, strerror(EIO));
            expect_round("model", 1);
            refusals++;
        }
        struct strlist kept = list_kept();
        assert_true(kept.count >= 2);
        for (int i = 0; i < kept.count; i++)
            expect_round(kept.items[i], 1);
    }
    assert_true(failing > 3 && refusals > 0);
    end();
}

TEST(automatic_saves_neither_replace_nor_rotate_out_the_scripts)
{
    begin();
    split_save(&split, "model", (struct save){.keep = 2});
    for (int i = 0; i < 5; i++)
        assert_true(save_without_tables((struct manifest){.origin = ORIGIN_EXTRA}, 2, true));
    expect_round("model", 1);
    assert_string_equal(listing(), "manifest-00000005.json manifest-00000006.json manifest.json 1");
    for (int i = 0; i < 5; i++)
        assert_true(save_without_tables((struct manifest){.origin = ORIGIN_AUTOMATIC}, 1, false));
    expect_round("model/manifest-00000001.json", 1);
    end();
}

TEST(a_save_that_does_not_finish_leaves_the_last_one_and_nothing_else)
{
    begin();
    split_save(&split, "model", (struct save){0});
    train(&split, 2);
    split_save(&split, "model", (struct save){.is_abandoned = true});
    assert_string_equal(listing(), "manifest.json 1");
    expect_round("model", 1);
    end();
}

/* A limit on the size of files stands for a full disk. */
TEST(a_manifest_that_cannot_be_written_leaves_the_last_one)
{
    struct save_txn txn;
    struct rlimit limit;
    begin();
    split_save(&split, "model", (struct save){0});
    assert_true(save_txn_begin(&txn, "model", 0, &error));
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){20, limit.rlim_max});
    bool is_committed = save_txn_commit(&txn, &(struct manifest){0}, 1, &error);
    setrlimit(RLIMIT_FSIZE, &limit);
    save_txn_close(&txn);
    assert_false(is_committed);
    assert_contains(error.message, "cannot write model/save-00000002");
    assert_string_equal(listing(), "manifest.json 1");
    expect_round("model", 1);
    end();
}

TEST(what_a_killed_save_left_is_swept_away_and_the_users_files_are_not)
{
    begin();
    assert_true(dir_make("model/save-00000007-abcdef", 0777) &&
                file_write("model/save-00000007-abcdef/manifest.new", "{", true, 0666) &&
                file_write("model/.longboat-lock", "", true, 0666) &&
                file_write("model/manifest-7.json", "", true, 0666) &&
                dir_make("model/save-me", 0777));
    split_save(&split, "model", (struct save){0});
    assert_string_equal(listing(), "manifest-7.json manifest.json 8 save-me");
    end();
}

TEST(a_save_does_not_build_on_a_file_that_has_gone)
{
    begin();
    const struct saved_part *part = split_save(&split, "model", (struct save){0})->parts;
    assert_int_equal(unlink(arena_printf(&arena, "model/%s", part->files->name)), 0);
    train(&split, 2);
    split_save(&split, "model", (struct save){.is_incremental = true});
    expect_round("model", 2);
    end();
}

TEST(a_damaged_manifest_costs_no_files_until_a_new_save_is_whole)
{
    begin();
    split_save(&split, "model", (struct save){0});
    assert_true(file_write("model/" MANIFEST_NAME, "{", true, 0666));
    split_save(&split, "model", (struct save){.is_abandoned = true});
    assert_string_equal(listing(), "manifest.json 1");
    split_save(&split, "model", (struct save){.is_incremental = true});
    assert_string_equal(listing(), "manifest.json 2");
    expect_round("model", 1);
    end();
}

static void expect_refusal(const char *text)
{
    struct save_txn txn;
    assert_false(save_txn_begin(&txn, "model", 0, &error));
    save_txn_close(&txn);
    assert_contains(error.message, text);
}

TEST(a_dir_that_is_in_use_or_not_ours_is_not_saved_to)
{
    struct save_txn first;
    assert_true(save_txn_begin(&first, "model", 0, &error));
    expect_refusal("another job is still saving to model");
    expect_refusal("another job is still saving to model"); /* the loser has left the lock alone */
    save_txn_close(&first);
    assert_true(file_write("model/" MANIFEST_NAME, "{\"name\": \"an app\"}", true, 0666));
    expect_refusal("that is not Longboat's");
    assert_true(file_write("model/" MANIFEST_NAME,
                           "{\"format\": \"longboat-checkpoint\", \"version\": 2}", true, 0666));
    expect_refusal("has format version 2");
    assert_string_equal(listing(), MANIFEST_NAME);
    arena_free(&arena);
}

static atomic_bool has_looked_enough;

static void *make_and_remove(void *path)
{
    while (!has_looked_enough)
        if (mkdir(path, 0700) == 0)
            rmdir(path);
    return NULL;
}

TEST(a_dir_that_another_server_has_just_made_is_no_dangling_link)
{
    char top[] = "/tmp/longboat-places-XXXXXX";
    struct arena own = {0};
    struct ps_settings settings = {.root = mkdtemp(top), .checkpoints.dir = "saved"};
    pthread_t other;
    pthread_create(&other, NULL, make_and_remove, (void *)arena_printf(&own, "%s/saved", top));
    bool is_found = true;
    for (int i = 0; i < 5000 && is_found; i++)
        is_found = path_policy_init(&(struct path_policy){0}, &own, &settings, &(struct error){0});
    has_looked_enough = true;
    pthread_join(other, NULL);
    rmdir(top);
    arena_free(&own);
    assert_true(is_found);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(a_dir_that_another_server_has_just_made_is_no_dangling_link),
        TEST_WITH_DIR(the_last_saves_are_kept_and_each_loads_as_it_was),
        TEST_WITH_DIR(files_stay_for_as_long_as_a_kept_save_builds_on_them),
        TEST_WITH_DIR(a_listing_that_fails_once_costs_no_kept_save),
        TEST_WITH_DIR(automatic_saves_neither_replace_nor_rotate_out_the_scripts),
        TEST_WITH_DIR(a_save_that_does_not_finish_leaves_the_last_one_and_nothing_else),
        TEST_WITH_DIR(a_manifest_that_cannot_be_written_leaves_the_last_one),
        TEST_WITH_DIR(what_a_killed_save_left_is_swept_away_and_the_users_files_are_not),
        TEST_WITH_DIR(a_save_does_not_build_on_a_file_that_has_gone),
        TEST_WITH_DIR(a_damaged_manifest_costs_no_files_until_a_new_save_is_whole),
        TEST_WITH_DIR(a_dir_that_is_in_use_or_not_ours_is_not_saved_to),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
