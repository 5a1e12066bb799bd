/* A checkpoint as NumPy arrays: a directory for each table, with an .npy file for each column. */
#pragma once

#include "ps/convert/output.h"

bool npy_export(const struct manifest *manifest, const struct saved_table *table,
                const struct convert_output *output, struct error *error);
