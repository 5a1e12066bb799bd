#include "testing.h"

#include "scratch.h"

#include "base/buffer.h"
#include "base/json.h"
#include "base/text.h"
#include "observe/history.h"

static struct arena arena;
static json_t *kept; /* all that the tests made, to be freed after them */

static json_t *keep(json_t *value)
{
    json_array_append_new(kept, value);
    return value;
}

/* Each line is "TIME EVENT FIELDS", with ' for ". */
static const char *events(const char *lines)
{
    struct strlist list = strlist_split(&arena, lines, '\n');
    struct buffer text = {0};
    for (int i = 0; i < list.count; i++) {
        struct strlist words = strlist_split(&arena, list.items[i], ' ');
        if (words.count < 2)
            continue;
        struct strlist fields = strlist_slice(&words, 2, words.count - 2);
        buffer_printf(&text, "{'version':1,'time':%s,'event':'%s'%s%s}\n", words.items[0],
                      words.items[1], fields.count ? "," : "", strlist_join(&arena, &fields, " "));
    }
    char *json = buffer_finish(&text, &arena);
    for (char *at = json; (at = strchr(at, '\''));)
        *at = '"';
    return json;
}

static json_t *record_of_text(const char *text)
{
    json_t *record = keep(history_record_new());
    assert_true(history_record_read(record, text, strlen(text), NULL, "test", &(struct error){0}));
    return record;
}

static json_t *record(const char *lines)
{
    json_t *made = record_of_text(events(lines));
    assert_int_equal(json_get_int(made, "damaged_lines"), 0);
    return made;
}

static json_t *running(json_t *record)
{
    json_object_set_new(record, "running", json_true());
    return record;
}

#define FOLD(format, ...) keep(history_fold(keep(json_pack(format, __VA_ARGS__)), 1000))

/* Follows a path such as "generations.0.end". */
static json_t *at(json_t *value, const char *path)
{
    struct strlist steps = strlist_split(&arena, path, '.');
    for (int i = 0, index; i < steps.count; i++)
        value = text_to_int(steps.items[i], 0, 1000, &index)
                    ? json_array_get(value, (size_t)index)
                    : json_object_get(value, steps.items[i]);
    assert_non_null(value);
    return value;
}

#define assert_number(value, path, expected) \
    assert_string_equal(rounded(json_number_value(at(value, path))), rounded(expected))
#define assert_text(value, path, expected) \
    assert_string_equal(json_string_value(at(value, path)), expected)

static const char *rounded(double number)
{
    return arena_printf(&arena, "%.3f", number);
}

static const char *spans_of(json_t *history)
{
    struct buffer text = {0};
    for (size_t i = 0; i < json_array_size(at(history, "spans")); i++) {
        json_t *span = json_array_get(at(history, "spans"), i);
        buffer_printf(&text, "%s%s %g", i ? ", " : "", json_get_text(span, "kind"),
                      json_number_value(at(span, "end")));
    }
    return buffer_finish(&text, &arena);
}

#define ALONE "100 job_started 'name':'a','host':'a','nodes':1,'node_rank':0\n"
#define NODE(time, name) \
#time " job_started 'name':'" name "','host':'" name "','nodes':2,'node_rank':-1\n"
#define ATTEMPT(time, number, node)                                                             \
#time " attempt_started 'attempt':" #number ",'store_port':1" #number ",'node_rank':" #node \
          ",'first_rank':" #node ",'pids':[7]\n"
#define SUCCESS(time) #time " job_ended 'status':0,'outcome':'succeeded'\n"

