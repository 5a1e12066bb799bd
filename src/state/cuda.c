#include "state/cuda.h"

#include <dlfcn.h>
#include <pthread.h>

enum {
    POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    STREAM_NON_BLOCKING = 1,
    EVENT_BLOCKING_SYNC = 1,
    EVENT_DISABLE_TIMING = 2,
    HOST_REGISTER_PORTABLE = 1,
    STREAM_CAPTURE_MODE_RELAXED = 2,
};

/* Handles are pointers, and so are addresses on a device, which the driver declares as numbers. */
#define DRIVER_FUNCTIONS(X)                             \
    X(cuGetErrorString, int, const char **)             \
    X(cuPointerGetAttribute, void *, int, const void *) \
    X(cuDevicePrimaryCtxRetain, void **, int)           \
    X(cuDevicePrimaryCtxRelease_v2, int)                \
    X(cuCtxGetDevice, int *)                            \
    X(cuCtxPushCurrent_v2, void *)                      \
    X(cuCtxPopCurrent_v2, void **)                      \
    X(cuCtxSynchronize, void)                           \
    X(cuStreamCreate, void **, unsigned)                \
    X(cuStreamDestroy_v2, void *)                       \
    X(cuStreamWaitEvent, void *, void *, unsigned)      \
    X(cuThreadExchangeStreamCaptureMode, int *)         \
    X(cuEventCreate, void **, unsigned)                 \
    X(cuEventDestroy_v2, void *)                        \
    X(cuEventRecord, void *, void *)                    \
    X(cuEventSynchronize, void *)                       \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)   \
    X(cuMemHostUnregister, void *)                      \
    X(cuMemcpy, void *, const void *, size_t)           \
    X(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, void *)

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    DRIVER_FUNCTIONS(DECLARE)
    bool is_loaded;
} driver;

static void load_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    driver.is_loaded = library != NULL;
#define LOAD(name, ...)                                              \
    *(void **)&driver.name = library ? dlsym(library, #name) : NULL; \
    driver.is_loaded &= driver.name != NULL;
    DRIVER_FUNCTIONS(LOAD)
}

static bool check(int result, struct error *error)
{
    const char *text = NULL;
    if (result == 0)
        return true;
    driver.cuGetErrorString(result, &text);
    return fail(error, ERROR_FAILED, "CUDA error %d while copying the state: %s", result,
                text ? text : "unknown");
}

/* Ends the use of a context that was pushed. */
static bool pop(int result, struct error *error)
{
    driver.cuCtxPopCurrent_v2(&(void *){NULL});
    return check(result, error);
}

int cuda_device_of(const void *data, struct error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver);
    int device = -1;
    if (!driver.is_loaded)
        error_set(error, ERROR_INVALID, "a tensor is on a GPU, but libcuda.so.1 cannot be loaded");
    else if (driver.cuPointerGetAttribute(&device, POINTER_ATTRIBUTE_DEVICE_ORDINAL, data) != 0)
        error_set(error, ERROR_INVALID, "a tensor has LB_CUDA, but is on no GPU");
    return device;
}

static bool copy_in_turn(const void *on_device, void *to, const void *from, size_t bytes,
                         struct error *error)
{
    int device = cuda_device_of(on_device, error);
    void *context;
    if (device < 0 || !check(driver.cuDevicePrimaryCtxRetain(&context, device), error))
        return false;
    driver.cuCtxPushCurrent_v2(context);
    int result = driver.cuCtxSynchronize();
    if (result == 0)
        result = driver.cuMemcpy(to, from, bytes);
    if (result == 0)
        result = driver.cuCtxSynchronize();
    bool ok = pop(result, error);
    driver.cuDevicePrimaryCtxRelease_v2(device);
    return ok;
}

bool cuda_read(void *to, const void *from, size_t bytes, struct error *error)
{
    return copy_in_turn(from, to, from, bytes, error);
}

bool cuda_write(void *to, const void *from, size_t bytes, struct error *error)
{
    return copy_in_turn(to, to, from, bytes, error);
}

bool cuda_copier_open(struct cuda_copier *copier, int fallback, struct error *error)
{
    if (driver.cuCtxGetDevice(&copier->device) != 0)
        copier->device = fallback;
    if (!check(driver.cuDevicePrimaryCtxRetain(&copier->context, copier->device), error))
        return false;
    driver.cuCtxPushCurrent_v2(copier->context);
    int result = driver.cuStreamCreate(&copier->side_stream, STREAM_NON_BLOCKING);
    if (result == 0)
        result = driver.cuEventCreate(&copier->committed, EVENT_DISABLE_TIMING);
    if (result == 0)
        result = driver.cuEventCreate(&copier->copied, EVENT_DISABLE_TIMING | EVENT_BLOCKING_SYNC);
    return pop(result, error);
}

void cuda_copier_close(struct cuda_copier *copier)
{
    if (!copier->context)
        return;
    driver.cuEventDestroy_v2(copier->committed);
    driver.cuEventDestroy_v2(copier->copied);
    driver.cuStreamDestroy_v2(copier->side_stream);
    driver.cuDevicePrimaryCtxRelease_v2(copier->device);
    *copier = (struct cuda_copier){0};
}

void cuda_ignore_captures(void)
{
    driver.cuThreadExchangeStreamCaptureMode(&(int){STREAM_CAPTURE_MODE_RELAXED});
}

bool cuda_pin(struct cuda_copier *copier, void *memory, size_t bytes)
{
    driver.cuCtxPushCurrent_v2(copier->context);
    return pop(driver.cuMemHostRegister_v2(memory, bytes, HOST_REGISTER_PORTABLE),
               &(struct error){0});
}

void cuda_unpin(struct cuda_copier *copier, void *memory)
{
    driver.cuCtxPushCurrent_v2(copier->context);
    pop(driver.cuMemHostUnregister(memory), &(struct error){0});
}

bool cuda_queue_copy(struct cuda_copier *copier, void *stream, void *to, const void *from,
                     size_t bytes, struct error *error)
{
    driver.cuCtxPushCurrent_v2(copier->context);
    return pop(driver.cuMemcpyDtoHAsync_v2(to, from, bytes, stream), error);
}

bool cuda_follow(struct cuda_copier *copier, void *stream, struct error *error)
{
    driver.cuCtxPushCurrent_v2(copier->context);
    int result = driver.cuEventRecord(copier->committed, stream);
    if (result == 0)
        result = driver.cuStreamWaitEvent(copier->side_stream, copier->committed, 0);
    return pop(result, error);
}

bool cuda_await_copies(struct cuda_copier *copier, struct error *error)
{
    driver.cuCtxPushCurrent_v2(copier->context);
    int result = driver.cuEventRecord(copier->copied, copier->side_stream);
    if (result == 0)
        result = driver.cuEventSynchronize(copier->copied);
    return pop(result, error);
}
