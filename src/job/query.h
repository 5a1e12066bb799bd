/* What can be asked of a running job, and ordered. The numbers travel between nodes. */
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
    CONTROL_KILL, /* a stop with no grace time */
    CONTROL_RESTART,
    CONTROL_ACTION_COUNT,
};

enum {
    /* As JSON on one line. */
    MAX_QUERY_BYTES = 900 * 1024,
    MAX_QUERY_REPLY_BYTES = 900 * 1024,
    /* In milliseconds: what the nodes have, and how long whoever asks waits for the coordinator. */
    QUERY_NODE_TIMEOUT = 5000,
    QUERY_TIMEOUT = 7000,
};
