/* The old names of base/fields.h, until their last users have moved. */
#pragma once

#include "base/fields.h"

#define fields_read_json fields_read_json
#define fields_write_json fields_write_json
#define fields_ok fields_ok
#define fields_reject_unknown fields_reject_unknown
#define field_json field_json
#define field_fail field_fail
#define field_uint64 field_uint64
#define field_hex64 field_hex64
#define field_bool field_bool
