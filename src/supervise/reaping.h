#pragma once

#include "supervise/attempt.h"

enum casualties {
    CASUALTIES_NONE,
    CASUALTIES_VICTIMS,
    CASUALTIES_CAUSE,
};

/* Collects every child that has exited, and says what failures were among them. */
enum casualties reap_children(struct attempt *attempt);
