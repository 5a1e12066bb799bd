/* Training state that outlives its process. Build with `pkg-config --cflags --libs longboat`.
 *
 *     lb_state *state;
 *     check(lb_state_open(&state, "checkpoints", NULL));
 *     check(lb_state_add(state, "weights", weights, sizeof weights, 0));
 *     check(lb_state_restore(state));
 *     while (lb_state_step(state) < total) {
 *         train(weights);
 *         check(lb_state_commit(state));
 *     }
 *     check(lb_state_close(state));
 *
 * There, check() prints lb_last_error() and exits unless the status is LB_OK.
 *
 * Every rank makes these calls in the same order, and one thread at a time. A state cannot be used
 * in a forked child. lb_on_wait() can end a wait. */
#ifndef LONGBOAT_STATE_H
#define LONGBOAT_STATE_H

#include <longboat/fleet.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lb_state lb_state;

/* Each member may be 0 for its default. */
typedef struct {
    int every;            /* keep each step that is a multiple of this; or as many as cost 1% */
    int keep;             /* the number of saves in the directory; 3 */
    double save_interval; /* the seconds between the launcher's saves; 600 */
    int rank, world_size; /* from RANK and WORLD_SIZE, or Paddle's variables, or else 0 of 1 */
    uint64_t reserved[8];
} lb_state_options;

enum {
    /* All ranks hold the same values, so each copies only some of these tensors. */
    LB_REPLICATED = 1 << 0,
    /* It is the piece at `offset` of a tensor of `full_shape`, which any ranks may share out. */
    LB_SHARDED = 1 << 1,
    /* It differs between ranks, yet after a change of world size any rank's will do. Without one
     * of these three flags, such a change needs all ranks to have held the same values. */
    LB_ANY_RANK = 1 << 2,
    /* It does not change between a commit and the next lb_state_wait(), so a thread may copy it
     * meanwhile. Other tensors are copied before the commit returns. */
    LB_BACKGROUND = 1 << 3,
    /* A step in which it holds NaN or +inf is not kept. Masks use -inf, so that is allowed. */
    LB_FINITE = 1 << 4,
    /* It belongs to a model, which `longboat checkpoint export` writes. Its name is the model's, a
     * dot, and its key in the model's state dict. */
    LB_MODEL = 1 << 5,
    /* `data` is on an NVIDIA GPU. */
    LB_CUDA = 1 << 6,
};

enum {
    LB_MAX_DIMS = 8
};

/* A contiguous array. Two with the same data, type and shape are stored once. */
typedef struct {
    const char *name;  /* in UTF-8; those that start with "longboat." are reserved */
    const char *dtype; /* as safetensors names it: "F32", "BF16", "I64", "BOOL" and so on */
    void *data;
    int flags;
    int dims;
    int64_t shape[LB_MAX_DIMS];
    int64_t full_shape[LB_MAX_DIMS], offset[LB_MAX_DIMS]; /* with LB_SHARDED */
} lb_tensor;

/* `options` may be NULL. It fails if the directory cannot be written, or another job is using it.
 */
lb_status lb_state_open(lb_state **state, const char *dir, const lb_state_options *options);
/* Adds a range of bytes to the state. It must stay valid until the state is closed. */
lb_status lb_state_add(lb_state *state, const char *name, void *data, size_t bytes, int flags);
/* Fills the tensors from the newest step that is whole on all ranks, if there is one. It waits for
 * all ranks. Saved state that does not fit the tensors is an error. */
lb_status lb_state_restore(lb_state *state);
/* The number of commits so far, over all runs. */
int64_t lb_state_step(const lb_state *state);
/* Ends a step. */
lb_status lb_state_commit(lb_state *state);
/* Call it before changing a tensor that has LB_BACKGROUND. */
lb_status lb_state_wait(lb_state *state);
/* Keeps the last commit, which must be unchanged, waits until it is in the directory, and frees the
 * state. Takes NULL too. */
lb_status lb_state_close(lb_state *state);

/* ---- For bindings to frameworks ---- */

/* Replaces all tensors. The list is copied, and the data must stay valid until the next
 * lb_state_wait() or lb_state_set_tensors() has returned. */
lb_status lb_state_set_tensors(lb_state *state, const lb_tensor *tensors, size_t count);
/* Sets this rank's JSON text for the next commit, which is copied. */
lb_status lb_state_set_metadata(lb_state *state, const char *json);
/* Sets the CUDA stream whose work so far a commit includes. The default is stream 0. */
void lb_state_set_stream(lb_state *state, void *stream);
/* `is_unchanged` is called on the copying thread after each background copy. If it returns 0, that
 * step is not kept. */
void lb_state_set_check(lb_state *state, int (*is_unchanged)(void *context), void *context);

/* A script that keeps failing with no commit is taken back to an older save, unless this has said
 * that it is outside its training loop. */
void lb_state_set_in_loop(lb_state *state, int is_in_loop);

/* Whether the next commit will be kept. If not, the tensors and the metadata need no update. */
lb_status lb_state_is_due(lb_state *state, int *is_due);
/* Keeps the last commit after all, if it was not kept, from the tensors and the metadata as they
 * are now. It waits for no other rank. */
lb_status lb_state_keep(lb_state *state);
/* Waits until the last step that this rank has kept or restored is in the directory. If it follows
 * lb_state_keep(), it may read the tensors again, so they must not change in between. */
lb_status lb_state_save(lb_state *state);
/* Frees the state once its copy is done, and waits for no other rank. The launcher still saves the
 * newest step when the job ends. Takes NULL too. */
lb_status lb_state_free(lb_state *state);
/* For a script that has loaded a checkpoint of its own. Call it before the first commit. */
lb_status lb_state_set_step(lb_state *state, int64_t step);

/* It is valid until lb_state_restore_end(). */
typedef struct {
    int64_t step;
    int world_size;       /* with which it was saved */
    const char *metadata; /* of this rank, or of `rank % world_size` if that had none */
    /* Those of the same rank, and the replicated ones. Their `data` is NULL. */
    const lb_tensor *tensors;
    size_t tensor_count;
} lb_saved_state;

/* lb_state_restore() in three steps, for tensors that can be made only once their shapes are known:
 *
 *     do {
 *         lb_state_restore_begin(state, &saved);       (NULL if there is nothing to restore)
 *         if (!saved)
 *             break;
 *         lb_state_read(state, tensors, count);        (any number of times)
 *         lb_state_restore_end(state, &is_restored);
 *     } while (!is_restored);
 *
 * Damage is not an error of lb_state_read(). It makes lb_state_restore_end() answer 0 on all ranks,
 * and the next older source follows. If none is left, lb_state_restore_begin() fails. */
lb_status lb_state_restore_begin(lb_state *state, const lb_saved_state **saved);
/* Fails with LB_INVALID, naming the tensor, if one is missing or has another type or shape. */
lb_status lb_state_read(lb_state *state, const lb_tensor *tensors, size_t count);
lb_status lb_state_restore_end(lb_state *state, int *is_restored);

#ifdef __cplusplus
}
#endif

#endif