TEST(a_crash_and_a_hang_are_accounted_for)
{
    json_t *history = FOLD(
        "[O]",
        record(ALONE ATTEMPT(101, 0, 0) //
               "150 worker_exited 'attempt':0,'rank':0,'exit_code':3\n"
               "152 attempt_ended 'attempt':0,'first_output':102,'first_heartbeat':110,'step':9\n"
               "152 attempt_failed 'attempt':0,'seconds':49,'status':3,'cause':{'reason':'exit',"
               "'exit_code':3,'exception':'E: one\\ntwo'}\n" ATTEMPT(153, 1, 0) //
               "153 worker_started_warm 'attempt':1,'rank':0\n"
               "200 workers_signalled 'attempt':1\n"
               "201 attempt_ended 'attempt':1,'first_heartbeat':154,'last_output':200.5\n"
               "201 attempt_failed 'attempt':1,'cause':{'reason':'hung'},'hang':{'seconds':30,"
               "'summary':'rank 0 is in f'}\n" ATTEMPT(202, 2, 0) //
               "202 worker_started_warm 'attempt':2,'rank':0\n"
               "202 worker_started_cold 'attempt':2,'rank':0,'why':'it read RANK'\n"
               "300 attempt_ended 'attempt':2,'first_heartbeat':206\n" SUCCESS(301)));
    assert_string_equal(spans_of(history),
                        "startup 110, training 150, recovery 154, training 170, hang 200, "
                        "recovery 206, training 300, stopping 301");
    assert_number(history, "time.training", 150);
    assert_number(history, "typical_recovery", 5);
    assert_number(history, "restarts", 2);
    assert_text(history, "generations.0.cause", "rank 0 exited with status 3: E: one");
    assert_number(history, "generations.0.parts.0.workers.0.exit.exit_code", 3);
    assert_number(history, "generations.0.step", 9);
    assert_text(history, "generations.1.ending", "hung");
    assert_text(history, "generations.1.cause", "no progress for 30 s: rank 0 is in f");
    assert_number(history, "generations.1.warm", 1);
    assert_number(history, "generations.2.warm", 0);
    assert_number(history, "generations.2.cold", 1);
    assert_text(history, "generations.2.ending", "succeeded");
}

TEST(a_hang_in_start_up_trained_for_no_time)
{
    json_t *history = FOLD("[O]", record(ALONE ATTEMPT(100, 0, 0) //
                                         "200 attempt_ended 'attempt':0,'first_output':101,"
                                         "'last_output':120\n"
                                         "200 attempt_failed 'attempt':0,'cause':{'reason':'hung'},"
                                         "'hang':{'seconds':80,'in_startup':true}\n"));
    assert_string_equal(spans_of(history), "startup 120, hang 200");
}

TEST(a_job_with_no_end_runs_until_now_or_stopped_at_its_last_event)
{
    json_t *own = record(ALONE ATTEMPT(101, 0, 0) "130 standbys_ready 'attempt':0\n");
    json_t *killed = FOLD("[O]", own), *live = FOLD("[O]", running(own));
    assert_text(killed, "outcome", "unfinished");
    assert_text(killed, "generations.0.ending", "unknown");
    assert_true(json_is_true(at(killed, "generations.0.parts.0.lost")));
    assert_string_equal(spans_of(killed), "startup 101, training 130");
    assert_text(live, "outcome", "running");
    assert_text(live, "generations.0.ending", "running");
    assert_string_equal(spans_of(live), "startup 101, training 1000");
}

#define SURVIVOR                                                                          \
    NODE(100, "a")                                                                        \
    ATTEMPT(105, 0, 0)                                                                    \
    "200 membership_changed 'what':'b was lost; stopping the workers'\n"                  \
    "200 workers_signalled 'attempt':0\n"                                                 \
    "201 attempt_ended 'attempt':0,'first_heartbeat':110,'last_heartbeat':190\n" ATTEMPT( \
        230, 1, 0) "300 attempt_ended 'attempt':1,'first_heartbeat':232\n" SUCCESS(300)
#define VICTIM NODE(101, "b") ATTEMPT(105, 0, 1)
/* Its clock is 1.5 s ahead. */
#define SPARE                                                 \
    NODE(111.5, "c")                                          \
    "201.5 membership_changed 'what':'b was lost'\n" ATTEMPT( \
        231.5, 1, 1) "301.5 attempt_ended 'attempt':1,'first_heartbeat':233.5\n" SUCCESS(301.5)

TEST(nodes_with_different_clocks_fold_into_one_job)
{
    json_t *spare = record(SPARE), *before = keep(json_deep_copy(spare));
    json_t *history =
        FOLD("[OOOO]", spare, record(VICTIM), record(SURVIVOR), record(NODE(100, "a")));
    assert_true(json_equal(spare, before));
    assert_string_equal(spans_of(history), "waiting 105, startup 110, training 190, recovery 201, "
                                           "waiting 230, recovery 232, training 300");
    assert_int_equal(json_array_size(at(history, "launchers")), 3);
    assert_int_equal(json_array_size(at(history, "changes")), 1);
    assert_number(history, "launchers.2.clock_offset", -1.5);
    assert_true(json_is_true(at(history, "complete")));
    assert_text(history, "outcome", "succeeded");
    assert_text(history, "generations.0.ending", "membership");
    assert_true(json_is_true(at(history, "generations.0.parts.1.lost")));
    assert_number(history, "generations.0.parts.1.end", 200);
    assert_number(history, "generations.1.parts.1.launcher", 2);
}

