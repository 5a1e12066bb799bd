#include "submit/back_end.h"

#include <strings.h>

const struct back_end *back_end_named(const char *name)
{
    static const struct back_end *const all[] = {&local_back_end, &ssh_back_end, &slurm_back_end,
                                                 &kubernetes_back_end};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        if (strcasecmp(all[i]->name, name) == 0)
            return all[i];
    return NULL;
}
