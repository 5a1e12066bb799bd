/* The control socket, on which the job's owner asks and orders. docs/protocol.md has the format. */
#pragma once

#include "supervise/runner.h"

struct control_socket;

/* NULL if there is no directory for it. The runner is not used before the loop runs. */
struct control_socket *control_socket_open(struct runner *runner,
                                           const struct supervisor_state *context);
/* Takes NULL too. Close the runner first. */
void control_socket_close(struct control_socket *control);
