/* Any damage to a checkpoint fails its load, with the name of the file. */
#include "ps/saving.h"
#include "scratch.h"
#include "testing.h"

#include "base/buffer.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define MANIFEST "model/" MANIFEST_NAME
#define THREADS ((struct threads){{1, 2}})

static struct table_config table;
static struct split_table split;

/* A sparse table's parts get more than one file. */
static const struct saved_table *begin(struct table_config config)
{
    table = config;
    split = split_new(&table, (struct threads){{2}}, (struct table_limit){0});
    split_train(&split, 1, 6);
    split_save(&split, "model", (struct save){0});
    split_train(&split, 1, 4);
    return split_save(&split, "model", (struct save){.is_incremental = true});
}

static void end(void)
{
    expect_to_load_as(&split, "model", THREADS);
    split_free(&split);
    arena_free(&arena);
}

static void expect_load_error(const char *text)
{
    struct split_table loaded = split_new(&table, THREADS, (struct table_limit){0});
    assert_false(split_load(&loaded, "model"));
    assert_contains(error.message, text);
    split_free(&loaded);
}

static void flip(int fd, off_t offset)
{
    unsigned char byte;
    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= (unsigned char)(1U << offset % 8);
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
}

static void flip_each_byte(const char *path)
{
    int fd = open(path, O_RDWR);
    for (off_t offset = lseek(fd, 0, SEEK_END); offset-- > 0;) {
        flip(fd, offset);
        expect_load_error(path);
        flip(fd, offset);
    }
    close(fd);
}

static void give_each_wrong_length(const char *path, size_t length)
{
    const char *bytes = file_read(&arena, path, SIZE_MAX / 2);
    int fd = open(path, O_RDWR);
    off_t whole = lseek(fd, 0, SEEK_END);
    assert_int_equal(write(fd, "x", 1), 1);
    expect_load_error(path);
    while (length-- > 0) {
        assert_int_equal(ftruncate(fd, (off_t)length), 0);
        expect_load_error(path);
    }
    assert_int_equal(pwrite(fd, bytes, (size_t)whole, 0), whole);
    close(fd);
}

/* Opening a pipe must not wait for a writer. */
static void put_other_things_in_its_place(const char *path)
{
    assert_int_equal(mkdir(path, 0777), 0);
    expect_load_error(path);
    assert_true(rmdir(path) == 0 && mkfifo(path, 0666) == 0);
    expect_load_error(path);
}

/* Returns how many files there are. */
static int damage_each_file(struct table_config config)
{
    const struct saved_table *saved = begin(config);
    int files = 0;
    for (const struct saved_part *part = saved->parts; part < saved->parts + 2; part++) {
        for (int i = 0; i < part->file_count; i++, files++) {
            const char *path = arena_printf(&arena, "model/%s", part->files[i].name);
            flip_each_byte(path);
            give_each_wrong_length(path, part->files[i].bytes);
            assert_int_equal(rename(path, "aside"), 0);
            expect_load_error(path);
            put_other_things_in_its_place(path);
            assert_int_equal(rename("aside", path), 0);
        }
    }
    end();
    return files;
}

TEST(a_file_that_is_changed_cut_short_or_gone_is_named)
{
    assert_true(damage_each_file(sparse_config(SPARSE_ADAGRAD, 1)) > 2);
    assert_true(damage_each_file(ctr_table_config(CTR_UNIT, SPARSE_NAIVE, SPARSE_NAIVE)) > 2);
    assert_int_equal(damage_each_file(dense_config(DENSE_ADAM, 5)), 2);
}

TEST(so_is_a_manifest)
{
    begin(dense_config(DENSE_ADAM, 5));
    flip_each_byte(MANIFEST);
    give_each_wrong_length(MANIFEST, strlen(file_read(&arena, MANIFEST, MAX_MANIFEST_BYTES)) - 1);
    assert_int_equal(rename(MANIFEST, "aside"), 0);
    expect_load_error("there is no checkpoint at model");
    put_other_things_in_its_place(MANIFEST);
    assert_int_equal(rename("aside", MANIFEST), 0);
    end();
}

TEST(a_manifest_survives_other_line_ends_and_a_byte_order_mark)
{
    struct buffer text = {0};
    begin(sparse_config(SPARSE_SUM, 1));
    buffer_add(&text, "\xef\xbb\xbf");
    for (const char *at = file_read(&arena, MANIFEST, MAX_MANIFEST_BYTES); *at; at++)
        buffer_printf(&text, "%s%c", *at == '\n' ? "\r" : "", *at);
    assert_true(file_write(MANIFEST, buffer_finish(&text, &arena), true, 0666));
    end();
}

static void expect_invalid(struct saved_table saved, struct saved_part first, const char *cause)
{
    struct saved_part parts[] = {first, saved.parts[1]};
    struct manifest manifest = {.number = 1, .tables = &saved, .table_count = 1};
    saved.parts = parts;
    const char *text = manifest_format(&manifest, &arena);
    assert_int_equal(manifest_parse(&manifest, &arena, text, "it", &error), MANIFEST_DAMAGED);
    assert_contains(error.message, cause);
}

TEST(a_sealed_manifest_may_not_lead_outside_its_dir)
{
    static const char *const names[] = {"/etc/passwd", "../table-0", "save-00000001-abcdef/..",
                                        "save-00000001-abcdef/table-/../../../x", "save-1"};
    const struct saved_table *saved = begin(sparse_config(SPARSE_SUM, 1));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct saved_part part = {
            .table = 4, .partition = {0, 2}, .files = {{names[i]}}, .file_count = 1};
        expect_invalid(*saved, part, "a file of a save");
    }
    end();
}

TEST(a_sealed_manifest_must_have_each_element_once)
{
    const struct saved_table *saved = begin(dense_config(DENSE_SGD, 6));
    const struct saved_part first = saved->parts[0];
    struct saved_part wrong[] = {first, first, first, first, first, saved->parts[1]};
    wrong[0].partition.total = 3;
    wrong[1].size++;
    wrong[2].rows++;
    wrong[3].files->bytes -= sizeof(float);
    wrong[4].file_count = 0;
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        expect_invalid(*saved, wrong[i], "its parts do not make up a table");
    end();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(a_file_that_is_changed_cut_short_or_gone_is_named),
        TEST_WITH_DIR(so_is_a_manifest),
        TEST_WITH_DIR(a_manifest_survives_other_line_ends_and_a_byte_order_mark),
        TEST_WITH_DIR(a_sealed_manifest_may_not_lead_outside_its_dir),
        TEST_WITH_DIR(a_sealed_manifest_must_have_each_element_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
