/* Whether the launcher's TCPStore speaks the protocol of the workers' PyTorch. Importing torch
 * would take many times as long as the launcher's start, so this reads the installed package's
 * files. */
#pragma once

#include "job/spec.h"

/* Call it once the spec has its command. True if no PyTorch is found. */
bool torchrun_launcher_hosts_store(const struct job_spec *spec, const char *python);

/* Whether `python` is known to have a PyTorch before 2.0. */
bool torchrun_has_torch_1(const struct job_spec *spec, const char *python);
