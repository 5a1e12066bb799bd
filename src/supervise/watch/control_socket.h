/* The launcher's control socket, a Unix socket that only its user can reach. Commands send queries
 * and actions to it, and workers and parameter servers their reports. Each connection carries one
 * line of JSON each way. */
#pragma once

#include "supervise/runner.h"

struct control_socket;

/* NULL if there is no directory for it. The runner is not used before the loop runs. */
struct control_socket *control_socket_open(struct runner *runner,
                                           const struct supervisor_state *supervisor);
/* Takes NULL too. Close the runner first. */
void control_socket_close(struct control_socket *control);
