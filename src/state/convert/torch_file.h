/* Writes a state dict as torch.save() does: a zip archive with a file for each storage, and a
 * pickle that names only what `weights_only=True` allows. The archive is always ZIP64. */
#pragma once

#include "base/buffer.h"
#include "state/image.h"

#include <stdio.h>

struct torch_file {
    FILE *file;
    uint64_t at;
    struct buffer pickle;
    struct buffer directory; /* the archive's central one */
    int records;
};

/* `file` stays the caller's, who checks it for errors. */
void torch_file_begin(struct torch_file *torch, FILE *file);
/* Returns the storage's number. */
int torch_file_add_storage(struct torch_file *torch, const void *data, uint64_t bytes);
/* The tensor is all of that storage, which tied tensors may share. */
void torch_file_add_tensor(struct torch_file *torch, const char *key, const lb_tensor *tensor,
                           int storage);
void torch_file_finish(struct torch_file *torch);
