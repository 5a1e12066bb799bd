/* What a steward does with each packet. */
#include "submit/ssh/host/steward.h"

#include "base/text.h"
#include "submit/file_set.h"
#include "submit/ssh/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static void put_first(struct env *env, const char *name, const char *release, const char *dir)
{
    const char *rest = env_get_or(env, name, NULL);
    env_set(env, name,
            arena_printf(env->arena, "%s/%s%s%s", release, dir, rest ? ":" : "", rest ? rest : ""));
}

/* The package's directory has no library but liblongboat, so no other program is affected. */
static struct env with_release(const struct berth *berth)
{
    struct env env = env_from(berth->arena, environ);
    put_first(&env, "PATH", berth->release, RELEASE_BIN);
    put_first(&env, "PYTHONPATH", berth->release, RELEASE_PYTHON);
    put_first(&env, "LD_LIBRARY_PATH", berth->release, RELEASE_PACKAGE);
    return env;
}

static struct strlist program_of(const struct berth *berth)
{
    struct strlist words = {0};
    strlist_add(berth->arena, &words,
                arena_printf(berth->arena, "%s/" RELEASE_PROGRAM, berth->release));
    return words;
}

static struct strlist node_line(const struct berth *berth, const json_t *order)
{
    static const char *const passed_on[] = {"master", "address"};
    struct arena *arena = berth->arena;
    struct strlist words = program_of(berth);
    strlist_add(arena, &words, "node");
    strlist_add(arena, &words, berth->own);
    strlist_add(arena, &words, arena_printf(arena, "--index=%d", berth->node));
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        if (*json_get_text(order, passed_on[i]))
            strlist_add(
                arena, &words,
                arena_printf(arena, "--%s=%s", passed_on[i], json_get_text(order, passed_on[i])));
    return words;
}

/* The work goes on in a child that sshd knows nothing of. The process that it started only waits
 * until that has let go of the link. */
static bool leave_session(struct steward *steward, struct error *error)
{
    int tether[2];
    pid_t pid = pipe2(tether, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid < 0)
        return fail(error, ERROR_FAILED, "cannot start a process: %s", strerror(errno));
    close(tether[pid > 0]);
    if (pid > 0) {
        lifelines_close(&steward->lifelines, false);
        _exit(read(tether[0], &(char){0}, 1) == 0 ? 0 : STATUS_INTERNAL);
    }
    steward->tether = tether[1];
    setsid();
    return true;
}

static bool launch(struct steward *steward, const json_t *order, json_t *answer,
                   struct error *error)
{
    struct berth *berth = &steward->berth;
    struct strlist words = node_line(berth, order);
    struct env env = with_release(berth);
    if (berth->has_own_work) /* any other is entered by `longboat node`, from the home directory */
        env_set(&env, "PWD", berth->work);
    lifelines_stop_listening(&steward->lifelines);
    steward->min_nodes = json_get_int(order, "fewest");
    steward->ends_alone = json_is_true(json_object_get(order, "ends_alone"));
    if ((json_is_true(json_object_get(order, "detached")) && !leave_session(steward, error)) ||
        !record_open(&steward->record, berth, error) || !berth_make_fast(berth, error))
        return false;
    if (!ward_start(&steward->ward, &words, &env, berth->has_own_work ? berth->work : NULL,
                    error)) {
        record_end(&steward->record, (struct ending){ENDING_OWN, error_exit_status(error)});
        return false;
    }
    json_object_set_new(answer, "work", json_text(berth->work));
    json_object_set_new(answer, "warning",
                        json_text(file_set_describe_newer(berth->arena, &berth->newer)));
    return steward->has_ward = steward->is_launcher = true;
}

static bool visit(struct steward *steward, const json_t *order, struct error *error)
{
    struct arena *arena = steward->berth.arena;
    struct strlist words = program_of(&steward->berth),
                   asked = json_get_texts(arena, order, "words");
    struct env env = env_from(arena, environ);
    strlist_extend(arena, &words, &asked);
    return steward->has_ward = ward_start(&steward->ward, &words, &env, NULL, error);
}

static bool answer_order(struct steward *steward, enum packet_kind kind, const json_t *order,
                         json_t *answer, struct error *error)
{
    struct berth *berth = &steward->berth;
    switch (kind) {
    case PACKET_STOWED:
        return berth_end_file(berth, error);
    case PACKET_LISTEN:
        return lifelines_listen(&steward->lifelines, order, answer, error);
    case PACKET_DIAL:
        return lifelines_dial(&steward->lifelines, order, answer, error);
    case PACKET_LAUNCH:
        return launch(steward, order, answer, error);
    case PACKET_LET_GO:
        json_object_set_new(answer, "is_let_go", json_true());
        return steward->is_let_go = true;
    case PACKET_INSPECT:
        json_object_update_new(answer, ending_describe(record_ending(berth)));
        return true;
    case PACKET_CANCEL:
        record_signal_steward(berth, json_is_true(json_object_get(order, "now")) ? SIGNAL_TO_KILL
                                                                                 : SIGTERM);
        return true;
    case PACKET_REPLAY:
        record_replay(berth, &steward->wire);
        return true;
    case PACKET_VISIT:
        return visit(steward, order, error);
    default:
        return fail(error, ERROR_FAILED, "it was sent an order that it does not know");
    }
}

static bool obey_json(struct steward *steward, struct packet packet, struct error *error)
{
    json_t *order = packet_json(packet), *answer = json_object();
    bool is_done =
        packet.kind == PACKET_PREPARE
            ? berth_prepare(&steward->berth, json_string_value(json_object_get(order, "directory")),
                            error)
            : answer_order(steward, packet.kind, order, answer, error);
    if (is_done && packet.kind != PACKET_PREPARE)
        wire_send_json(&steward->wire, PACKET_ANSWER, json_incref(answer));
    json_decref(order);
    json_decref(answer);
    return is_done;
}

static bool obey(struct steward *steward, struct packet order, struct error *error)
{
    if (order.kind == PACKET_FILE)
        return berth_begin_file(&steward->berth, order, error);
    if (order.kind == PACKET_BYTES)
        return berth_write(&steward->berth, order, error);
    if (order.kind != PACKET_SIGNAL)
        return obey_json(steward, order, error);
    steward_stop(steward, order.length ? *order.data : SIGTERM);
    return true;
}

/* After a failure, what is still on its way is passed over. */
void steward_obey(struct steward *steward, struct packet order)
{
    struct error error;
    if (steward->has_failed || obey(steward, order, &error))
        return;
    steward->has_failed = true;
    wire_send(&steward->wire, PACKET_FAILURE, error.message, strlen(error.message));
}
