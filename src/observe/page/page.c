#include "observe/page/page.h"

#include "base/array.h"
#include "base/text.h"
#include "observe/failure_report.h"
#include "observe/page/html.h"
#include "observe/page/style.h"
#include "observe/page/timeline.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum {
    /* With more, only the last is expanded, and tallies sum them up. */
    MAX_EXPANDED_FAILURES = 8,
    MAX_TALLY_ROWS = 5,
};

/* The headline. */

static void add_key_figure(const struct html_page *page, const char *id, const char *class,
                           const char *title, const char *value, const char *note)
{
    html_printf(
        page, "<div id=\"%s\" class=\"%s\"><dt>%s</dt><dd><b>%s</b><small>%s</small></dd></div>\n",
        id, class, title, value, note);
}

static void add_outcome(const struct html_page *page)
{
    static const struct {
        const char *outcome, *title, *class;
    } labels[] = {
        {"succeeded", "Succeeded", "good"},
        {"signalled", "Stopped", "plain"},
        {"failed", "Failed", "bad"},
        {"fatal_status", "Failed", "bad"},
        {"start_failed", "Could not start", "bad"},
        {"unkillable", "Unkillable worker", "bad"},
        {"refused", "Refused", "bad"},
        {"timed_out", "Timed out", "bad"},
        {"port_blocked", "Port blocked", "bad"},
        {"unhealthy", "Unhealthy", "bad"},
    };
    const struct job_history *history = page->history;
    if (!history->outcome) {
        add_key_figure(page, "outcome", history->is_running ? "live" : "plain", "Outcome",
                       history->is_running ? "Running" : "No end on record", "");
        return;
    }
    const char *title = html_text(page, history->outcome), *class = "plain";
    for (size_t i = 0; i < COUNT_OF(labels); i++)
        if (text_equal(labels[i].outcome, history->outcome)) {
            title = labels[i].title;
            class = labels[i].class;
        }
    add_key_figure(page, "outcome", class, "Outcome", title,
                   arena_printf(page->arena, "exit status %d", history->status));
}

static void add_restart_count(const struct html_page *page)
{
    static const char *const nouns[GENERATION_END_COUNT] = {
        [GENERATION_FAILED] = "failure",
        [GENERATION_HUNG] = "hang",
        [GENERATION_MEMBERSHIP_CHANGED] = "node&nbsp;change",
        [GENERATION_RESTART_REQUESTED] = "request",
    };
    int restarts = page->history->generation_count ? page->history->generation_count - 1 : 0;
    int counts[GENERATION_END_COUNT] = {0};
    for (int i = 0; i < restarts; i++)
        counts[page->history->generations[i].ending]++;
    struct buffer causes = {0};
    for (int ending = 0; ending < GENERATION_END_COUNT; ending++)
        if (nouns[ending] && counts[ending])
            buffer_printf(&causes, "%s%d&nbsp;%s%s", causes.length ? ", " : "", counts[ending],
                          nouns[ending], plural(counts[ending]));
    add_key_figure(page, "restarts", "", "Restarts", arena_printf(page->arena, "%d", restarts),
                   buffer_finish(&causes, page->arena));
}

static void add_recovery_time(const struct html_page *page)
{
    /* Only a heartbeat shows that training has gone on. */
    static const char *const titles[SIGN_COUNT] = {
        [SIGN_NONE] = "Typical recovery",
        [SIGN_HEARTBEAT] = "Typical recovery",
        [SIGN_OUTPUT] = "Restart to first output",
        [SIGN_START] = "Typical restart",
    };
    const struct job_history *history = page->history;
    const char *title = titles[history->recovery_until];
    if (isnan(history->typical_recovery)) {
        add_key_figure(page, "recovery", "", title, "&ndash;", "");
        return;
    }
    double longest = 0;
    for (int i = 0; i < history->generation_count; i++)
        longest = fmax(longest, history->generations[i].recovery);
    add_key_figure(page, "recovery", "", title, html_duration(page, history->typical_recovery),
                   arena_printf(page->arena, "longest %s", html_duration(page, longest)));
}

