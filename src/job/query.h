/* The queries and commands that a running job accepts. Their numbers are on the wire. */
#pragma once

enum query_kind {
    QUERY_STATUS,
    QUERY_STACKS,
    QUERY_LOGS,
    QUERY_EVENTS,
    QUERY_PROGRESS, /* when each node last made progress */
    QUERY_KIND_COUNT,
};

enum control_action {
    CONTROL_STOP,
    CONTROL_KILL, /* a stop with no grace period */
    CONTROL_RESTART,
    CONTROL_ACTION_COUNT,
};

enum {
    /* As JSON on one line. */
    MAX_QUERY_BYTES = 900 * 1024,
    MAX_QUERY_REPLY_BYTES = 900 * 1024,
    /* In milliseconds: the coordinator's wait for the nodes, and a client's wait for it. */
    QUERY_NODE_TIMEOUT = 5000,
    QUERY_TIMEOUT = 7000,
};
