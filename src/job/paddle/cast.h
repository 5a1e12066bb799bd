/* The cast of a parameter-server job: how many workers each role has, and where they listen. */
#pragma once

#include "job/spec.h"

/* Give it an arena, add to the roles in their order, read the nodes, and finish it. */
struct cast {
    struct arena *arena;
    struct role_counts counts;
    struct strlist hosts;     /* those that the lists name, in the order in which they come */
    struct strlist endpoints; /* by rank, as listed; empty text for a worker that is only counted */
};

/* One role's options, or one stage's. Where both are given they must agree. */
struct cast_entry {
    const char *list_source;
    const char *list; /* "host:port,host,..." or blank */
    int count;        /* -1 if it was not given */
    int fallback;     /* the count if neither was */
};

struct cast_entry cast_entry_of(const struct option_value *list, const struct option_value *count,
                                int fallback);

/* Returns how many workers it added, or -1. */
int cast_add(struct cast *cast, enum role role, struct cast_entry entry, struct error *error);

/* The nodes are the listed hosts, or else loopback. `own_address` may be NULL. */
bool cast_read_nodes(const struct cast *cast, struct job_spec *spec, const char *own_address,
                     struct error *error);

struct cast_ports {
    int first;   /* from which ports that were not given are numbered, or 0 for free ones */
    int barrier; /* of Paddle's gloo barrier, or 0 to choose it likewise */
    /* Paddle has fixed ports for these in the place of free ones. */
    bool customary_barrier;
    bool customary_trainers;
};

/* Takes this node's workers from the cast. */
bool cast_finish(const struct cast *cast, struct job_spec *spec, struct cast_ports ports,
                 struct error *error);