TEST(a_spare_alone_does_not_know_what_came_before_its_turn)
{
    json_t *history = FOLD("[O]", record(SPARE));
    assert_true(json_is_false(at(history, "complete")));
    assert_string_equal(spans_of(history), "unknown 231.5, startup 233.5, training 301.5");
}

TEST(a_node_that_was_set_aside_does_not_know_what_came_after)
{
    json_t *history =
        FOLD("[O]", record(VICTIM "200 membership_changed 'what':'b is set aside'\n"
                                  "200 workers_signalled 'attempt':0\n"
                                  "200 attempt_ended 'attempt':0\n"
                                  "200 node_set_aside 'why':'Xid 79'\n" SUCCESS(300)));
    assert_text(history, "generations.0.ending", "membership");
    assert_text(history, "launchers.0.set_aside.why", "Xid 79");
    assert_string_equal(spans_of(history), "waiting 105, training 200, unknown 300");
}

TEST(the_outcome_is_not_that_of_a_spare_that_left)
{
    json_t *left = record(NODE(102, "c") "103 job_ended 'status':143,'outcome':'signalled'");
    json_t *stayed = record(NODE(102, "d") "400 job_ended 'status':124,'outcome':'timed_out'");
    assert_text(FOLD("[OO]", record(VICTIM), left), "outcome", "unfinished");
    assert_text(FOLD("[OOO]", record(VICTIM), left, stayed), "outcome", "timed_out");
    assert_text(FOLD("[OO]", record(SURVIVOR), stayed), "outcome", "succeeded");
}

TEST(an_old_change_is_not_why_a_generation_ended)
{
    json_t *history = FOLD("[O]", record(NODE(100, "a") ATTEMPT(100, 0, 0) //
                                         "110 membership_changed 'what':'a spare left'\n"
                                         "200 workers_signalled 'attempt':0\n" ATTEMPT(201, 1, 0) //
                                         "250 restart_requested\n"
                                         "250 membership_changed 'what':'a restart was asked for'\n"
                                         "250 workers_signalled 'attempt':1\n" ATTEMPT(251, 2, 0) //
                                         "300 job_ended 'status':143,'outcome':'signalled'\n"));
    assert_text(history, "generations.0.ending", "unknown");
    assert_text(history, "generations.1.ending", "requested");
    assert_int_equal(json_array_size(json_object_get(history, "changes")), 1);
    assert_text(history, "generations.2.cause", "stopped by SIGTERM");
}

static bool same(json_t *a, json_t *b)
{
    assert_int_equal(history_same_job(a, b), history_same_job(b, a));
    return history_same_job(a, b);
}

TEST(launchers_of_one_job_are_told_from_others)
{
    json_t *survivor = record(SURVIVOR);
    assert_true(same(survivor, record(VICTIM)));
    assert_true(same(survivor, record(SPARE)));
    assert_true(same(survivor, record(NODE(150, "never-ran"))));
    assert_true(same(running(record(VICTIM)), record(NODE(900, "late"))));
    assert_false(same(record(VICTIM), record(NODE(900, "late"))));
    assert_false(same(survivor, record(NODE(400, "rerun") ATTEMPT(401, 0, 1))));
    assert_false(same(survivor, record(NODE(101, "twin") ATTEMPT(105, 0, 0))));
    assert_false(same(survivor, record(NODE(101, "other-store") "105 attempt_started 'attempt':0,"
                                                                "'node_rank':1,'store_port':5")));
    assert_false(same(survivor, record("150 job_started 'name':'x','nodes':2,'job_id':'other'")));
    assert_false(same(record(ALONE SUCCESS(200)),
                      record("150 job_started 'name':'x','nodes':1,'node_rank':0")));
    assert_false(same(survivor, record("")));
}

TEST(what_is_no_event_is_passed_over)
{
    json_t *own = record_of_text(BYTE_ORDER_MARK
                                 "{\"version\":1,\"time\":1,\"event\":\"job_started\"}\r\n\r\n \n"
                                 "{\"version\":1,\"time\":2,\"event\":\"from_the_future\"}\n"
                                 "[1]\n\xff\n{\"version\":1,\"time\":3,\"event\":\"job_en");
    assert_number(own, "start", 1);
    assert_number(own, "last", 2);
    assert_number(own, "damaged_lines", 3);
    assert_true(json_is_null(at(own, "end")));
    assert_null(history_fold(keep(json_pack("[O]", record(""))), 0));
}

