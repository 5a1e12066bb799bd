#pragma once

#include "supervise/attempt.h"

/* Collects every child that has exited, and says what failures were among them. */
enum trouble reap_children(struct attempt *attempt);