static void add_notices(const struct html_page *page)
{
    const struct job_history *history = page->history;
    bool is_damaged = false;
    for (int i = 0; i < history->launcher_count; i++)
        is_damaged |= history->launchers[i].damaged_lines > 0;
    if (history->error)
        html_printf(page, "<p class=\"notice bad\">%s</p>\n", html_text(page, history->error));
    if (history->is_running)
        html_printf(page,
                    "<p class=\"notice\">The job was still running when this was written.</p>\n");
    else if (!history->outcome)
        html_printf(page, "<p class=\"notice\">The events stop before the job ends: its launcher "
                          "was killed, or still runs on another machine.</p>\n");
    if (!history->is_complete)
        html_printf(page,
                    "<p class=\"notice\">Some nodes' events were not at hand, so this is the job "
                    "as %d launcher%s saw it.</p>\n",
                    history->launcher_count, plural(history->launcher_count));
    if (is_damaged)
        html_printf(page,
                    "<p class=\"notice\">Damaged lines among the events were passed over.</p>\n");
}

static void add_headline(const struct html_page *page)
{
    const struct job_history *history = page->history;
    const struct launcher_record *first = &history->launchers[0];
    int nodes = 0;
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].nodes > nodes)
            nodes = history->generations[i].nodes;
    html_printf(page,
                "<header>\n<p class=\"brand\">Longboat report</p>\n<h1>%s</h1>\n"
                "<ul class=\"about\"><li>%s</li><li>job id %s</li><li>%s</li>",
                html_text(page, first->script), html_text(page, first->name),
                html_text(page, first->job_id), html_text(page, first->dialect));
    if (nodes > 0)
        html_printf(page, "<li>%d node%s</li>", nodes, plural(nodes));
    html_printf(page, "<li>started %s</li></ul>\n</header>\n<dl class=\"figures\">\n",
                html_date(page, history->start, "%Y-%m-%d %H:%M:%S %Z"));
    add_outcome(page);
    add_key_figure(page, "wall", "", "Wall time", html_duration(page, page->wall),
                   arena_printf(page->arena, "%s %s", history->is_running ? "as of" : "until",
                                html_time(page, history->end)));
    add_key_figure(page, "share", "", "Spent training",
                   html_share(page, history->seconds[TIME_TRAINING]),
                   html_duration(page, history->seconds[TIME_TRAINING]));
    add_restart_count(page);
    add_recovery_time(page);
    html_printf(page, "</dl>\n");
    add_notices(page);
}

static void add_time_uses(const struct html_page *page)
{
    if (page->wall <= 0)
        return;
    html_printf(page,
                "<section id=\"time\">\n<h2>Where the time went</h2>\n<table class=\"card\">\n");
    for (enum time_use use = 0; use < TIME_USE_COUNT; use++) {
        double seconds = page->history->seconds[use];
        if (seconds > 0 || use == TIME_TRAINING)
            html_printf(page,
                        "<tr><th>%s <small>%s</small></th><td class=\"meter\"><i class=\"%s\" "
                        "style=\"width:%.2f%%\"></i></td><td class=\"number\">%s</td>"
                        "<td class=\"number\">%s</td></tr>\n",
                        time_use_labels[use].title, time_use_labels[use].meaning,
                        time_use_names[use], 100 * seconds / page->wall,
                        html_duration(page, seconds), html_share(page, seconds));
    }
    html_printf(page, "</table>\n</section>\n");
}

/* The failures. */

struct tally_row {
    const char *name;
    int count;
};

static const char *failure_host(const struct html_page *page, const struct failure *failure)
{
    return html_text(page, failure->cause.worker.host);
}

/* An exception's type without its message, or else the reason. */
static const char *failure_type(const struct html_page *page, const struct failure *failure)
{
    const char *exception = failure->cause.exception ? failure->cause.exception : "";
    size_t length = strcspn(exception, ": \n");
    if (length > 0 && length < 80)
        return html_escape(page, arena_strndup(page->arena, exception, length));
    if (failure->cause.reason == REASON_EXIT)
        return arena_printf(page->arena, "status %d", failure->status);
    char *reason = arena_strdup(page->arena, failure_reason_name(failure->cause.reason));
    for (char *at = reason; (at = strchr(at, '_'));)
        *at = ' ';
    return reason;
}

