/* The report's wording, from "attempt_failed" events. The end-to-end tests check the events. */
#include "testing.h"

#include "observe/failure_report.h"

static struct arena arena;

/* `members` has ' for ". */
static const char *report_of(const char *members)
{
    char *text = arena_printf(&arena, "{%s}", members);
    for (char *at = text; (at = strchr(at, '\''));)
        *at = '"';
    json_t *event = json_loads(text, 0, NULL);
    assert_non_null(event);
    struct failure failure;
    failure_from_json(&arena, event, &failure);
    json_decref(event);
    const char *report = failure_report(&arena, &failure);
    assert_string_equal(failure_report(&arena, failure_copy(&arena, &failure)), report);
    return report;
}

#define TIMED_OUT "'cause':{'reason':'timed_out'},'stopped':'1-3',"

TEST(each_part_of_a_failure_is_put_in_words)
{
    static const char *const cases[][2] = {
        {"'cause':{'rank':1,'reason':'exit','exit_code':7}",
         "longboat: job failed: rank 1 exited with status 7\n"},
        {"'cause':{'rank':3,'signal':9},'roles':{'trainer':1,'server':3}",
         "server 2 was killed by SIGKILL"},
        {"'cause':{'reason':'stuck_raising'}", "rank 0 raised an exception"},
        {"'cause':{'reason':'left_early'}", "status 0 while other ranks still needed it"},
        {"'cause':{'reason':'lost_peer'}", "rank 0 lost its connection to a peer"},
        {"'cause':{'reason':'timed_out'}", "rank 0 timed out waiting for a peer"},
        {"'cause':{'reason':'hung'},'hang':{'seconds':2,'section':'a\\nb'}",
         "it hung, with no progress for 2 s in section `a b`\n"},
        {"'cause':{'reason':'of a later release','exit_code':3}", "exited with status 3"},
        {"'cause':{'node_rank':1,'host':'h','pid':5},'nodes':2", "host h (node 1), pid 5"},
        {"'cause':{'rank':1,'lines':['x']},'witness':0", "  rank 0    x\n"},
        {"'followed':'0','stopped':'2-4','roles':{'trainer':3,'server':2}",
         "followed  rank 0 (lost a peer), rank 2, servers 0-1 (stopped by Longboat)\n"},
        {"'errors':[{'ranks':'1','exception':'E: x'}]", "also      rank 1 failed too: E: x\n"},
        {TIMED_OUT "'suspect':null", "suspect   none"},
        {TIMED_OUT "'suspect':{'rank':1,'pid':5,'log':'l'}",
         "suspect   ranks 1-3: still running with no error, and perhaps hung (rank 1: pid 5, l)"},
        {TIMED_OUT "'suspect':{'ranks':'2','rank':2,'is_outside':true,'where':'is in f'}",
         "rank 2: still running with no error, and never entered the collective; rank 2 is in f"},
        {TIMED_OUT "'suspect':{'ranks':'2','awaited':42}", "rank 2: never entered collective 42"},
        {TIMED_OUT "'suspect':{'ranks':'2','was_stopped':false}", "rank 2: came too late"},
        {TIMED_OUT "'suspect':{'ranks':'2','other_stopped':'1,3'}",
         "followed  ranks 1,3 (stopped by Longboat)"},
        {"'next':{'action':'restart','max_restarts':3,'delay':0.5}", "restart 1 of 3, in 0.5 s"},
        {"'next':{'action':'restart','asked_for':true}", "restart now, as this status asks"},
        {"'next':{'action':'failed','restarts':2,'max_restarts':2}", "giving up after 2 restarts"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_contains(report_of(cases[i][0]), cases[i][1]);
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_part_of_a_failure_is_put_in_words),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
