/* opt_info: the parameter server's tables, and how they are served, trained and saved. */
#pragma once

#include "base/clock.h"
#include "ps/config/config.h"

enum {
    MAX_SHARDS = 256, /* on one server */
    MAX_KEPT_SAVES = 1000,
    MAX_OPT_INFO_BYTES = 16 * 1024 * 1024,
};

enum training_mode {
    MODE_ASYNC,
    MODE_HALF_ASYNC,
    MODE_SYNC,
    MODE_GEO,
};

enum encryption {
    ENCRYPT_BETWEEN_HOSTS,
    ENCRYPT_ALWAYS,
    ENCRYPT_NEVER,
};

static inline bool encryption_applies(enum encryption encryption, bool is_on_one_host)
{
    return encryption == ENCRYPT_ALWAYS || (encryption == ENCRYPT_BETWEEN_HOSTS && !is_on_one_host);
}

/* Which save the tables resume from after a restart. */
enum resume_policy {
    RESUME_SCRIPT,
    RESUME_LATEST,
    RESUME_NONE,
};

struct checkpoint_config {
    enum resume_policy resume;
    const char *dir; /* or NULL */
    millis interval; /* or 0 */
    int keep;
    bool incremental;
};

struct ps_settings {
    struct ps_config config;
    enum training_mode mode;
    int geo_steps;
    int threads;           /* of each server, or 0 for its share of the cores */
    uint64_t memory_limit; /* of each server's sparse tables, or 0 */
    bool evicts;
    enum encryption encryption;
    const char *root;
    struct checkpoint_config checkpoints;
    millis timeout;      /* for a server that cannot be reached or does not respond */
    millis wait_timeout; /* for barriers, saves and loads */
};

struct ps_settings ps_settings_defaults(void);

/* `text` is a JSON object, or else a fleet_desc. */
bool ps_settings_read(struct ps_settings *settings, struct arena *arena, const char *text,
                      struct error *error);

/* The same in two steps, between which options can be overridden. */
bool ps_settings_parse(struct ps_settings *settings, struct arena *arena, const char *text,
                       struct error *error);
bool ps_settings_check(const struct ps_settings *settings, struct error *error);

/* Reads a size such as "512MiB", "4G" or "1000000". */
bool size_parse(const char *text, uint64_t *bytes);
