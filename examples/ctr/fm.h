/* A factorisation machine. A feature's row in the table is its weight, and then its factors. */
#pragma once

#include "options.h"
#include "slots.h"

#include <longboat/fleet.h>

enum {
    FM_TABLE = 0
};

/* One thread's working space. */
struct fm {
    lb_fleet *fleet;
    const struct options *options;
    const struct dataset *dataset;
    /* For the features of a batch. Each sample's come after the bias. */
    uint64_t *keys;
    float *rows;
    size_t capacity;
    float *sums; /* of one sample's factors */
};

struct fm fm_new(lb_fleet *fleet, const struct options *options, const struct dataset *dataset);
void fm_free(struct fm *fm);

/* Takes one step, and adds the samples' losses to `loss`. */
lb_status fm_train(struct fm *fm, const struct sample *samples, size_t count, double *loss);
/* Creates no rows. */
lb_status fm_predict(struct fm *fm, const struct sample *samples, size_t count, float *logits);

/* The area under the ROC curve, or NaN without samples of both kinds. */
double auc(const struct sample *samples, const float *logits, size_t count);
