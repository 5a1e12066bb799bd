#include "testing.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "observe/metrics/http.h"
#include "observe/metrics/server.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static struct arena arena;
static uv_loop_t loop;
static struct metrics_server *server;
static int port, status_calls;
static const char *status_text;

static struct node_status get_status(void *context, struct arena *scrape_arena)
{
    (void)context;
    status_calls++;
    json_t *json = json_pack("{s[o]}", "answers", json_loads(status_text, 0, NULL));
    struct node_status status = status_reply_from_json(scrape_arena, json)->nodes[0];
    json_decref(json);
    return status;
}

static void on_log(void *context, const char *text, size_t length)
{
    (void)context;
    const char *message = arena_strndup(&arena, text, length);
    assert_contains(message, "metrics are at http://127.0.0.1:");
    port = (int)strtol(strrchr(message, ':') + 1, NULL, 10);
}

static int start_server(void **state)
{
    (void)state;
    uv_loop_init(&loop);
    log_set_handler(on_log, NULL);
    status_calls = 0;
    status_text = "{}";
    server = metrics_open(&loop, "0", get_status, NULL, &(struct error){0});
    return server ? 0 : -1;
}

static int stop_server(void **state)
{
    (void)state;
    metrics_close(server);
    uv_run(&loop, UV_RUN_DEFAULT);
    arena_free(&arena);
    return uv_loop_close(&loop);
}

#define TEST_WITH_SERVER(name) cmocka_unit_test_setup_teardown(name, start_server, stop_server)

static int send_request(const char *request)
{
    int fd = socket_connect("127.0.0.1", port);
    assert_true(fd >= 0);
    while (send(fd, request, strlen(request), MSG_NOSIGNAL) < 0)
        assert_int_equal(errno, EAGAIN);
    return fd;
}

static const char *response_to(int fd)
{
    struct buffer response = {0};
    char data[4096];
    for (ssize_t length; (length = recv(fd, data, sizeof data, 0)) != 0;) {
        if (length > 0)
            buffer_append(&response, data, (size_t)length);
        else
            assert_int_equal(errno, EAGAIN);
        uv_run(&loop, UV_RUN_NOWAIT);
    }
    close(fd);
    return buffer_finish(&response, &arena);
}

static const char *scrape(void)
{
    return response_to(send_request("GET /metrics HTTP/1.1\r\n\r\n"));
}

static void record(const char *text)
{
    metrics_on_event(server, text, strlen(text));
}

#define EVENT(name, fields) "{\"version\":1,\"time\":1,\"event\":\"" name "\"" fields "}\n"
#define FAILURE(reason) \
    EVENT("attempt_started", "") EVENT("attempt_failed", ",\"cause\":{\"reason\":\"" reason "\"}")

