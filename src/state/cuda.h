/* Copies between NVIDIA GPUs and the host, through the driver's library, which is loaded when the
 * first tensor on a GPU is seen. They use each device's primary context, as the frameworks do. */
#pragma once

#include "base/error.h"

/* Copies from one device that overlap with its work. Start it zeroed. */
struct cuda_copier {
    int device;
    void *context;
    void *side_stream;
    void *committed, *copied; /* events */
};

/* The device that has `data`, or -1. */
int cuda_device_of(const void *data, struct error *error);

/* Both wait for all work on the device, before and after. */
bool cuda_read(void *to, const void *from, size_t bytes, struct error *error);
bool cuda_write(void *to, const void *from, size_t bytes, struct error *error);

/* Opens it on the calling thread's current device, or else on `fallback`. */
bool cuda_copier_open(struct cuda_copier *copier, int fallback, struct error *error);
void cuda_copier_close(struct cuda_copier *copier);

/* For a thread of Longboat's own, whose calls would otherwise break the script's capture of a CUDA
 * graph. */
void cuda_ignore_captures(void);

/* Page-locks host memory. If the driver refuses, copies still work, but block their thread. */
bool cuda_pin(struct cuda_copier *copier, void *memory, size_t bytes);
void cuda_unpin(struct cuda_copier *copier, void *memory);

/* Queues a copy to the host on `stream`, which is the script's or the copier's `side_stream`. */
bool cuda_queue_copy(struct cuda_copier *copier, void *stream, void *to, const void *from,
                     size_t bytes, struct error *error);
/* Makes the side stream wait for what has been queued on `stream` so far. */
bool cuda_follow(struct cuda_copier *copier, void *stream, struct error *error);
/* Sleeps until the side stream is idle. */
bool cuda_await_copies(struct cuda_copier *copier, struct error *error);
