/* What is mounted into a pod. The bundle is the archive stream of a job's files (archive.h),
 * compressed with zlib, encrypted, and cut into parts that fit into ConfigMaps.
 *
 * Kubernetes gives a mounted file to root, so a pod that may run as any user must let all users
 * read it. What is mounted is therefore encrypted: a random nonce and libsodium's secretbox, with a
 * key that is derived from the job's token. The token comes in the environment of the pod's first
 * process, which only its user can read. */
#pragma once

#include "base/buffer.h"
#include "submit/file_set.h"

enum {
    BUNDLE_PART_BYTES = 1000 * 1000,
    ENCRYPTION_OVERHEAD = 40,
};

/* Leaves `bundle` empty if there are no files. Too many are refused before any is read. */
bool bundle_pack(const struct file_set *files, const char *token, struct buffer *bundle,
                 struct error *error);
/* Joins the parts in the directory `parts`, if there are any, and extracts their files into `dir`.
 * `token` is NULL for parts that are not encrypted. */
bool bundle_unpack(const char *parts, const char *token, const char *dir, struct error *error);

/* Replaces the buffer's contents. */
void encrypt_with_token(struct buffer *bytes, const char *token);
/* A file of encrypted text. NULL if it cannot be read, was changed, or is another job's. */
const char *decrypt_file(struct arena *arena, const char *path, const char *token,
                         struct error *error);
