/* The launcher of Paddle 1.2, from 2018: one worker for each GPU, on fixed ports. */
#pragma once

#include "job/paddle/common.h"

bool paddle_read_1_2(struct job_spec *spec, const struct options *options, struct error *error);
