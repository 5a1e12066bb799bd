/* Child processes. There are three ways to run one, each built on the one before:
 *
 *   subprocess_spawn()  starts it and returns its pid
 *   subprocess_start()  also serves its pipes, and reports its exit, on an event loop
 *   subprocess_run()    blocks until it has exited, and collects its output
 *
 * A child starts with no signal blocked, and is killed when the thread that started it ends. A
 * failed exec comes back through a close-on-exec pipe, so it is never mistaken for an exit status.
 * Exit statuses are the shell's: 128 plus the signal for a child that was killed. */
#pragma once

#include "base/error.h"
#include "base/loop.h"

#include <sys/types.h>

enum subprocess_pipe {
    SUBPROCESS_STDIN = 1,
    SUBPROCESS_STDOUT = 2,
    SUBPROCESS_STDERR = 4,
    SUBPROCESS_OUTPUTS = SUBPROCESS_STDOUT | SUBPROCESS_STDERR,
};

#define ARGV(...) ((const char *const[]){__VA_ARGS__, NULL})

struct subprocess_options {
    const char *const *argv; /* looked up on PATH */
    /* Runs in the forked child in place of `argv`, and returns its exit status. */
    int (*function)(void *argument);
    void *argument;

    const char *dir; /* to start in, if it exists; or NULL */
    int pipes;       /* of enum subprocess_pipe. Other outputs are ours, and the input is empty. */
    bool inherits_stdin;
    bool new_session;
    /* For a helper such as ssh. It stays in our process group, where it may ask for a password, but
     * what Ctrl-C and a hang-up mean is ours to decide. */
    bool ignores_terminal_signals;
    int parent_death_signal; /* 0 for SIGKILL, or -1 to let it outlive us */

    /* For subprocess_start(): how long after its exit its descendants may keep the outputs open. */
    millis drain_timeout;

    /* For subprocess_run(). Each may be left zero. */
    const char *input;
    size_t input_length; /* 0 for all of a C string */
    millis timeout;      /* 0, and not NEVER, for none */
    int cancel_fd;       /* the child is killed when this becomes readable */
};

/* Returns -1 if it fails. `fds` gets our ends of the pipes, and may be NULL if there are none. */
pid_t subprocess_spawn(const struct subprocess_options *options, int fds[3], struct error *error);
/* Blocks, and returns the exit status. */
int subprocess_wait(pid_t pid);

/* Any of them may free the subprocess. */
struct subprocess_handlers {
    /* `fd` is STDOUT_FILENO or STDERR_FILENO. */
    void (*on_output)(void *context, int fd, const char *bytes, size_t length);
    /* Optional. Some of the queued input has been written. */
    void (*on_written)(void *context);
    /* The last call, after all output. */
    void (*on_exit)(void *context, int status, bool was_killed);
};

struct subprocess;

/* NULL if it fails. */
struct subprocess *subprocess_start(uv_loop_t *loop, const struct subprocess_options *options,
                                    const struct subprocess_handlers *handlers, void *context,
                                    struct error *error);
/* 0 once it has exited. */
pid_t subprocess_pid(const struct subprocess *process);
/* NULL if it has no such pipe, or that has been closed. */
struct pipe_writer *subprocess_stdin(const struct subprocess *process);
/* Drops the input that is still queued. */
void subprocess_close_stdin(struct subprocess *process);
/* Stops reading its outputs while it runs, which applies back-pressure. */
void subprocess_pause(struct subprocess *process, bool is_paused);
/* With `new_session` the signal goes to its whole process group, which is also killed when it
 * exits. */
void subprocess_signal(const struct subprocess *process, int signal);
/* Kills it if it still runs. Takes NULL too. */
void subprocess_free(struct subprocess *process);

struct subprocess_result {
    int status;
    const char *output, *errors; /* never NULL */
    size_t output_length;
};

/* Captures both outputs, and after a few seconds logs what is being waited for. False if the child
 * could not be started, timed out or was cancelled. `result` may be NULL. */
bool subprocess_run(struct arena *arena, struct subprocess_options options,
                    struct subprocess_result *result, struct error *error);
/* The same, but a status other than 0 is an error too, which quotes the child's message. */
bool subprocess_check(struct arena *arena, struct subprocess_options options,
                      struct subprocess_result *result, struct error *error);

/* A queue of bytes for a pipe, which is written as the reader makes room. If the reader has gone,
 * the bytes are dropped and no SIGPIPE is raised. */
struct pipe_writer;

/* `on_written` is optional, is called only from the loop, and may free the writer. */
struct pipe_writer *pipe_writer_new(uv_loop_t *loop, int fd, loop_callback *on_written,
                                    void *context);
void pipe_writer_write(struct pipe_writer *writer, const void *bytes, size_t length);
/* Writes what fits at once, for when the loop cannot run. */
void pipe_writer_flush(struct pipe_writer *writer);
size_t pipe_writer_backlog(const struct pipe_writer *writer);
/* Closes the descriptor. Takes NULL too. */
void pipe_writer_free(struct pipe_writer *writer);
