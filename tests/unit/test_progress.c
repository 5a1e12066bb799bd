/* What counts as a worker's progress, and as its saving. */
#include "testing.h"

#include "base/buffer.h"
#include "base/sections.h"
#include "supervise/output/progress_filter.h"
#include "supervise/watch/progress.h"
#include "supervise/worker_probe.h"

#define MILLISECOND INT64_C(1000000)

/* Writes `pattern` 50 times, with a number for each "@", in pieces of up to `most` bytes. Returns
 * the last round that was progress. */
static millis last_progress_in(const char *pattern, unsigned most)
{
    struct progress_filter filter = {0};
    uint64_t seed = most;
    for (millis round = 1; round <= 50; round++) {
        struct buffer text = {0};
        for (const char *at = pattern; *at; at++) {
            if (*at == '@')
                buffer_printf(&text, "%02d", (int)round);
            else
                buffer_append(&text, at, 1);
        }
        for (size_t at = 0, length; at < text.length; at += length) {
            length = most ? strnlen(buffer_text(&text) + at, 1 + pick(&seed, most)) : text.length;
            progress_filter_feed(&filter, text.data + at, length, round);
        }
        buffer_free(&text);
    }
    return progress_filter_last(&filter);
}

TEST(a_warning_counts_only_the_first_time_however_it_is_cut_up)
{
    static const char *const warnings[] = {
        "[rank3]:[W103 10:00:@.1@ ProcessGroupNCCL.cpp:1783] [PG ID 0] could not check a flag\n",
        "[W103 10:00:@.1 socket.cpp:4] fd=@\nException raised from f\nframe #0: g + 0x@ab\n\n",
        "[E103 10:00:@.1 a.cpp:4] x\nframe #0: g\n<omitting python frames>\nframe #9: main\n",
        "W0103 10:00:@.000000 12 torch/distributed/run.py:7] waiting for @ s\n",
        "I0103 10:00:@.000000 12 tcp_utils.cc:107] no answer from 10.0.0.@\n",
        "host:1@:2 [0] misc/socket.cc:4@ NCCL WARN no route\r\n",
        "/lib/x.py:3: UserWarning: slow by @ s\n  warnings.warn(\n",
        "[rank0]: /lib/x.py:3: FutureWarning: old\n[rank0]:   return f(x)\n",
        "2027-01-03 10:00:@,123 - urllib3 - WARNING - the pool is full\nwandb: ERROR timed out\n",
        "\033[33mWARNING\033[0m request 5f@ab failed\n",
        "Retrying in @s\n",
        "tracker: the network is down, and a retry follows in @ s\n",
    };
    for (size_t i = 0; i < COUNT_OF(warnings); i++)
        for (unsigned most = 0; most < 40; most++)
            assert_int_equal(last_progress_in(warnings[i], most), 1);
    assert_int_equal(
        last_progress_in("x.py:3: UserWarning: a\nthe second line of that message\n", 0), 1);
}

TEST(other_output_always_counts)
{
    static const char *const outputs[] = {
        "step\n",
        ".",
        "\r@%|###   | @/100",
        "validation error 0.@\n",
        "warming up\n",
        "INFO reading /data/early_warning/shard-@.tar\n",
        "@/50 accuracy=0.@ warn=0\n",
        "utterance @: WORD ERROR RATE 0.@\n",
        "WARNING:root:@ done\n",
        "WARNING train: step @\n",
        "WARNING train: loss=0.@\n",
        "I0103 10:00:@.0 1 train.py:5] @ done\n",
        "WARNING: slow\nok\n",
        "WARNING: slow\n  loss 0.@\n",
        "done\nWARNING: slow\n",
        "WARNING: slow\n{'samples': @, 'per_second': 12.5}\n",
    };
    for (size_t i = 0; i < COUNT_OF(outputs); i++)
        for (unsigned most = 0; most < 40; most++)
            assert_int_equal(last_progress_in(outputs[i], most), 50);
}

TEST(a_flood_is_judged_by_its_end)
{
    struct buffer flood = {0};
    for (int i = 0; i < 300; i++)
        buffer_add(&flood, "[E103 10:00:@.1 socket.cpp:4] no answer\nframe #0: f\n");
    assert_int_equal(last_progress_in(buffer_text(&flood), 0), 1);
    buffer_add(&flood, "step @\n");
    assert_int_equal(last_progress_in(buffer_text(&flood), 0), 50);
    buffer_free(&flood);
}

