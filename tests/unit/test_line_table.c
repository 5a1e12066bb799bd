#include "testing.h"

#include "base/buffer.h"
#include "observe/stacks/line_table.h"

#include <stdbool.h>

enum {
    FIRST_LINE = 5000,
    RUNS = 12,
};

/* Instructions that share a line, which is 0 if they have none. */
struct run {
    int bytes;
    int line;
};

static void put(struct buffer *table, int byte)
{
    buffer_append(table, &(uint8_t){(uint8_t)byte}, 1);
}

static void put_pair(struct buffer *table, int bytes, int step)
{
    put(table, bytes);
    put(table, step);
}

static int small_part(int step)
{
    return step > 127 ? 127 : step < -127 ? -127 : step;
}

static void encode_start(struct buffer *table, int bytes_before, int step)
{
    for (; bytes_before > 255; bytes_before -= 255)
        put_pair(table, 255, 0);
    do {
        put_pair(table, bytes_before, small_part(step));
        bytes_before = 0;
    } while ((step -= small_part(step)));
}

static void encode_range(struct buffer *table, struct run run, int step)
{
    for (; step != small_part(step); step -= small_part(step))
        put_pair(table, 0, small_part(step));
    for (; run.bytes > 0; run.bytes -= 254, step = 0)
        put_pair(table, run.bytes > 254 ? 254 : run.bytes, run.line ? step : -128);
}

static void put_varint(struct buffer *table, int value)
{
    for (; value >= 64; value >>= 6)
        put(table, 64 | (value & 63));
    put(table, value);
}

static void put_columns(struct buffer *table, int form, uint64_t *seed)
{
    for (int column = 0; form == 14 && column < 3; column++)
        put_varint(table, (int)pick(seed, 300));
    for (int column = 0; form < 13 && column < (form < 10 ? 1 : 2); column++)
        put(table, (int)pick(seed, 128));
}

static void encode_location(struct buffer *table, struct run run, int step, uint64_t *seed)
{
    for (int left = run.bytes / 2; left > 0; left -= 8, step = 0) {
        int form = 13 + (int)pick(seed, 2);
        if (step >= 0 && step <= 2 && pick(seed, 4))
            form = step ? 10 + step : (int)pick(seed, 11);
        form = run.line ? form : 15;
        put(table, 0x80 | form << 3 | ((left > 8 ? 8 : left) - 1));
        if (form == 13 || form == 14)
            put_varint(table, step < 0 ? -step * 2 + 1 : step * 2);
        put_columns(table, form, seed);
    }
}

static void check_random_table(int minor, uint64_t *seed)
{
    struct run runs[RUNS];
    struct buffer bytes = {0};
    for (int i = 0, line = FIRST_LINE; i < RUNS; i++) {
        bool has_line = minor < 10 || pick(seed, 6);
        int step = !has_line ? 0 : pick(seed, 2) ? (int)pick(seed, 3) : (int)pick(seed, 801) - 400;
        line += step;
        runs[i] = (struct run){2 + 2 * (int)pick(seed, pick(seed, 4) ? 9 : 300), has_line * line};
        if (minor < 10)
            encode_start(&bytes, i ? runs[i - 1].bytes : 0, step);
        else if (minor == 10)
            encode_range(&bytes, runs[i], step);
        else
            encode_location(&bytes, runs[i], step, seed);
    }
    struct line_table table = {minor, FIRST_LINE, (const uint8_t *)bytes.data, bytes.length};
    assert_int_equal(line_table_find(&table, -2), FIRST_LINE);
    for (int i = 0, start = 0; i < RUNS; start += runs[i++].bytes)
        for (int offset = 0; offset < runs[i].bytes; offset += 2)
            assert_int_equal(line_table_find(&table, start + offset), runs[i].line);
    buffer_free(&bytes);
}

TEST(every_instruction_gets_its_line_in_each_format)
{
    uint64_t seed = 11;
    for (int round = 0; round < 300; round++)
        check_random_table(9 + round % 3, &seed);
}

TEST(a_line_beyond_reason_is_unknown)
{
    const uint8_t huge_step[] = {0x80 | 13 << 3, 126, 127, 127, 127, 127, 127, 127, 127};
    assert_int_equal(line_table_find(&(struct line_table){11, 1, huge_step, sizeof huge_step}, 0),
                     0);
    const uint8_t before_the_file[] = {2, (uint8_t)-9};
    assert_int_equal(line_table_find(&(struct line_table){10, 1, before_the_file, 2}, 0), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_instruction_gets_its_line_in_each_format),
        cmocka_unit_test(a_line_beyond_reason_is_unknown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
