#include "base/error.h"

#include "base/say.h"

#include <stdio.h>

void error_set(struct error *error, int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

int error_report(const struct error *error)
{
    say(SAY_ERROR, "%s", error->message);
    return error->status;
}
