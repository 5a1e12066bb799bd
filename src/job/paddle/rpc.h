#pragma once

#include "job/spec.h"

/* `--run_mode rpc`. It is read like a collective job, and only describes its workers differently.
 */
extern const struct dialect paddle_rpc_dialect;
