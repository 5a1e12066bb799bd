/* The configuration of a job that `longboat submit -m config.yaml` started, and this process's
 * share of its data. Build with `pkg-config --cflags --libs longboat`.
 *
 *     lb_config *config;
 *     lb_config_open(&config, NULL);
 *     int64_t epochs = 1;
 *     lb_config_integer(lb_config_runner(config), "epochs", &epochs);
 *     char **files;
 *     lb_config_files(config, "clicks", &files);
 *     for (char **file = files; *file; file++)
 *         train_on(*file, epochs);
 *     lb_free(files);
 *     lb_config_close(config);
 *
 * A configuration never changes, so any thread may read it. lb_last_error() describes a failure. */
#ifndef LONGBOAT_CONFIG_H
#define LONGBOAT_CONFIG_H

#include <longboat/fleet.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The whole of config.yaml, or a section of it. */
typedef struct lb_config lb_config;

/* `path` is a resolved configuration, not a config.yaml. NULL is that of LONGBOAT_CONFIG. */
lb_status lb_config_open(lb_config **config, const char *path);
/* Frees its sections and their texts too. Takes NULL. */
void lb_config_close(lb_config *config);

/* The sections that were chosen for this job, with defaults filled in. Phases count from 0, and
 * are NULL after the last. Each has its dataset under "dataset". */
const lb_config *lb_config_runner(const lb_config *config);
const lb_config *lb_config_phase(const lb_config *config, int index);

/* ---- Values ---- */

/* Names are dotted: "hyper_parameters.optimizer.class" or "dataset.clicks.batch_size" in the whole,
 * "epochs" in the runner, "dataset.batch_size" in a phase. A name that is absent or null leaves
 * `*value` as it was, so put the default there. A value of another type is LB_INVALID. */
lb_status lb_config_text(const lb_config *config, const char *name, const char **value);
lb_status lb_config_integer(const lb_config *config, const char *name, int64_t *value);
/* Takes an integer too, and text such as 1e-3, which YAML 1.1 does not take for a number. */
lb_status lb_config_number(const lb_config *config, const char *name, double *value);
lb_status lb_config_boolean(const lb_config *config, const char *name, int *value);

/* Any value, such as a list, as JSON for lb_free(); NULL if it is absent or null. A NULL name gives
 * all that `config` has. */
char *lb_config_json(const lb_config *config, const char *name);

/* ---- Data files ---- */

/* This process's share of the files of the dataset with that name: a trainer's part, or all of them
 * if the job's nodes have data of their own. A server has none. The list ends with NULL, and one
 * lb_free() frees it. After a failure it is NULL. */
lb_status lb_config_files(const lb_config *config, const char *dataset, char ***files);

/* The same for any file or directory; part 0 of 1 is all. The files at any depth, except
 * names that start with a dot, are sorted by path and divided into contiguous parts, of which the
 * first ones may have one file more. Links are followed. A directory with no files is LB_INVALID,
 * though a part may be empty. */
lb_status lb_list_files(const char *path, int part, int parts, char ***files);

void lb_free(void *memory);

#ifdef __cplusplus
}
#endif

#endif
