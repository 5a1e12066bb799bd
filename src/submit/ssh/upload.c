#include "submit/ssh/upload.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/archive.h"
#include "submit/interrupts.h"

enum {
    PROGRESS_INTERVAL = 3000,
    CHUNK_BYTES = 64 << 10,
};

static const enum packet_kind archive_kinds[] = {PACKET_RELEASE_FILES, PACKET_JOB_FILES,
                                                 PACKET_WORK_FILES};

struct host_upload {
    struct ssh_session *session;
    off_t program_left;
    struct file_set job_files;
    struct archive_writer archives[COUNT_OF(archive_kinds)];
    size_t next_archive;
    bool is_prepared;
};

struct ssh_upload {
    struct ssh_pool *pool;
    const struct submission *submission;
    const struct release *release;
    struct host_upload *hosts;
    off_t size, sent;
};

const char *upload_size_text(struct arena *arena, off_t size)
{
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    double amount = (double)size / 1000;
    size_t unit = 0;
    for (; amount >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1000;
    return arena_printf(arena, "%.1f %s", amount, units[unit]);
}

static void plan(struct ssh_upload *upload)
{
    struct ssh_pool *pool = upload->pool;
    const struct file_set *files = &upload->submission->file_set;
    int lacking = 0;
    for (int i = 0; i < pool->count; i++) {
        struct host_upload *host = &upload->hosts[i];
        bool has_release = pool->sessions[i]->facts.has_release;
        struct submission for_host = *upload->submission;
        const char *slots =
            ssh_slots_option(pool->arena, &for_host.job, &pool->config->hosts.items[i]);
        for_host.job.options = strlist_copy(pool->arena, &for_host.job.options);
        if (slots)
            strlist_add(pool->arena, &for_host.job.options, slots);
        *host =
            (struct host_upload){.session = pool->sessions[i],
                                 .program_left = has_release ? 0 : upload->release->program.size,
                                 .job_files = submission_job_files(&for_host),
                                 .archives = {{.files = &upload->release->others},
                                              {.files = &host->job_files},
                                              {.files = files}},
                                 .next_archive = has_release ? 1 : 0};
        upload->size +=
            host->job_files.size + files->size + (has_release ? 0 : upload->release->size);
        lacking += !has_release;
    }
    if (lacking > 0)
        log_info("copying Longboat (%s) to %d host%s",
                 upload_size_text(pool->arena, upload->release->size), lacking, plural(lacking));
    if (files->count > 0)
        log_info("copying %d file%s (%s) to %d host%s", files->count, plural(files->count),
                 upload_size_text(pool->arena, files->size), pool->count, plural(pool->count));
}

/* A shell that takes in the program is silent, and ssh buffers so much that its progress cannot be
 * seen. So only a few at a time share the uplink. Returns how many do now. */
static int boot_hosts(struct ssh_upload *upload)
{
    struct ssh_pool *pool = upload->pool;
    int booting = 0;
    for (int i = 0; i < pool->count; i++)
        booting += pool->sessions[i]->stage == SSH_BOOTING;
    for (int i = 0; i < pool->count; i++) {
        off_t size = upload->hosts[i].program_left;
        if (pool->sessions[i]->stage == SSH_GREETED &&
            (!size || booting < pool->config->parallel)) {
            ssh_session_boot(pool->sessions[i], size);
            booting++;
        }
    }
    return booting;
}

static void send_program(struct ssh_upload *upload, struct host_upload *host)
{
    const struct file_entry *program = &upload->release->program;
    struct pipe_writer *out = subprocess_stdin(host->session->ssh);
    while (host->program_left > 0 && pipe_writer_backlog(out) < MAX_BACKLOG_BYTES) {
        off_t length = host->program_left < CHUNK_BYTES ? host->program_left : CHUNK_BYTES;
        pipe_writer_write(out, program->bytes + program->size - host->program_left, (size_t)length);
        host->program_left -= length;
        upload->sent += length;
    }
}

static bool is_sent(const struct host_upload *host)
{
    return host->next_archive == COUNT_OF(host->archives);
}

static bool send_archives(struct ssh_upload *upload, struct host_upload *host, struct error *error)
{
    struct ssh_session *session = host->session;
    if (session->stage != SSH_OPEN || session->failure || is_sent(host))
        return true;
    struct pipe_writer *out = subprocess_stdin(session->ssh);
    if (!host->is_prepared)
        ssh_session_request(
            session, PACKET_PREPARE,
            json_pack("{so}", "directory", json_text(upload->submission->job.directory)));
    host->is_prepared = true;
    while (!is_sent(host) && pipe_writer_backlog(out) < MAX_BACKLOG_BYTES) {
        struct archive_writer *archive = &host->archives[host->next_archive];
        struct buffer chunk = {0};
        off_t before = archive->written;
        bool ok = archive_write(archive, &chunk, CHUNK_BYTES, error);
        if (ok)
            packet_send(out, archive_kinds[host->next_archive], chunk.data, chunk.length);
        buffer_free(&chunk);
        if (!ok)
            return false;
        upload->sent += archive->written - before;
        host->next_archive += archive->is_done;
    }
    if (is_sent(host))
        ssh_session_request(session, PACKET_UPLOADED, NULL);
    return true;
}

bool ssh_upload(struct ssh_pool *pool, const struct submission *submission,
                const struct release *release, struct error *error)
{
    struct ssh_upload upload = {
        .pool = pool,
        .submission = submission,
        .release = release,
        .hosts = arena_alloc(pool->arena, (size_t)pool->count, sizeof *upload.hosts)};
    plan(&upload);
    for (millis progress_at = clock_now() + PROGRESS_INTERVAL;;) {
        int booting = boot_hosts(&upload), ready = 0, failed = 0;
        for (struct host_upload *host = upload.hosts; host < upload.hosts + pool->count; host++) {
            if (host->session->stage == SSH_BOOTING)
                send_program(&upload, host);
            else if (booting == 0 && !send_archives(&upload, host, error))
                return false;
            ready += is_sent(host) && !host->session->is_awaited;
            failed += host->session->failure != NULL;
        }
        /* After one host has failed, the others get only the time to boot, or to fail likewise. */
        if (ready == pool->count || (failed > 0 && booting == 0))
            return ssh_pool_check(pool, error);
        if (interrupts_pending())
            return fail(error, ERROR_INTERRUPTED, "interrupted");
        if (clock_now() >= progress_at) {
            log_info("copied %s of %s; %d of %d hosts are ready",
                     upload_size_text(pool->arena, upload.sent),
                     upload_size_text(pool->arena, upload.size), ready, pool->count);
            progress_at = clock_now() + PROGRESS_INTERVAL;
        }
        ssh_pool_step(pool, progress_at, true);
    }
}
