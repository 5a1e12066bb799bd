/* lb_config: a process's view of config.json, which `longboat submit` leaves on each node. The
 * public interface is longboat/config.h. */
#pragma once

#include "base/error.h"

#include <longboat/config.h>

/* As lb_config_open(), from the file's text. `path` is for messages. */
bool config_json_parse(lb_config **config, const char *text, const char *path, struct error *error);
