/* A job that this process submits, from the first login to its end. */
#pragma once

#include "submit/ssh/crew.h"
#include "submit/ssh/ending.h"
#include "submit/ssh/release.h"

struct voyage {
    struct site site; /* first, since site_of() takes a submission's settings for one */
    struct submission *submission;
    struct release release;
    struct crew crew;
    struct ending *endings;
    bool is_stranded; /* too few nodes were left, and they have been told to stop */
    struct chorus *chorus;
    struct pacemaker *pacemaker;
};

bool voyage_start(struct voyage *voyage, struct job_record *job_record, struct error *error);
/* Boots the hosts, which have greeted, and sends each what it lacks. */
bool voyage_copy(struct voyage *voyage, struct error *error);
/* Shows the launchers' consoles from here on, since one may speak before the last has started. */
void voyage_listen(struct voyage *voyage);
int voyage_follow(struct voyage *voyage, struct job_record *job_record);
/* Closes the logins. */
void voyage_end(struct voyage *voyage);

/* Such as "7.2 MB". */
const char *size_in_words(struct arena *arena, off_t size);
