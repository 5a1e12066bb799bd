#include "ps/fleet/state.h"

const char *lb_last_error(void)
{
    return api_last_error();
}

const char *lb_version(void)
{
    return LONGBOAT_VERSION;
}

void lb_on_wait(int (*should_stop)(void *context), void *context)
{
    waiting_ask(should_stop, context);
}
