/* Requests from the network for a node's logs, and the file with a rotating log's offsets. */
#include "fuzzing.h"

#include "base/files.h"
#include "job/query.h"
#include "observe/log_segments.h"
#include "supervise/output/log_index.h"

static char dir[] = "/tmp/longboat-fuzz-XXXXXX";

static void remove_dir(void)
{
    dir_remove(dir);
}

/* With a log that is empty, one that is plain, and one that has been rotated. */
static struct log_index *open_index(void)
{
    static const char output[100000];
    static const struct job_spec spec = {.name = "a", .temp_dir = "", .workers = MAX_WORKERS};
    static const struct job_dirs dirs = {.logs = dir, .own = dir};
    require(mkdtemp(dir) && atexit(remove_dir) == 0);
    struct file_queue *queue = file_queue_open(
        uv_default_loop(), (struct file_queue_options){.limits = file_queue_defaults});
    struct log_index *index = log_index_new(uv_default_loop(), &spec, &dirs, queue, queue);
    struct arena arena = {0};
    for (int rank = 0; rank < 3; rank++) {
        const char *path = rank == 1 ? arena_printf(&arena, "%s/plain", dir) : NULL;
        struct logfile *log =
            log_index_open(index, (struct log_request){.rank = rank, .path = path});
        logfile_write(log, output, rank > 0 ? sizeof output : 0);
        logfile_close(log);
    }
    arena_free(&arena);
    return index;
}

static void check_response(void *has_response, json_t *response)
{
    require(response && json_dumpb(response, NULL, 0, JSON_COMPACT) < MAX_QUERY_REPLY_BYTES);
    json_decref(response);
    *(bool *)has_response = true;
}

static void read_with_offsets(struct arena *arena, const char *offsets)
{
    const char *path = arena_printf(arena, "%s/missing", dir);
    require(file_write(arena_printf(arena, "%s.offsets", path), offsets, true, 0600));
    char bytes[16];
    int64_t offset = 0;
    struct log_range range = {.path = path, .size = log_end_offset(path)};
    require(log_range_read(&range, &offset, bytes, sizeof bytes) == 0);
    require(range.size < 0 || (offset > 0 && offset <= range.size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct log_index *index;
    if (!index)
        index = open_index();
    /* Chance would rarely spell a request, so the input also fills in one of each kind. */
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    const char *requests[] = {text, arena_printf(&arena, "{\"list\":{\"a\":%s}}", text),
                              arena_printf(&arena, "{\"read\":{\"a\":[[%s]]}}", text)};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        json_t *request = json_loads(requests[i], 0, NULL);
        bool has_response = false;
        log_index_query(index, request, check_response, &has_response);
        while (!has_response)
            uv_run(uv_default_loop(), UV_RUN_ONCE);
        json_decref(request);
    }
    read_with_offsets(&arena, text);
    arena_free(&arena);
    return 0;
}
