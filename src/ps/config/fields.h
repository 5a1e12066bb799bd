/* The old names of base/fields.h, until their last users have moved. */
#pragma once

#include "base/fields.h"

#define fields_to_read fields_read_json
#define fields_to_write fields_write_json
#define fields_are_good fields_ok
#define fields_refuse_unknown fields_reject_unknown
#define field_value field_json
#define field_refuse field_fail
#define field_count field_uint64
#define field_bits field_hex64
#define field_flag field_bool