TEST(endpoints_are_checked)
{
    const char *good[] = {"0", "9100", "0.0.0.0:1", "[::1]:65535", "node-1.example:80"};
    const char *bad[] = {"", "host", "65536", "-1", ":80", "host:", "a b:80", "[::1]", "1:2:3"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_true(metrics_endpoint_is_valid(good[i]));
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(metrics_endpoint_is_valid(bad[i]));
}

TEST(a_request_gets_the_same_status_in_any_pieces)
{
    static const struct {
        const char *text;
        int status;
    } cases[] = {
        {"GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n", 200},
        {"GET http://x/metrics HTTP/1.0\r\n\r\n", 200},
        {"GET /metrics/ HTTP/1.1\r\n\r\n", 404},
        {"POST /metrics HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc", 405},
        {"\x16\x03\x01 hello", 400},
        {"\r\nHEAD  /  HTTP/1.1\nHost: x\n\n", 200},
        {"GET /metrics\r\n\r\n", 200},
        {"GET /other://x/metrics HTTP/1.1\r\n\r\n", 404},
        {"GET\r\n", 400},
        {"  \r\n", 400},
        {"get /metrics HTTP/1.1\r\n", 400},
        {"GET /metrics SPDY/3\r\n", 400},
        {"GET /metrics HTTP/1.1 more\r\n", 400},
        {"GET /metrics HTTP/1.1\r\nHost: x\r\n", 0},
        {"GET /metrics HTTP/1.1\r\n", 0},
    };
    uint64_t seed = 1;
    for (size_t i = 0; i < 50 * COUNT_OF(cases); i++) {
        struct http_request request = {0};
        for (const char *at = cases[i % COUNT_OF(cases)].text; *at;) {
            size_t length = strnlen(at, pick(&seed, 12));
            http_receive(&request, at, length);
            at += length;
        }
        assert_int_equal(request.status, cases[i % COUNT_OF(cases)].status);
        http_free(&request);
    }
}

TEST(the_status_becomes_samples_with_escaped_labels)
{
    status_text = "{\"script\":\"a\\\"b\\\\c\\nd\\r\",\"state\":\"spare\",\"generation\":-1,"
                  "\"ranks\":[{\"rank\":4,\"role\":\"server\",\"step\":null,\"standby\":\"ready\","
                  "\"server\":{\"pulled_keys\":123456789012}}],"
                  "\"stragglers\":[{\"rank\":9,\"seconds\":0.25}],"
                  "\"gpus\":[{\"index\":1,\"uuid\":\"u\",\"name\":\"n\",\"busy_percent\":75}]}";
    const char *text = scrape();
    assert_contains(text, "script=\"a\\\"b\\\\c\\nd?\",");
    assert_contains(text, "\nlongboat_state{state=\"spare\"} 1\n");
    assert_contains(text, "\nlongboat_state{state=\"running\"} 0\n");
    assert_contains(text, "\nlongboat_rank_standby_ready{rank=\"4\",role=\"server\"} 1\n");
    assert_contains(text, "_pulled_keys_total{rank=\"4\",role=\"server\"} 123456789012\n");
    assert_contains(text, "\nlongboat_rank_late_seconds{rank=\"9\"} 0.25\n");
    assert_contains(text, "\nlongboat_gpu_busy_ratio{gpu=\"1\",uuid=\"u\",model=\"n\"} 0.75\n");
    assert_null(strstr(text, "longboat_generation"));
    assert_null(strstr(text, "longboat_rank_step"));
}

TEST(each_event_counts_once)
{
    record(EVENT("job_started", ""));
    for (int i = 0; i < 1000; i++)
        record(FAILURE("exit"));
    assert_contains(scrape(), "longboat_failures_total{reason=\"exit\"} 1000\n");

    record(EVENT("membership_changed", "") FAILURE("hung"));
    const char *text = scrape();
    assert_contains(text, "longboat_failures_total{reason=\"exit\"} 1000\n");
    assert_contains(text, "longboat_failures_total{reason=\"hung\"} 1\n");
    assert_contains(text, "longboat_membership_changes_total 1\n");
}

TEST(only_a_scrape_collects_the_status)
{
    assert_contains(response_to(send_request("GET / HTTP/1.1\r\n\r\n")),
                    "Longboat answers GET /metrics");
    assert_contains(response_to(send_request("PUT /metrics HTTP/1.1\r\n\r\n")),
                    "405 Method Not Allowed");
    assert_contains(
        response_to(send_request(arena_printf(&arena, "GET / HTTP/1.1\r\nA: %020000d", 0))),
        "HTTP/1.1 431 ");
    assert_int_equal(status_calls, 0);
    int fd = send_request("HEAD /metrics HTTP/1.1\r\n\r\n");
    shutdown(fd, SHUT_WR);
    const char *head = response_to(fd);
    assert_contains(head, "200 OK\r\nContent-Type: text/plain; version=0.0.4");
    assert_string_equal(strstr(head, "\r\n\r\n"), "\r\n\r\n");
    assert_int_equal(status_calls, 1);
}

TEST(idle_clients_make_room_and_an_idle_server_sets_no_timer)
{
    int idle[40];
    for (size_t i = 0; i < COUNT_OF(idle); i++) {
        idle[i] = send_request("");
        uv_run(&loop, UV_RUN_ONCE);
    }
    assert_contains(scrape(), "longboat_job_info");
    assert_string_equal(response_to(idle[0]), "");
    uv_run(&loop, UV_RUN_NOWAIT);
    assert_in_range(uv_backend_timeout(&loop), 0, 10001);
    for (size_t i = 1; i < COUNT_OF(idle); i++)
        close(idle[i]);
    while (uv_backend_timeout(&loop) != -1) /* a timer that stayed would keep this going */
        uv_run(&loop, UV_RUN_NOWAIT);
}

TEST(a_port_in_use_is_refused)
{
    struct error error;
    assert_null(metrics_open(&loop, arena_printf(&arena, "%d", port), NULL, NULL, &error));
    assert_contains(error.message, "Address already in use; give another port");
    assert_int_equal(error.kind, ERROR_INVALID);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(endpoints_are_checked),
        cmocka_unit_test(a_request_gets_the_same_status_in_any_pieces),
        TEST_WITH_SERVER(the_status_becomes_samples_with_escaped_labels),
        TEST_WITH_SERVER(each_event_counts_once),
        TEST_WITH_SERVER(only_a_scrape_collects_the_status),
        TEST_WITH_SERVER(idle_clients_make_room_and_an_idle_server_sets_no_timer),
        TEST_WITH_SERVER(a_port_in_use_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
