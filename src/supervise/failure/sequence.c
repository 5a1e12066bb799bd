#include "supervise/failure/sequence.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_NUMBER (1LL << 52)

static bool number_after(const char *line, const char *label, long long *number)
{
    const char *at = strstr(line, label);
    if (!at)
        return false;
    char *end;
    *number = strtoll(at + strlen(label), &end, 10);
    return end > at + strlen(label) && *number >= -1 && *number < MAX_NUMBER;
}

/* "PG ID" counts a rank's own groups, and so differs between ranks. */
static void read_group(struct collective_sequence *sequence, const char *line)
{
    static const char *const labels[] = {"PG GUID ", "group_key:", "[PG "};
    for (size_t i = 0; i < COUNT_OF(labels); i++) {
        const char *name = strstr(line, labels[i]);
        if (!name)
            continue;
        name += strlen(labels[i]);
        snprintf(sequence->group, sizeof sequence->group, "%.*s", (int)strcspn(name, "(, ]"), name);
        return;
    }
}

void sequence_read(struct collective_sequence *sequence, const char *line)
{
    struct collective_sequence read = {.is_known = true};
    bool has_both = (number_after(line, "ast enqueued work: ", &read.entered) &&
                     number_after(line, "ast completed work: ", &read.completed)) ||
                    (number_after(line, "ast enqueued NCCL work: ", &read.entered) &&
                     number_after(line, "ast completed NCCL work: ", &read.completed));
    if (!has_both) {
        if (!(strstr(line, "timeout") && (number_after(line, "WorkNCCL(SeqNum=", &read.entered) ||
                                          number_after(line, ",comm_count:", &read.entered))))
            return;
        read.completed = read.entered - 1;
    }
    read_group(&read, line);
    /* The group that a rank waits in says more than the default one, which it logs as well. */
    bool adds_group = has_both && sequence_is_waiting(&read) && !*sequence->group;
    if (!sequence_is_waiting(sequence) || adds_group)
        *sequence = read;
}