static int compare_tally_rows(const void *left, const void *right)
{
    const struct tally_row *a = left, *b = right;
    return COMPARE(a->count, b->count);
}

static void add_tally(const struct html_page *page, const char *title,
                      const char *(*name_of)(const struct html_page *, const struct failure *))
{
    const struct job_history *history = page->history;
    struct tally_row *rows =
        arena_alloc(page->arena, (size_t)history->generation_count, sizeof *rows);
    int count = 0;
    for (int i = 0; i < history->generation_count; i++) {
        if (!history->generations[i].failure)
            continue;
        const char *name = name_of(page, history->generations[i].failure);
        int row = 0;
        while (row < count && !text_equal(rows[row].name, name))
            row++;
        if (row == count)
            rows[count++].name = name;
        rows[row].count++;
    }
    array_sort(rows, count, sizeof *rows, compare_tally_rows);
    html_printf(page,
                "<table class=\"card\"><tr><th>%s</th><th class=\"number\">Failures</th></tr>\n",
                title);
    for (int row = count - 1; row >= 0 && row >= count - MAX_TALLY_ROWS; row--)
        html_printf(page, "<tr><td class=\"words\">%s</td><td class=\"number\">%d</td></tr>\n",
                    rows[row].name, rows[row].count);
    if (count > MAX_TALLY_ROWS)
        html_printf(page, "<tr><td colspan=\"2\"><small>and %d more</small></td></tr>\n",
                    count - MAX_TALLY_ROWS);
    html_printf(page, "</table>\n");
}

static void add_failure(const struct html_page *page, int index, bool is_expanded)
{
    static const char *const recovered[SIGN_COUNT] = {[SIGN_HEARTBEAT] = "training again",
                                                      [SIGN_OUTPUT] = "first output",
                                                      [SIGN_START] = "started again"};
    const struct generation_record *generation = &page->history->generations[index];
    html_printf(page,
                "<details id=\"failure-%d\" class=\"card failure %s\"%s><summary><b>%s</b>"
                "<small>%s &middot; generation %d &middot; %s",
                index, generation_end_names[generation->ending], is_expanded ? " open" : "",
                html_text(page, generation->cause), html_time(page, generation->stopped),
                generation->number, failure_host(page, generation->failure));
    if (generation->step != NO_STEP)
        html_printf(page, " &middot; step %lld", (long long)generation->step);
    if (generation->failed_section)
        html_printf(page, " &middot; in section %s", html_text(page, generation->failed_section));
    if (generation->recovery_until != SIGN_NONE)
        html_printf(page, " &middot; %s after %s", recovered[generation->recovery_until],
                    html_duration(page, generation->recovery));
    /* The report's first line is the cause again. */
    const char *newline = strchr(failure_report(page->arena, generation->failure), '\n');
    html_printf(page, "</small></summary><pre>%s</pre></details>\n",
                html_escape(page, newline ? newline + 1 : ""));
}

static void add_failures(const struct html_page *page)
{
    const struct job_history *history = page->history;
    int count = 0, last = -1;
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].failure) {
            count++;
            last = i;
        }
    bool are_many = count > MAX_EXPANDED_FAILURES;
    html_printf(page, "<section id=\"failures\">\n<h2>Failures <small>%d</small></h2>\n", count);
    if (count == 0)
        html_printf(page, "<p class=\"card empty\">No failure is on record.</p>\n");
    if (are_many) {
        html_printf(page, "<div class=\"tallies\">\n");
        add_tally(page, "Commonest causes", failure_type);
        add_tally(page, "Commonest hosts", failure_host);
        html_printf(page, "</div>\n");
    }
    html_printf(page, "<div class=\"%s\">\n", are_many ? "long" : "");
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].failure)
            add_failure(page, i, i == last || !are_many);
    html_printf(page, "</div>\n</section>\n");
}

