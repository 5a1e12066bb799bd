/* Hosts that the user can log in to, as a back end. docs/ssh.md tells how it works. */
#include "submit/back_end.h"
#include "submit/launcher_argv.h"
#include "submit/shell_words.h"
#include "submit/ssh/errands.h"
#include "submit/ssh/voyage.h"

#include <stdio.h>

static bool read_section(struct submission *submission, const struct value *section,
                         struct error *error)
{
    struct voyage *voyage = arena_alloc(submission->arena, 1, sizeof *voyage);
    voyage->submission = submission;
    submission->settings = voyage;
    return site_read(submission, section, &voyage->site, error);
}

static void describe_host(const struct submission *submission, const struct site *site, int node,
                          bool takes_slots)
{
    const struct host *host = &site->hosts.items[node];
    struct strlist login = site_login(submission->arena, site, host);
    printf("node %d", node);
    if (takes_slots && host->slots)
        printf(", with --nproc_per_node=%d", host->slots);
    if (host->address)
        printf(", at %s", host->address);
    printf(": %s\n", shell_words_join(submission->arena, &login));
}

static void describe(const struct submission *submission)
{
    struct arena *arena = submission->arena;
    struct site site = site_of(submission);
    struct release release;
    struct error error;
    bool takes_slots = !line_counts_workers(submission->arena, &submission->job);
    puts("\n# One login to each host");
    for (int node = 0; node < site.hosts.count; node++)
        describe_host(submission, &site, node, takes_slots);
    if (!release_gather(arena, &release, &error)) {
        error_report(&error);
        return;
    }
    site.release = release.name;
    printf("\n# Longboat %s (%s), for hosts that lack it\n%s\n", release.name,
           size_in_words(arena, release.size), release.program.name);
    for (int i = 0; i < release.count; i++)
        puts(release.others[i].name);
    printf("\n# What each host's shell is sent\n%s", boot_script(arena, &site));
}

static bool start(struct submission *submission, struct job_record *job_record, struct error *error)
{
    return voyage_start(submission->settings, job_record, error);
}

static int follow(struct submission *submission, struct job_record *job_record)
{
    return voyage_follow(submission->settings, job_record);
}

const struct back_end ssh_back_end = {
    .name = "ssh",
    .uploads_files = true,
    .read = read_section,
    .describe = describe,
    .start = start,
    .follow = follow,
    .inspect = errand_inspect,
    .reach = errand_reach,
    .replay = errand_replay,
    .cancel = errand_cancel,
};
