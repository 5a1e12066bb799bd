#include "fm.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BIAS_KEY 0

struct fm fm_new(lb_fleet *fleet, const struct options *options, const struct dataset *dataset)
{
    return (struct fm){.fleet = fleet,
                       .options = options,
                       .dataset = dataset,
                       .sums = allocate(options->dim, sizeof(float))};
}

void fm_free(struct fm *fm)
{
    free(fm->keys);
    free(fm->rows);
    free(fm->sums);
}

static size_t row_width(const struct fm *fm)
{
    return 1 + fm->options->dim;
}

static void reserve_keys(struct fm *fm, size_t keys)
{
    if (fm->keys && keys <= fm->capacity)
        return;
    free(fm->keys);
    free(fm->rows);
    fm->capacity = 2 * keys;
    fm->keys = allocate(fm->capacity, sizeof *fm->keys);
    fm->rows = allocate(fm->capacity * row_width(fm), sizeof *fm->rows);
}

/* Returns their number. */
static size_t gather_keys(struct fm *fm, const struct sample *samples, size_t count)
{
    size_t total = count;
    for (size_t i = 0; i < count; i++)
        total += samples[i].count;
    reserve_keys(fm, total);
    uint64_t *key = fm->keys;
    for (size_t i = 0; i < count; i++) {
        *key++ = BIAS_KEY;
        for (size_t j = 0; j < samples[i].count; j++)
            *key++ = fm->dataset->features[samples[i].first + j].key;
    }
    return total;
}

/* The sum over all pairs is half of the square of the sum, less the sum of the squares. */
static float logit_of(struct fm *fm, const struct sample *sample, const float *rows)
{
    size_t dim = fm->options->dim;
    float linear = rows[0];
    float pairs = 0;
    memset(fm->sums, 0, dim * sizeof *fm->sums);
    for (size_t i = 0; i < sample->count; i++) {
        const float *row = rows + (1 + i) * row_width(fm);
        float value = fm->dataset->features[sample->first + i].value;
        linear += row[0] * value;
        for (size_t k = 0; k < dim; k++) {
            float factor = row[1 + k] * value;
            fm->sums[k] += factor;
            pairs -= factor * factor;
        }
    }
    for (size_t k = 0; k < dim; k++)
        pairs += fm->sums[k] * fm->sums[k];
    return linear + pairs / 2;
}

/* Follows logit_of() for the same sample, whose sums it uses. */
static void replace_with_gradients(const struct fm *fm, const struct sample *sample, float *rows,
                                   float error)
{
    float l2 = (float)fm->options->l2;
    memset(rows, 0, row_width(fm) * sizeof *rows);
    rows[0] = error;
    for (size_t i = 0; i < sample->count; i++) {
        float *row = rows + (1 + i) * row_width(fm);
        float value = fm->dataset->features[sample->first + i].value;
        row[0] = error * value;
        for (size_t k = 0; k < fm->options->dim; k++)
            row[1 + k] = error * value * (fm->sums[k] - row[1 + k] * value) + l2 * row[1 + k];
    }
}

static float log_loss(float logit, bool label)
{
    return fmaxf(label ? -logit : logit, 0) + log1pf(expf(-fabsf(logit)));
}

lb_status fm_train(struct fm *fm, const struct sample *samples, size_t count, double *loss)
{
    size_t keys = gather_keys(fm, samples, count);
    lb_status status = lb_pull(fm->fleet, FM_TABLE, fm->keys, keys, fm->rows);
    if (status)
        return status;
    float *rows = fm->rows;
    for (const struct sample *sample = samples; sample < samples + count; sample++) {
        float logit = logit_of(fm, sample, rows);
        *loss += log_loss(logit, sample->label);
        replace_with_gradients(fm, sample, rows, 1 / (1 + expf(-logit)) - (float)sample->label);
        rows += (1 + sample->count) * row_width(fm);
    }
    status = lb_push(fm->fleet, FM_TABLE, fm->keys, keys, fm->rows);
    return status ? status : lb_step(fm->fleet);
}

lb_status fm_predict(struct fm *fm, const struct sample *samples, size_t count, float *logits)
{
    size_t keys = gather_keys(fm, samples, count);
    lb_status status = lb_peek(fm->fleet, FM_TABLE, fm->keys, keys, fm->rows);
    const float *rows = fm->rows;
    for (size_t i = 0; !status && i < count; i++) {
        logits[i] = logit_of(fm, &samples[i], rows);
        rows += (1 + samples[i].count) * row_width(fm);
    }
    return status;
}

struct prediction {
    float logit;
    bool label;
};

static int by_logit(const void *left, const void *right)
{
    const struct prediction *a = left;
    const struct prediction *b = right;
    return (a->logit > b->logit) - (a->logit < b->logit);
}

double auc(const struct sample *samples, const float *logits, size_t count)
{
    struct prediction *predictions = allocate(count, sizeof *predictions);
    for (size_t i = 0; i < count; i++)
        predictions[i] = (struct prediction){logits[i], samples[i].label};
    qsort(predictions, count, sizeof *predictions, by_logit);
    double negatives = 0;
    double ordered_pairs = 0;
    for (size_t first = 0, end = 0; first < count; first = end) {
        double tied[2] = {0, 0};
        while (end < count && by_logit(&predictions[first], &predictions[end]) == 0)
            tied[predictions[end++].label]++;
        ordered_pairs += tied[1] * (negatives + tied[0] / 2);
        negatives += tied[0];
    }
    free(predictions);
    double pairs = negatives * ((double)count - negatives);
    return pairs > 0 ? ordered_pairs / pairs : NAN;
}