/* The tables. */

static void add_time_cell(const struct html_page *page, double time)
{
    html_printf(page, "<td>%s <small>+%s</small></td>", html_time(page, time),
                html_duration(page, fmax(time - page->history->start, 0)));
}

static void add_text_cell(const struct html_page *page, const char *text)
{
    html_printf(page, "<td class=\"words\">%s</td>", html_text(page, text));
}

static void add_number_cell(const struct html_page *page, int64_t number)
{
    html_printf(page, "<td class=\"number\">%lld</td>", (long long)number);
}

static void add_duration_cell(const struct html_page *page, double seconds)
{
    html_printf(page, "<td class=\"number\">%s</td>",
                isnan(seconds) ? "" : html_duration(page, seconds));
}

static void add_change_row(const struct html_page *page, int row)
{
    const struct incident *change =
        &page->history->incidents[INCIDENT_MEMBERSHIP_CHANGE].items[row];
    add_time_cell(page, change->time);
    add_text_cell(page, change->text);
}

static void add_server_restart_row(const struct html_page *page, int row)
{
    const struct incident *restart = &page->history->incidents[INCIDENT_SERVER_RESTART].items[row];
    add_time_cell(page, restart->time);
    add_number_cell(page, restart->subject);
    add_text_cell(page, restart->text ? restart->text : "empty tables");
    add_duration_cell(page, restart->seconds);
}

static void add_straggler_row(const struct html_page *page, int row)
{
    const struct incident *straggler = &page->history->incidents[INCIDENT_STRAGGLER].items[row];
    add_time_cell(page, straggler->time);
    add_number_cell(page, straggler->subject);
    add_text_cell(page, straggler->text);
}

static void add_hang_warning_row(const struct html_page *page, int row)
{
    const struct incident *warning = &page->history->incidents[INCIDENT_HANG_WARNING].items[row];
    add_time_cell(page, warning->time);
    add_duration_cell(page, warning->seconds);
    add_text_cell(page, warning->text);
}

static void add_section_row(const struct html_page *page, int row)
{
    const struct timed_section *section = &page->history->sections.items[row];
    add_text_cell(page, section->name);
    add_number_cell(page, section->count);
    add_duration_cell(page, section->seconds);
    add_duration_cell(page, section->longest);
}

static const char *why_cold(const struct generation_record *generation)
{
    for (int i = 0; i < generation->attempt_count; i++)
        for (int j = 0; j < generation->attempts[i].worker_count; j++)
            if (generation->attempts[i].workers[j].why_cold)
                return generation->attempts[i].workers[j].why_cold;
    return "";
}

static void add_generation_row(const struct html_page *page, int row)
{
    const struct generation_record *generation = &page->history->generations[row];
    add_number_cell(page, generation->number);
    add_time_cell(page, generation->start);
    add_number_cell(page, generation->nodes);
    if (generation->cold)
        html_printf(page, "<td class=\"words\">%d warm, %d cold <small>%s</small></td>",
                    generation->warm, generation->cold, html_text(page, why_cold(generation)));
    else
        html_printf(page, "<td>%s</td>", generation->warm ? "warm" : "cold");
    add_duration_cell(page, generation->trained);
    if (generation->step == NO_STEP)
        html_printf(page, "<td></td>");
    else
        add_number_cell(page, generation->step);
    add_text_cell(page,
                  generation->ending == GENERATION_RUNNING ? "still running" : generation->cause);
}

