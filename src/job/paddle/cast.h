/* The cast of a parameter-server job: how many workers each role has, and where they listen. */
#pragma once

#include "base/address.h"
#include "base/options.h"
#include "job/spec.h"

/* Start it zeroed, add to the roles in their order, and finish it. */
struct cast {
    const char *host;        /* the one that the lists name, if any do */
    int ports[MOST_WORKERS]; /* by rank; 0 where none was given */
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
int cast_add(struct cast *cast, struct job_spec *spec, enum role role, struct cast_entry entry,
             struct error *error);

struct cast_ports {
    const char *host; /* unless the lists name one */
    int first;        /* from which ports that were not given are numbered, or 0 for free ones */
    int barrier;      /* of Paddle's gloo barrier, or 0 to choose it likewise */
};

bool cast_finish(const struct cast *cast, struct job_spec *spec, struct cast_ports ports,
                 struct error *error);
