/* Reads the tables from a fleet_desc: Paddle's PSParameter message, as protobuf text. */
#pragma once

#include "ps/config/config.h"

bool fleet_desc_read(struct ps_config *config, struct arena *arena, const char *text, size_t length,
                     struct error *error);
