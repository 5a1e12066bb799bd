#include "submit/ssh/boot.h"

#include "base/text.h"
#include "submit/ssh/layout.h"

#include <stdlib.h>
#include <string.h>

#define GREETING "longboat-greets:"
#define GLIBC "glibc 2."

enum {
    GREETING_FIELDS = 4
};

/* The braces make the shell read all of it before it runs any, so that what follows on its input is
 * left for `read` and `head`. It writes nothing to disk until it is told to. */
static const char script[] =
    "case $lb_root in /*) ;; *) lb_root=$HOME/$lb_root ;; esac\n"
    "lb_copy=$lb_root/" RELEASES_DIR "/$lb_release lb_has=yes lb_made=no\n"
    "[ -x \"$lb_copy/" RELEASE_PROGRAM "\" ] || lb_has=no\n"
    "echo \"" GREETING "$(uname -s):$(uname -m):$(getconf GNU_LIBC_VERSION 2>/dev/null):$lb_has\"\n"
    "read -r lb_node lb_size || exit\n"
    "if [ \"$lb_size\" != " BOOT_GO " ]; then\n"
    "  [ -d \"$lb_root\" ] || lb_made=yes\n"
    "  lb_copy=$lb_copy.$lb_id.$lb_node\n"
    "  lb_program=$lb_copy/" RELEASE_PROGRAM "\n"
    "  trap '' PIPE\n"
    "  if ! { (umask 077 && mkdir -p \"$lb_copy/" RELEASE_BIN
    "\") && head -c \"$lb_size\" >\"$lb_program\" &&\n"
    "    [ $(wc -c <\"$lb_program\") = \"$lb_size\" ] && chmod 700 \"$lb_program\" &&\n"
    "    \"$lb_program\" --version >/dev/null; }; then\n"
    "    rm -rf \"$lb_copy\"\n"
    "    rmdir \"$lb_root/" RELEASES_DIR "\" 2>/dev/null\n"
    "    [ $lb_made = no ] || rmdir \"$lb_root\" 2>/dev/null\n"
    "    exit 125\n"
    "  fi\n"
    "  trap - PIPE\n"
    "fi\n"
    "exec \"$lb_copy/" RELEASE_PROGRAM
    "\" ssh-host \"$lb_root\" \"$lb_release\" \"$lb_id\" $lb_node $lb_patience $lb_made\n";

const char *boot_script(struct arena *arena, const struct site *site)
{
    return arena_printf(arena, "{\nlb_root=%s lb_release=%s lb_id=%s lb_patience=%lld\n%s}\n",
                        text_shell_quote(arena, site->dir), text_shell_quote(arena, site->release),
                        text_shell_quote(arena, site->id), (long long)site->link_timeout, script);
}

size_t boot_read_greeting(struct arena *arena, const char *bytes, size_t length,
                          struct host_facts *facts)
{
    const char *start = length ? memmem(bytes, length, GREETING, strlen(GREETING)) : NULL;
    const char *end = start ? memchr(start, '\n', length - (size_t)(start - bytes)) : NULL;
    if (!end)
        return 0;
    start += strlen(GREETING);
    char *rest = arena_strndup(arena, start, (size_t)(end - start));
    const char *fields[GREETING_FIELDS];
    for (int i = 0; i < GREETING_FIELDS; i++)
        fields[i] = rest ? text_trim(strsep(&rest, ":")) : "";
    *facts = (struct host_facts){fields[0], fields[1], fields[2], text_equal(fields[3], "yes")};
    return (size_t)(end + 1 - bytes);
}

const char *boot_objection(struct arena *arena, const struct host_facts *facts, const char *machine,
                           int glibc)
{
    if (!text_equal(facts->system, "Linux") || !text_equal(facts->machine, machine))
        return arena_printf(arena,
                            "it is %.40s on %.40s, and this Longboat is for Linux on %s; submit "
                            "from a machine of its kind",
                            facts->system, facts->machine, machine);
    bool has_glibc = text_starts(facts->libc, GLIBC);
    if (!glibc || (has_glibc && strtol(facts->libc + strlen(GLIBC), NULL, 10) >= glibc))
        return NULL;
    return arena_printf(arena,
                        "it has %.40s, and this Longboat needs " GLIBC "%d; submit with one that "
                        "was built on a system like it",
                        has_glibc ? facts->libc : "no glibc", glibc);
}