static void add_launcher_row(const struct html_page *page, int row)
{
    const struct launcher_record *launcher = &page->history->launchers[row];
    html_printf(page, "<td class=\"words\">%s <small>pid %d</small></td>",
                html_text(page, launcher->host), launcher->pid);
    add_time_cell(page, launcher->start);
    html_printf(page, "<td class=\"words\">");
    if (launcher->outcome)
        html_printf(page, "%s, status %d", html_text(page, launcher->outcome), launcher->status);
    else
        html_printf(page, "%s", launcher->is_running ? "still running" : "no end on record");
    if (launcher->why_set_aside)
        html_printf(page, "; set aside: %s", html_text(page, launcher->why_set_aside));
    if (launcher->clock_offset != 0)
        html_printf(page, " <small>clock taken as %s %s</small>",
                    html_duration(page, fabs(launcher->clock_offset)),
                    launcher->clock_offset > 0 ? "behind" : "ahead");
    html_printf(page, "</td>");
    add_text_cell(page, launcher->log_dir);
}

/* The timeline links to rows by `id` and index. */
static void add_table(const struct html_page *page, const char *id, const char *title,
                      const char *headings, int rows,
                      void (*add_row)(const struct html_page *page, int row))
{
    if (rows == 0)
        return;
    html_printf(page,
                "<section id=\"%s\">\n<h2>%s <small>%d</small></h2>\n<div class=\"card long\">"
                "<table>\n<thead><tr>%s</tr></thead>\n<tbody>\n",
                id, title, rows, headings);
    for (int row = 0; row < rows; row++) {
        html_printf(page, "<tr id=\"%s-%d\">", id, row);
        add_row(page, row);
        html_printf(page, "</tr>\n");
    }
    html_printf(page, "</tbody>\n</table></div>\n</section>\n");
}

#define TEXT(title) "<th>" title "</th>"
#define NUMBER(title) "<th class=\"number\">" title "</th>"

static void add_tables(const struct html_page *page)
{
    const struct job_history *history = page->history;
    add_table(page, "changes", "Membership changes", TEXT("When") TEXT("What"),
              history->incidents[INCIDENT_MEMBERSHIP_CHANGE].count, add_change_row);
    add_table(page, "server_restarts", "Servers restarted alone",
              TEXT("When") NUMBER("Server") TEXT("From") NUMBER("Updates lost"),
              history->incidents[INCIDENT_SERVER_RESTART].count, add_server_restart_row);
    add_table(page, "late_ranks", "Late ranks", TEXT("When") NUMBER("Rank") TEXT("What"),
              history->incidents[INCIDENT_STRAGGLER].count, add_straggler_row);
    add_table(page, "hang_warnings", "Hang warnings",
              TEXT("When") NUMBER("No progress for") TEXT("Stacks"),
              history->incidents[INCIDENT_HANG_WARNING].count, add_hang_warning_row);
    add_table(page, "sections", "Sections",
              TEXT("Name") NUMBER("Times") NUMBER("In all") NUMBER("Longest"),
              history->sections.count, add_section_row);
    add_table(page, "generations", "Generations",
              NUMBER("#") TEXT("Started") NUMBER("Nodes") TEXT("Start") NUMBER("Trained")
                  NUMBER("Last step") TEXT("How it ended"),
              history->generation_count, add_generation_row);
    add_table(page, "launchers", "Launchers",
              TEXT("Host") TEXT("Started") TEXT("How it ended") TEXT("Logs"),
              history->launcher_count, add_launcher_row);
}

void page_write(struct buffer *html, const struct job_history *history)
{
    struct arena arena = {0};
    const struct html_page *page = &(struct html_page){
        .html = html, .arena = &arena, .history = history, .wall = history->end - history->start};
    tzset();
    /* The policy is a second guard behind escaping, and the empty icon saves a request for one. */
    html_printf(
        page,
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" "
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "<link rel=\"icon\" href=\"data:,\">\n"
        "<title>%s: Longboat report</title>\n<style>\n%s</style>\n</head>\n<body>\n<main>\n",
        html_text(page, history->launchers[0].script), PAGE_STYLE);
    add_headline(page);
    timeline_write(page);
    add_time_uses(page);
    add_failures(page);
    add_tables(page);
    html_printf(page, "<footer>Written by Longboat %s. Times are in %s.</footer>\n",
                LONGBOAT_VERSION, html_date(page, history->start, "%Z"));
    html_printf(page, "</main>\n</body>\n</html>\n");
    arena_free(&arena);
}
