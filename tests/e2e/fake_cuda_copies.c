/* Stands in for the CUDA driver's copies. An address on the device is one on the host with a high
 * bit set, so code that reads it directly crashes. A copy that is queued happens only when
 * something waits for it. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_BIT ((uintptr_t)1 << 54)
#define SUCCEEDS(name) \
    int name(void)     \
    {                  \
        return 0;      \
    }

SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    void *to;
    const void *from;
    size_t bytes;
} queued[64];
static int queued_count;

static void *on_host(const void *address)
{
    return (char *)address - ((uintptr_t)address & DEVICE_BIT);
}

int cuPointerGetAttribute(int *device, int attribute, const void *address)
{
    (void)attribute;
    if (!((uintptr_t)address & DEVICE_BIT))
        return 1;
    return *device = 0;
}

int cuCtxGetDevice(int *device)
{
    return *device = 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    *context = &lock;
    return device;
}

int cuStreamCreate(void **stream, unsigned flags)
{
    (void)flags;
    *stream = queued;
    return 0;
}

int cuMemcpy(void *to, const void *from, size_t bytes)
{
    memcpy(on_host(to), on_host(from), bytes);
    return 0;
}

/* On the script's own stream it comes before the script's next change. */
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream)
{
    if (stream != queued)
        return cuMemcpy(to, from, bytes);
    pthread_mutex_lock(&lock);
    queued[queued_count].to = to;
    queued[queued_count].from = from;
    queued[queued_count++].bytes = bytes;
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuEventSynchronize(void)
{
    pthread_mutex_lock(&lock);
    for (; queued_count > 0; queued_count--)
        cuMemcpy(queued[queued_count - 1].to, queued[queued_count - 1].from,
                 queued[queued_count - 1].bytes);
    pthread_mutex_unlock(&lock);
    return 0;
}
