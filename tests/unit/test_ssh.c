/* Lists of hosts, and the other text that the ssh back end reads. */
#include "testing.h"

#include "base/buffer.h"
#include "submit/ssh/protocol.h"

static struct arena arena;

/* The hosts as entries parted by '|', or the error. */
static const char *read_as(const char *text)
{
    struct hosts hosts;
    struct error error;
    struct strlist entries = {0};
    if (!hosts_parse(&arena, "hosts", true, text, strlen(text), &hosts, &error))
        return arena_strdup(&arena, error.message);
    for (int i = 0; i < hosts.count; i++)
        strlist_add(&arena, &entries, host_entry(&arena, &hosts.items[i]));
    return strlist_join(&arena, &entries, "|");
}

TEST(every_launchers_form_is_read)
{
    static const char *const cases[][2] = {
        {"a\nb.example\n10.0.0.1", "a|b.example|10.0.0.1"},
        {"a slots=4 max_slots=8\nb\tSLOTS = 2", "a slots=4|b slots=2"},
        {"a:4 ifhn=a-ib binding=user:0,2 user=me\nb:2", "me@a address=a-ib slots=4|b slots=2"},
        {"a\nb\nA\na", "a slots=3|b"},
        {"a:2, a slots=3,, b,", "a slots=5|b"},
        {"a slots=0\nb", "b"},
        {"me@corp@a:2\nyou@a port=2222\na", "me@corp@a slots=2|you@a port=2222|a"},
        {"fd00::1\n[fd00::2]:4\nme@[::1]\nfd00::3 slots=2",
         "fd00::1|fd00::2 slots=4|me@::1|fd00::3 slots=2"},
        {"\xef\xbb\xbf# \xe8\x88\xb9, x\r\n\r\n a\xc2\xa0slots=2 # b\rc#d", "a slots=2|c"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(read_as(cases[i][0]), cases[i][1]);
}

TEST(what_is_wrong_or_ambiguous_is_refused_with_its_line)
{
    static const char *const cases[][2] = {
        {"a\r\n\r\n-oProxyCommand", "hosts:3: '-oProxyCommand' is no host name"},
        {"-l@a", "'-l' cannot be a user's name"},
        {"me@-a", "'-a' is no host name"},
        {"[-a]", "'[-a]' is no host"},
        {"a\r[gpu]\rb", "hosts:2: '[gpu]' is no host: brackets are for an IPv6 address"},
        {"[gpu:children]\nrack1", "If it heads a group"},
        {"[a]:2222", "'[a]' is no host"},
        {"a;b", "'a;b' is no host name"},
        {"a,4", "'4' is no host name"},
        {"a:2:3", "is no host name"},
        {"a 4", "'4' follows the host a"},
        {"10.0.0.1 a", "'a' follows the host 10.0.0.1"},
        {"gpu[1-4]", "write out each host"},
        {"a:22022", "a port is given as port=N"},
        {"a slots=-1", "expected a number of slots"},
        {"a slotz=1", "not 'slotz'"},
        {"a:4096\na", "hosts:2: a has more than the limit"},
        {"a address=b\na address=c", "two addresses"},
        {"# none\n", "hosts names no host"},
        {"a:0", "names no host that has a slot"},
    };
    struct error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_contains(read_as(cases[i][0]), cases[i][1]);
    assert_false(hosts_parse(&arena, "hosts", true, "a\0\n\0", 4, &(struct hosts){0}, &error));
    assert_contains(error.message, "UTF-16");
}

TEST(slots_add_up_however_they_are_spelled)
{
    enum {
        HOSTS = 5
    };
    static const char *const ends[] = {"\n", "\r\n", ",", " # note\n", "\n\n"};
    uint64_t seed = 1;
    for (int round = 0; round < 500; round++) {
        struct buffer text = {0};
        int totals[HOSTS] = {0};
        for (unsigned entries = 1 + pick(&seed, 12); entries > 0; entries--) {
            unsigned host = pick(&seed, HOSTS), slots = 1 + pick(&seed, 8);
            buffer_printf(&text, "%c%u%s%u%s", pick(&seed, 2) ? 'n' : 'N', host,
                          pick(&seed, 2) ? ":" : " slots=", slots,
                          ends[pick(&seed, COUNT_OF(ends))]);
            totals[host] += (int)slots;
        }
        struct hosts hosts;
        assert_true(
            hosts_parse(&arena, "", true, text.data, text.length, &hosts, &(struct error){0}));
        for (int i = 0; i < hosts.count; i++)
            totals[hosts.items[i].name[1] - '0'] -= hosts.items[i].slots;
        assert_memory_equal(totals, (int[HOSTS]){0}, sizeof totals);
        buffer_free(&text);
    }
}

static const char *problem_with(const char *output)
{
    struct host_facts facts;
    if (!boot_parse_greeting(&arena, output, strlen(output), &facts))
        return "no greeting";
    const char *problem = boot_check_host(&arena, &facts, "x86_64", 34);
    return problem ? problem : "fit";
}

TEST(a_host_is_checked_by_its_greeting)
{
    assert_contains(problem_with("Hi!longboat-greets:Linux:x86_64:glibc 2.34:no\n"), "fit");
    assert_contains(problem_with("longboat-greets:Linux:x86_64:glibc 2.34:n"), "no greeting");
    assert_contains(problem_with("longboat-greets:Linux:x86_64:glibc 2.4:no\n"),
                    "needs glibc 2.34");
    assert_contains(problem_with("longboat-greets:Linux:x86_64::no\n"), "it has no glibc");
    assert_contains(problem_with("longboat-greets:Linux:aarch64:glibc 2.36:no\n"), "on aarch64");
}

static int status_of(bool has_coordinator, int min_nodes, struct launcher_status first,
                     struct launcher_status second)
{
    struct ssh_config config = {
        .hosts.count = 2, .min_nodes = min_nodes, .has_coordinator = has_coordinator};
    return ssh_job_status(&config, (struct launcher_status[]){first, second});
}

TEST(the_status_is_that_of_the_cause)
{
    const struct launcher_status fine = {LAUNCHER_EXITED, 0}, failed = {LAUNCHER_EXITED, 7};
    const struct launcher_status stopped = {LAUNCHER_EXITED, 143},
                                 timed_out = {LAUNCHER_EXITED, 124};
    const struct launcher_status aborted = {LAUNCHER_ABORTED, 143}, lost = {LAUNCHER_LOST, 125};
    assert_int_equal(status_of(true, 1, fine, lost), 0);
    assert_int_equal(status_of(true, 1, failed, fine), 7);
    assert_int_equal(status_of(true, 2, aborted, failed), 7);
    assert_int_equal(status_of(true, 2, timed_out, failed), 7);
    assert_int_equal(status_of(true, 1, timed_out, failed), 124);
    assert_int_equal(status_of(true, 2, timed_out, lost), 124);
    assert_int_equal(status_of(true, 2, stopped, stopped), 143);
    assert_int_equal(status_of(true, 2, stopped, lost), 125);
    assert_int_equal(status_of(true, 1, (struct launcher_status){LAUNCHER_EXITED, 143, true}, lost),
                     143);
    assert_int_equal(status_of(true, 1, lost, aborted), 125);
    assert_int_equal(status_of(false, 2, fine, failed), 7);
    assert_int_equal(status_of(false, 2, stopped, failed), 7);
    assert_int_equal(status_of(false, 2, fine, lost), 125);
    assert_int_equal(status_of(false, 1, lost, fine), 0);
}

static int free_arena(void **state)
{
    (void)state;
    arena_free(&arena);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_launchers_form_is_read),
        cmocka_unit_test(what_is_wrong_or_ambiguous_is_refused_with_its_line),
        cmocka_unit_test(slots_add_up_however_they_are_spelled),
        cmocka_unit_test(a_host_is_checked_by_its_greeting),
        cmocka_unit_test(the_status_is_that_of_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, free_arena);
}
