/* A release: the copy of Longboat that hosts are sent. It has the running program, the Python
 * package, liblongboat, and the shared libraries that this needs beside libc. */
#pragma once

#include "submit/file_set.h"

struct release {
    const char *name; /* the version, and a digest of all that it holds */
    struct file_entry program;
    struct file_set others;
    off_t size;
    int glibc; /* the N of the oldest glibc 2.N that all of it runs on; 0 with another libc */
};

/* It is read into memory, so that all hosts get what was hashed even if a build replaces it. */
bool release_load(struct arena *arena, struct release *release, struct error *error);
