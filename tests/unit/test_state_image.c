/* Snapshots' images: what the writer copies, the reader gets back, however the ranks have changed.
 */
#include "testing.h"

#include "state/pacer.h"
#include "state/reader.h"
#include "state/writer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RANKS = 5,
    ROWS = 7,
    COLUMNS = 6,
    TABLE_FLOATS = BLOCK_BYTES + 3,
};

static struct {
    struct arena arena;
    struct snapshot_id id;
    int world_size;
    struct image_source parts[PART_KIND_COUNT][MAX_RANKS];
} saved;

static bool open_part(void *context, struct part_id part, struct image_source *source,
                      struct error *error)
{
    (void)context;
    (void)error;
    *source = saved.parts[part.kind][part.index];
    return true;
}

static void take_snapshot(struct snapshot_writer *writer, void (*meanwhile)(void))
{
    struct error error;
    struct write_target targets[PART_KIND_COUNT];
    assert_true(writer_plan(writer, &error));
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        uint64_t bytes = writer->images[kind].bytes;
        targets[kind] = (struct write_target){.memory = arena_alloc(&saved.arena, bytes, 1)};
        saved.parts[kind][writer->parts[kind].index] =
            (struct image_source){.read = image_read_memory,
                                  .context = targets[kind].memory,
                                  .bytes = bytes,
                                  .name = "it"};
    }
    saved.id = (struct snapshot_id){.run = 1, .step = 9};
    saved.world_size = writer->parts[PART_RANK].count;
    assert_true(writer_copy_at_once(writer, targets, &error));
    if (meanwhile)
        meanwhile();
    assert_true(writer_copy_background(writer, &error));
    assert_true(writer_seal(writer, &saved.id, &error));
}

static void open_writer(struct snapshot_writer *writer, int rank, int world_size,
                        const lb_tensor *tensors, size_t count)
{
    writer_init(writer, (struct part_id){PART_SHARED, rank, world_size},
                (struct part_id){PART_RANK, rank, world_size});
    assert_true(writer_set_tensors(writer, tensors, count, &(struct error){0}));
}

static void write_rank(int rank, int world_size, const lb_tensor *tensors, size_t count)
{
    struct snapshot_writer writer;
    open_writer(&writer, rank, world_size, tensors, count);
    take_snapshot(&writer, NULL);
    writer_free(&writer);
}

static enum error_kind read_rank(int rank, int world_size, const lb_tensor *tensors, size_t count)
{
    struct snapshot_reader reader;
    struct error error;
    struct reader_setup setup = {.id = saved.id,
                                 .part_counts = {saved.world_size, saved.world_size},
                                 .rank = rank,
                                 .world_size = world_size,
                                 .open_part = open_part};
    bool ok = reader_open(&reader, setup, &error) && reader_read(&reader, tensors, count, &error);
    reader_close(&reader);
    return ok ? ERROR_NONE : error.kind;
}

static lb_tensor floats(const char *name, void *data, int64_t count, int flags)
{
    return (lb_tensor){
        .name = name, .dtype = "F32", .data = data, .flags = flags, .dims = 1, .shape = {count}};
}

static int free_images(void **state)
{
    (void)state;
    arena_free(&saved.arena);
    return 0;
}

/* A rank's piece of a matrix that is cut along one dimension. Late ranks may get nothing. */
static lb_tensor shard(float *data, int dimension, int rank, int world_size)
{
    lb_tensor tensor = {.name = "matrix",
                        .dtype = "F32",
                        .data = data,
                        .flags = LB_SHARDED,
                        .dims = 2,
                        .shape = {ROWS, COLUMNS},
                        .full_shape = {ROWS, COLUMNS}};
    int64_t size = tensor.shape[dimension];
    int64_t each = (size + world_size - 1) / world_size;
    int64_t first = rank * each < size ? rank * each : size;
    tensor.offset[dimension] = first;
    tensor.shape[dimension] = first + each < size ? each : size - first;
    for (int64_t row = 0; row < tensor.shape[0]; row++)
        for (int64_t column = 0; column < tensor.shape[1]; column++)
            *data++ = (float)((row + tensor.offset[0]) * COLUMNS + column + tensor.offset[1] + 1);
    return tensor;
}