TEST(sections_that_begin_and_end_in_any_order_are_read_back)
{
    static struct progress_file file;
    struct {
        uint64_t number;
        millis began_at;
    } open[MAX_OPEN_SECTIONS];
    int count = 0;
    millis total = 0;
    uint64_t seed = 1;
    for (millis now = 1; now < 3000; now++) {
        if (count == 0 || pick(&seed, 9) < 5) {
            struct section_entry entry = {
                .began_at = now * MILLISECOND, .pid = 7, .name = {(char)('a' + now % 5)}};
            uint64_t number = section_table_begin(&file.sections, &entry);
            assert_int_equal(number == 0, count == MAX_OPEN_SECTIONS);
            if (number) {
                open[count].number = number;
                open[count++].began_at = now;
            }
        } else {
            unsigned which = pick(&seed, (unsigned)count);
            section_table_end(&file.sections, open[which].number, 8, 0); /* a forked child */
            section_table_end(&file.sections, open[which].number, 7, now * MILLISECOND);
            section_table_end(&file.sections, open[which].number, 7, 0); /* a second time */
            total += now - open[which].began_at;
            memmove(&open[which], &open[which + 1], ((unsigned)--count - which) * sizeof *open);
        }
        struct sections sections;
        sections_interpret(&file, now, &sections);
        assert_int_equal(sections.changed_at, now);
        assert_int_equal(sections.open_count, count);
        for (int i = 0; i < count; i++)
            assert_int_equal(sections.open[i].began_at, open[i].began_at);
        millis sum = 0;
        for (int i = 0; i < sections.ended_count; i++)
            sum += sections.ended[i].total;
        assert_int_equal(sum, total);
    }
}

TEST(a_section_that_is_half_written_is_left_out)
{
    static struct progress_file file;
    struct sections sections;
    section_table_begin(&file.sections, &(struct section_entry){.name = "evaluate"});
    file.sections.slots[0].entry.timeout = 1;
    sections_interpret(&file, 1, &sections);
    assert_int_equal(sections.open_count, 0);
}

static bool has_heartbeats(const char *text)
{
    return script_text_has_heartbeats(text, strlen(text));
}

TEST(a_script_is_known_to_beat_by_its_code)
{
    assert_true(has_heartbeats("import longboat\nlongboat.heartbeat"));
    assert_true(has_heartbeats("from longboat import Fleet, heartbeat  # both\n"));
    assert_true(has_heartbeats("\177ELF# lb_heartbeat"));
    assert_false(has_heartbeats("import longboat\n# longboat.heartbeat()\nself.heartbeat()\n"));
    assert_true(has_heartbeats("import longboat as lb\nlb.heartbeat(1)\n"));
    assert_false(has_heartbeats(""));
}

TEST(a_save_is_known_by_its_frame_or_its_file)
{
    struct stack_frame frames[] = {
        {.function = "_save", .file = "/lib/torch/serialization.py"},
        {.function = "_save_checkpoint", .file = "/lib/transformers/trainer.py"},
        {.function = "load", .file = "/lib/torch/serialization.py"},
        {.function = "save", .file = "/home/train.py"}};
    assert_ptr_equal(saving_frame((struct stack){.frames = frames, .count = 4}), &frames[1]);
    assert_null(saving_frame((struct stack){.frames = frames + 2, .count = 2}));
    assert_true(saving_is_checkpoint_path("/out/model.v2.pth.tar"));
    assert_true(saving_is_checkpoint_path("/out/last.ckpt.tmp"));
    assert_false(saving_is_checkpoint_path("/out/last.ckpt/train.log"));
    assert_false(saving_is_checkpoint_path("/out/model.pt (deleted)"));
    assert_false(saving_is_checkpoint_path("pipe:[7]"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_warning_counts_only_the_first_time_however_it_is_cut_up),
        cmocka_unit_test(other_output_always_counts),
        cmocka_unit_test(a_flood_is_judged_by_its_end),
        cmocka_unit_test(sections_that_begin_and_end_in_any_order_are_read_back),
        cmocka_unit_test(a_section_that_is_half_written_is_left_out),
        cmocka_unit_test(a_script_is_known_to_beat_by_its_code),
        cmocka_unit_test(a_save_is_known_by_its_frame_or_its_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
