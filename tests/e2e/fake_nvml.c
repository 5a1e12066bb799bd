/* A stand-in for NVIDIA's library, with three GPUs, for machines that have none. */
#include <stdio.h>
#include <string.h>

enum {
    GPUS = 3,
    NOT_FOUND = 6
};

static unsigned indices[GPUS] = {0, 1, 2};

int nvmlInit_v2(void)
{
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = GPUS;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **gpu)
{
    if (index >= GPUS)
        return NOT_FOUND;
    *gpu = &indices[index];
    return 0;
}

int nvmlDeviceGetIndex(const unsigned *gpu, unsigned *index)
{
    *index = *gpu;
    return 0;
}

int nvmlDeviceGetUUID(const unsigned *gpu, char *text, unsigned size)
{
    snprintf(text, size, "GPU-%u0000000-fake", *gpu);
    return 0;
}

int nvmlDeviceGetMemoryInfo(const unsigned *gpu, unsigned long long *memory)
{
    const unsigned long long total_free_used[] = {100ULL << 20, (100ULL - *gpu) << 20,
                                                  *gpu * (1ULL << 20)};
    memcpy(memory, total_free_used, sizeof total_free_used);
    return 0;
}