TEST(shards_are_restored_under_any_other_cut)
{
    for (int cut = 0; cut < 2 * MAX_RANKS; cut++) {
        float expected[ROWS * COLUMNS];
        for (int rank = 0; rank <= cut / 2; rank++) {
            lb_tensor piece = shard(expected, cut % 2, rank, cut / 2 + 1);
            write_rank(rank, cut / 2 + 1, &piece, 1);
        }
        for (int other = 0; other < 2 * MAX_RANKS; other++) {
            for (int rank = 0; rank <= other / 2; rank++) {
                float got[ROWS * COLUMNS] = {0};
                lb_tensor piece = shard(expected, other % 2, rank, other / 2 + 1);
                piece.data = got;
                assert_int_equal(read_rank(rank, other / 2 + 1, &piece, 1), ERROR_NONE);
                assert_memory_equal(got, expected,
                                    (size_t)(piece.shape[0] * piece.shape[1]) * sizeof *got);
            }
        }
    }
}

TEST(replicated_tensors_are_shared_out_and_tied_ones_stored_once)
{
    static float big[TABLE_FLOATS], other[TABLE_FLOATS], got[2][TABLE_FLOATS];
    for (int i = 0; i < TABLE_FLOATS; i++)
        other[i] = -(big[i] = (float)i);
    lb_tensor tensors[] = {floats("a", big, TABLE_FLOATS, LB_REPLICATED),
                           floats("b", other, TABLE_FLOATS, LB_REPLICATED),
                           floats("tied", big, TABLE_FLOATS, LB_REPLICATED)};
    for (int rank = 0; rank < 2; rank++) {
        write_rank(rank, 2, tensors, 3);
        assert_in_range(saved.parts[PART_SHARED][rank].bytes, sizeof big, sizeof big + 8192);
    }
    lb_tensor wanted[] = {floats("tied", got[0], TABLE_FLOATS, 0),
                          floats("b", got[1], TABLE_FLOATS, 0)};
    assert_int_equal(read_rank(2, 3, wanted, 2), ERROR_NONE);
    assert_memory_equal(got[0], big, sizeof big);
    assert_memory_equal(got[1], other, sizeof other);
}

TEST(what_differs_between_ranks_needs_the_same_world_size)
{
    for (int rank = 0; rank < 2; rank++) {
        float own[] = {(float)rank, (float)rank + 5, 3};
        lb_tensor tensors[] = {floats("own", own, 1, 0), floats("any", own + 1, 1, LB_ANY_RANK),
                               floats("same", own + 2, 1, 0)};
        write_rank(rank, 2, tensors, 3);
    }
    float got[2] = {0};
    lb_tensor own = floats("own", got, 1, 0);
    lb_tensor others[] = {floats("any", got, 1, LB_ANY_RANK), floats("same", got + 1, 1, 0)};
    assert_int_equal(read_rank(1, 2, &own, 1), ERROR_NONE);
    assert_true(got[0] == 1);
    assert_int_equal(read_rank(1, 3, &own, 1), ERROR_INVALID);
    assert_int_equal(read_rank(3, 4, others, 2), ERROR_NONE);
    assert_true(got[0] == 6 && got[1] == 3);
}

TEST(state_that_does_not_fit_overwrites_nothing)
{
    float values[] = {1, 2, 3};
    lb_tensor tensors[] = {floats("a", values, 1, 0), floats("b", values + 1, 2, 0)};
    write_rank(0, 1, tensors, 2);
    values[0] = 7;
    lb_tensor misfits[] = {floats("b", values + 1, 1, 0), floats("c", values + 1, 2, 0),
                           tensors[1]};
    misfits[2].dtype = "I32";
    for (size_t i = 0; i < COUNT_OF(misfits); i++) {
        tensors[1] = misfits[i];
        assert_int_equal(read_rank(0, 1, tensors, 2), ERROR_INVALID);
        assert_true(values[0] == 7);
    }
}

