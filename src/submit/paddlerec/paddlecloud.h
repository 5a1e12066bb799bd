/* PaddleCloud's backend file. Nothing is sent to that service: the file is checked and shown, and
 * its counts serve another back end. */
#pragma once

#include "submit/paddlerec/master.h"

/* Fills the master's `cloud` table, and gives the counts in `offered`. */
bool paddlecloud_read(struct master *master, struct topology *offered, struct error *error);
