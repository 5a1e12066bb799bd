/* What sbatch, squeue, sacct and a job's tasks say, and the files that they leave. */
#include "fuzzing.h"

#include "submit/slurm/roll.h"
#include "submit/slurm/standing.h"
#include "submit/slurm/wishes.h"

#include <string.h>

static void call_roll(struct arena *arena, const char *text)
{
    struct roll roll = roll_begin(arena, &(struct node_job){.topology = {3, 2}}, 3);
    struct strlist lines = strlist_split(arena, text, '\n');
    for (int i = 0; i < lines.count; i++) {
        if (!roll_hear(&roll, arena_printf(arena, "lb %s", lines.items[i])))
            roll_pulse(&roll);
        require(roll.gone >= 0 && roll.gone + roll.succeeded <= roll.count);
    }
    roll_close(&roll, 0);
    require(roll.is_decided && (roll.outcome.status != 0 || roll.succeeded > 0));
}

static void judge(struct slurm_job *job, const struct sighting *sighting)
{
    struct submission_state progress = standing_by_sighting(job, sighting);
    require(progress.status == 0 || progress.detail);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);

    struct ticket ticket;
    if (ticket_parse(&arena, text, &ticket))
        require(*ticket.number && !ticket.number[strspn(ticket.number, "0123456789")]);

    struct slurm_job job = {{&arena, "/nonexistent"}, {"a", "1", NULL}, 1};
    struct sighting sighting;
    if (sighting_parse(&arena, arena_printf(&arena, "1|%s", text), &job.ticket, &sighting))
        judge(&job, &sighting);
    if (account_parse(&arena, arena_printf(&arena, "%s|a", text), &job.ticket, &sighting))
        judge(&job, &sighting);

    struct outcome_note outcome;
    if (outcome_note_parse(&arena, text, &outcome))
        require(outcome.status >= 0 && outcome.status <= UINT8_MAX);
    long long mebibytes;
    require(!wishes_parse_memory(text, &mebibytes) || mebibytes >= 0);
    call_roll(&arena, text);
    arena_free(&arena);
    return 0;
}
