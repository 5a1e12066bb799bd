#pragma once

#include "ps/config/prototext.h"

/* PSParameter, with the fields of its 2018 form, of the later one, and of Paddle's open server. */
extern const struct proto_field fleet_desc_schema[];