TEST(any_changed_bit_is_found)
{
    float values[40] = {1, 2, 3};
    lb_tensor tensors[] = {floats("a", values, 20, LB_REPLICATED), floats("b", values + 20, 20, 0)};
    write_rank(0, 1, tensors, 2);
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        const struct image_source *part = &saved.parts[kind][0];
        for (uint64_t at = 0; at < part->bytes; at++) {
            unsigned char *byte = (unsigned char *)part->context + at;
            *byte ^= (unsigned char)(1 << at % 8);
            assert_int_equal(read_rank(0, 1, tensors, 2), ERROR_FAILED);
            *byte ^= (unsigned char)(1 << at % 8);
        }
    }
    assert_int_equal(read_rank(0, 1, tensors, 2), ERROR_NONE);
    saved.id.step++;
    assert_int_equal(read_rank(0, 1, tensors, 2), ERROR_FAILED);
}

static float steady, clamped;

static void change_both(void)
{
    steady++;
    clamped++;
}

TEST(a_tensor_is_copied_in_the_background_only_once_it_has_held_still)
{
    float got[2] = {0};
    lb_tensor tensors[] = {floats("steady", &steady, 1, LB_BACKGROUND),
                           floats("clamped", &clamped, 1, LB_BACKGROUND)};
    struct snapshot_writer writer;
    open_writer(&writer, 0, 1, tensors, 2);
    take_snapshot(&writer, NULL);
    clamped++;
    assert_true(writer_verify(&writer, &(struct error){0}));
    take_snapshot(&writer, change_both);
    writer_free(&writer);
    tensors[0].data = got;
    tensors[1].data = got + 1;
    assert_int_equal(read_rank(0, 1, tensors, 2), ERROR_NONE);
    assert_true(got[0] == steady && got[1] == clamped - 1);
}

TEST(every_number_is_told_finite_or_not)
{
    for (uint32_t high = 0; high <= UINT16_MAX; high++) {
        uint16_t halves[100] = {0};
        uint32_t words[100] = {0};
        float number;
        halves[high % 100] = (uint16_t)high;
        words[high % 100] = high << 16;
        memcpy(&number, &words[high % 100], sizeof number);
        double doubles[100] = {[57] = number};
        bool is_allowed = isfinite(number) || number < 0;
        assert_int_equal(block_is_finite(halves, sizeof halves, dtype_find("BF16")), is_allowed);
        assert_int_equal(block_is_finite(words, sizeof words, dtype_find("F32")), is_allowed);
        assert_int_equal(block_is_finite(doubles, sizeof doubles, dtype_find("F64")), is_allowed);
        assert_int_equal(block_is_finite(halves, sizeof halves, dtype_find("F16")),
                         (high & 0x7c00) != 0x7c00 || high == 0xfc00);
    }
}

TEST(snapshots_are_spaced_to_cost_under_a_hundredth)
{
    struct pacer waiting = {.cores = 1};
    struct pacer busy = waiting;
    struct pacer_sample sample = {
        .steps = 10, .elapsed = 2, .blocked = 0.001, .copy_cpu = 0.05, .latency = 0.06};
    assert_int_equal(pacer_interval(&waiting, 600), 1);
    pacer_add(&waiting, sample);
    assert_int_equal(pacer_interval(&waiting, 600), 1);
    sample.training_cpu = 2;
    pacer_add(&busy, sample);
    assert_in_range(pacer_interval(&busy, 600), 26, 30);
    assert_int_equal(pacer_interval(&busy, 0.9), 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_are_restored_under_any_other_cut),
        cmocka_unit_test(replicated_tensors_are_shared_out_and_tied_ones_stored_once),
        cmocka_unit_test(what_differs_between_ranks_needs_the_same_world_size),
        cmocka_unit_test(state_that_does_not_fit_overwrites_nothing),
        cmocka_unit_test(any_changed_bit_is_found),
        cmocka_unit_test(a_tensor_is_copied_in_the_background_only_once_it_has_held_still),
        cmocka_unit_test(every_number_is_told_finite_or_not),
        cmocka_unit_test(snapshots_are_spaced_to_cost_under_a_hundredth),
    };
    return cmocka_run_group_tests(tests, NULL, free_images);
}
