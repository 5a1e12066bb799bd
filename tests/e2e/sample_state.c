/* Made tests/fixtures/state-v1 with `sample_state DIR 2` on 2 ranks. It checks the step that it
 * restores, prints its number, and then makes as many more as it is told to. */
#include <longboat/state.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    ROWS = 5,
    COLUMNS = 2
};

struct values {
    float embedding[3];           /* replicated, and tied to the head */
    int16_t table[ROWS][COLUMNS]; /* sharded by rows */
    int64_t seed;                 /* differs between ranks */
    double momentum;              /* kept by each rank, and equal */
};

static struct values values_at(int64_t step, int rank)
{
    struct values values = {.seed = 100 * step + rank, .momentum = (double)step / 4};
    for (int i = 0; i < 3; i++)
        values.embedding[i] = (float)(step + i) / 2;
    for (int i = 0; i < ROWS * COLUMNS; i++)
        values.table[i / COLUMNS][i % COLUMNS] = (int16_t)(10 * step + i);
    return values;
}

static void check(int ok, const char *what)
{
    if (ok)
        return;
    fprintf(stderr, "%s: %s\n", what, lb_last_error());
    exit(1);
}

int main(int count, char **words)
{
    const char *rank_text = getenv("RANK"), *size_text = getenv("WORLD_SIZE");
    check(count == 3 && rank_text && size_text, "usage");
    int rank = (int)strtol(rank_text, NULL, 10), size = (int)strtol(size_text, NULL, 10);
    int first = ROWS * rank / size, rows = ROWS * (rank + 1) / size - first;
    static struct values now;
    const lb_tensor tensors[] = {
        {"model.embedding", "F32", now.embedding, LB_MODEL | LB_REPLICATED, 1, {3}},
        {"model.head", "F32", now.embedding, LB_MODEL | LB_REPLICATED, 1, {3}},
        {"model.table",
         "I16",
         now.table[first],
         LB_MODEL | LB_SHARDED,
         2,
         {rows, COLUMNS},
         {ROWS, COLUMNS},
         {first, 0}},
        {"seed", "I64", &now.seed, LB_ANY_RANK},
        {"optimizer.momentum", "F64", &now.momentum},
    };
    lb_state *state;
    check(!lb_state_open(&state, words[1], &(lb_state_options){.every = 1}), "open");
    check(!lb_state_set_tensors(state, tensors, sizeof tensors / sizeof *tensors), "tensors");
    check(!lb_state_restore(state), "restore");
    struct values saved = values_at(lb_state_step(state), rank);
    check(lb_state_step(state) == 0 ||
              (now.embedding[2] == saved.embedding[2] && now.seed == saved.seed &&
               now.momentum == saved.momentum &&
               !memcmp(now.table[first], saved.table[first], (size_t)rows * sizeof *now.table)),
          "wrong values");
    printf("restored %d\n", (int)lb_state_step(state));
    for (long left = strtol(words[2], NULL, 10); left > 0; left--) {
        now = values_at(lb_state_step(state) + 1, rank);
        check(!lb_state_commit(state) && !lb_state_save(state), "commit");
    }
    check(!lb_state_close(state), "close");
    return 0;
}