TEST(files_that_cannot_be_read_are_refused_by_name)
{
    struct error error;
    file_write("newer", "{\"version\":2}\n", true, 0600);
    file_write("empty", "", true, 0600);
    file_write("large", "", true, 0600);
    assert_int_equal(truncate("large", HISTORY_MAX_FILE_BYTES + 1), 0);
    const char *cases[][2] = {{"newer", "newer has events of version 2"},
                              {"empty", "empty is not a job's events"},
                              {"large", "large is larger than the 256 MiB"},
                              {"none", "cannot read none: No such file"},
                              {".", "not a regular file"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_null(history_record_load(cases[i][0], &error));
        assert_contains(error.message, cases[i][1]);
    }
}

TEST(events_read_in_any_pieces_give_the_same_record)
{
    const char *text = events(SURVIVOR);
    uint64_t seed = 1;
    for (int round = 0; round < 50; round++) {
        json_t *own = keep(history_record_new());
        for (size_t from = 0, to = 0, used; text[from]; from += used) {
            to += strnlen(text + to, pick(&seed, 200));
            assert_true(history_record_read(own, text + from, to - from, &used, "", NULL));
        }
        assert_true(json_equal(own, record(SURVIVOR)));
    }
}

static json_t *random_record(uint64_t *seed, unsigned node)
{
    static const char *const names[] = {
        "attempt_started", "attempt_started", "workers_signalled",  "attempt_ended",
        "job_ended",       "attempt_failed",  "membership_changed", "restart_requested",
        "worker_exited",   "hang_warning",    "progress_resumed",   "heartbeats_missed"};
    struct buffer lines = {0};
    unsigned time = pick(seed, 50), attempt = 0;
    buffer_printf(&lines, "%u job_started 'name':'%u','host':'%u','nodes':3\n", time, node, node);
    for (unsigned left = pick(seed, 16); left > 0; left--) {
        time = pick(seed, 10) ? time + pick(seed, 30) : pick(seed, 300); /* a clock may be set */
        unsigned which = pick(seed, COUNT_OF(names));
        attempt += which < 2;
        buffer_printf(&lines,
                      "%u %s 'attempt':%u,'pids':[1],'rank':0,'first_%s':%u,'seconds':%u,"
                      "'last_heartbeat':%u,'cause':{'reason':'%s'},'hang':{'seconds':5}\n",
                      time, names[which], attempt, time % 2 ? "output" : "heartbeat",
                      pick(seed, 300), pick(seed, 60), pick(seed, 300),
                      pick(seed, 2) ? "hung" : "exit");
    }
    json_t *made = record(buffer_finish(&lines, &arena));
    return pick(seed, 3) ? made : running(made);
}

TEST(any_events_give_times_that_are_in_order_and_add_up)
{
    static const char *const order[] = {"start", "training_from", "training_to", "stopped", "end"};
    uint64_t seed = 2;
    for (int round = 0; round < 300; round++) {
        json_t *history = FOLD("[OOO]", random_record(&seed, 0), random_record(&seed, 1),
                               random_record(&seed, 2));
        double time = json_number_value(at(history, "start")), sum = 0;
        for (size_t i = 0; i < json_array_size(at(history, "generations")); i++)
            for (size_t j = 0; j < COUNT_OF(order); j++) {
                json_t *next = at(json_array_get(at(history, "generations"), i), order[j]);
                assert_true(json_is_real(next) && json_real_value(next) >= time);
                time = json_real_value(next);
            }
        assert_true(time <= json_number_value(at(history, "end")));
        json_t *totals = at(history, "time");
        for (void *it = json_object_iter(totals); it; it = json_object_iter_next(totals, it))
            sum += json_real_value(json_object_iter_value(it));
        assert_number(history, "time.wall", sum / 2);
    }
}

#define FAILURE(time, number) \
#time " attempt_failed 'attempt':" #number ",'cause':{'reason':'exit'}\n"
#define STOP(time) #time " job_ended 'status':143,'outcome':'signalled'\n"

TEST(a_generation_that_never_took_a_step_did_not_train)
{
    json_t *history = FOLD(
        "[O]",
        record(ALONE ATTEMPT(100, 0, 0) //
               "150 attempt_ended 'attempt':0,'first_heartbeat':110,'last_heartbeat':150\n" FAILURE(
                   150, 0) ATTEMPT(150, 1, 0) //
               "200 attempt_ended 'attempt':1,'first_output':151\n" FAILURE(200, 1)
                   ATTEMPT(200, 2, 0) //
               "300 attempt_ended 'attempt':2,'first_heartbeat':210\n" SUCCESS(300)));
    assert_string_equal(spans_of(history), "startup 110, training 150, recovery 210, training 300");
    assert_number(history, "generations.0.recovery", 60);
    assert_text(history, "recovery_until", "heartbeat");
    history =
        FOLD("[O]", record(ALONE ATTEMPT(
                        100, 0, 0) "200 heartbeats_missed 'attempt':0\n"
                                   "200 attempt_ended 'attempt':0,'first_output':101\n" STOP(200)));
    assert_string_equal(spans_of(history), "startup 200");
}

TEST(without_heartbeats_a_recovery_lasts_until_the_first_output)
{
    json_t *history = FOLD(
        "[O]", record(ALONE ATTEMPT(100, 0, 0) "150 attempt_ended 'attempt':0\n" FAILURE(150, 0)
                          ATTEMPT(150, 1, 0) //
                      "300 attempt_ended 'attempt':1,'first_output':152\n" SUCCESS(300)));
    assert_text(history, "generations.0.recovery_until", "output");
    assert_text(history, "recovery_until", "output");
}

static const char *spans_after_start(const char *lines)
{
    return spans_of(
        FOLD("[O]", running(record(arena_printf(&arena, ALONE ATTEMPT(100, 0, 0) "%s", lines)))));
}

#define BEATS(last) \
    "900 attempt_ended 'attempt':0,'step':100,'first_heartbeat':110,'last_heartbeat':" #last "\n"
#define OUTPUT "900 attempt_ended 'attempt':0,'first_output':110,'last_output':900\n"
#define HUNG "startup 110, training 200, hang 900"
#define TRAINED "startup 110, training 900"
#define WARNING "500 hang_warning 'attempt':0,'seconds':300,'summary':'s'\n"
#define RESUMED(time, seconds) #time " progress_resumed 'attempt':0,'seconds':" #seconds "\n"

TEST(a_hang_that_no_time_out_called_is_not_training)
{
    static const char *const cases[][2] = {
        {BEATS(200) FAILURE(900, 0) STOP(900), HUNG},
        {BEATS(200) STOP(900), HUNG},
        {BEATS(890) STOP(900), TRAINED},
        {"900 sections_timed 'attempt':0,'last_change':201,'open':[{'has_timeout':true}]\n" BEATS(
             200) STOP(900),
         TRAINED},
        {WARNING OUTPUT STOP(900), HUNG},
        {WARNING RESUMED(890, 690) OUTPUT FAILURE(900, 0) STOP(900), HUNG},
        {WARNING RESUMED(600, 400) OUTPUT STOP(900), TRAINED},
        {WARNING OUTPUT SUCCESS(900), TRAINED},
        {WARNING RESUMED(603, 400) BEATS(900) SUCCESS(900),
         "startup 110, training 200, hang 600, training 900"},
        {"110 attempt_progressed 'attempt':0,'first':'heartbeat'\n" WARNING,
         "startup 110, training 200, hang 1000"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(spans_after_start(cases[i][0]), cases[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crash_and_a_hang_are_accounted_for),
        cmocka_unit_test(a_hang_in_start_up_trained_for_no_time),
        cmocka_unit_test(a_job_with_no_end_runs_until_now_or_stopped_at_its_last_event),
        cmocka_unit_test(nodes_with_different_clocks_fold_into_one_job),
        cmocka_unit_test(a_spare_alone_does_not_know_what_came_before_its_turn),
        cmocka_unit_test(a_node_that_was_set_aside_does_not_know_what_came_after),
        cmocka_unit_test(the_outcome_is_not_that_of_a_spare_that_left),
        cmocka_unit_test(an_old_change_is_not_why_a_generation_ended),
        cmocka_unit_test(launchers_of_one_job_are_told_from_others),
        cmocka_unit_test(what_is_no_event_is_passed_over),
        TEST_WITH_DIR(files_that_cannot_be_read_are_refused_by_name),
        cmocka_unit_test(events_read_in_any_pieces_give_the_same_record),
        cmocka_unit_test(any_events_give_times_that_are_in_order_and_add_up),
        cmocka_unit_test(a_generation_that_never_took_a_step_did_not_train),
        cmocka_unit_test(without_heartbeats_a_recovery_lasts_until_the_first_output),
        cmocka_unit_test(a_hang_that_no_time_out_called_is_not_training),
    };
    kept = json_array();
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    json_decref(kept);
    arena_free(&arena);
    return failed;
}
