#include "testing.h"

#include "supervise/output/backlog.h"

enum {
    MEMORY = 100,
    DISK = 333
};

static void push_and_take(const char *dir, size_t capacity)
{
    uint64_t seed = 4;
    struct backlog backlog;
    backlog_init(&backlog, MEMORY, dir, DISK);
    size_t pushed = 0;
    size_t taken = 0;
    size_t fullest = 0;
    for (int step = 0; step < 20000; step++) {
        char data[150];
        size_t length = pick(&seed, sizeof data);
        for (size_t i = 0; i < length; i++)
            data[i] = (char)((pushed + i) % 101);
        if (pick(&seed, 2)) {
            pushed += backlog_push(&backlog, data, length);
        } else {
            length = backlog_pop(&backlog, data, length);
            for (size_t i = 0; i < length; i++)
                assert_int_equal(data[i], taken++ % 101);
        }
        assert_int_equal(backlog_length(&backlog), pushed - taken);
        fullest = pushed - taken > fullest ? pushed - taken : fullest;
    }
    assert_int_equal(fullest, capacity);
    backlog_free(&backlog);
}

TEST(bytes_keep_their_order_through_memory_and_disk)
{
    push_and_take("/tmp", MEMORY + DISK);
}

TEST(without_a_disk_there_is_still_memory)
{
    push_and_take("/proc/none", MEMORY);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_keep_their_order_through_memory_and_disk),
        cmocka_unit_test(without_a_disk_there_is_still_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
