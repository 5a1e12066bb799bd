/* The training state's messages, manifests and staged names. The first byte says which the rest is
 * about. The second chooses a member of a sound one, whose value the rest replaces. */
#include "fuzzing.h"

#include "ps/checkpoint/checksum.h"
#include "state/message.h"

#include "state/staging.c" /* NOLINT(bugprone-suspicious-include): its parsers are static */

static const struct snapshot_id sound_id = {.run = 1, .step = 2, .nonce = 3, .fingerprint = 4};

static const char *with_value(struct arena *arena, const char *json, int member, const char *value)
{
    const char *from = strchr(json, ':');
    for (int i = 0; i < member && strchr(from + 1, ':'); i++)
        from = strchr(from + 1, ':');
    return arena_printf(arena, "%.*s:%s%s", (int)(from - json), json, value,
                        from + strcspn(from, ",}"));
}

static void read_message(struct arena *arena, const char *text)
{
    struct state_message message, again;
    if (!state_message_parse(&message, arena, text, strlen(text)))
        return;
    require(message.kind < STATE_KIND_COUNT && message.part.kind < PART_KIND_COUNT &&
            message.offer.result < OFFER_RESULT_COUNT && message.part.index >= 0 &&
            (message.part.index == 0 || message.part.index < message.part.count));
    for (int i = 0; i < message.holdings.count; i++) {
        const struct holding *holding = &message.holdings.items[i];
        require(holding->first_rank + holding->ranks <= holding->world_size &&
                holding->shared_parts <= holding->world_size && holding->node < MAX_STATE_NODES);
    }
    /* A launcher passes messages on. */
    const char *formatted = state_message_format(&message, arena);
    require(state_message_parse(&again, arena, formatted, strlen(formatted)));
    require(text_equal(state_message_format(&again, arena), formatted));
}

static const char *sound_message(struct arena *arena)
{
    struct holding holding = {
        .id = sound_id, .node = 1, .world_size = 4, .shared_parts = 2, .first_rank = 2, .ranks = 2};
    return state_message_format(
        &(struct state_message){.kind = STATE_PLAN,
                                .source = 1,
                                .text = "a",
                                .id = sound_id,
                                .part = {PART_RANK, 1, 2},
                                .offer = {OFFER_SEALED, sound_id, 3},
                                .holdings = {.items = &holding, .count = 1},
                                .addresses = {.items = (const char *[]){"b"}, .count = 1},
                                .bytes = {1, 2},
                                .slots = {1, 2},
                                .keep = 1},
        arena);
}

static void read_manifest(struct arena *arena, int member, const char *value)
{
    struct saved_file files[] = {{"save-00000001-abcdef/shared-0-of-1.safetensors"},
                                 {"save-00000001-abcdef/rank-0-of-1.safetensors"}};
    struct manifest manifest = {
        .number = 1,
        .origin = ORIGIN_AUTOMATIC,
        .snapshot = {.id = sound_id, .shared_parts = 1, .world_size = 1, .files = files}};
    const char *head = with_value(arena, manifest_format(&manifest, arena), member, value);
    const char *seal = strstr(head, "\"seal\"");
    char *bare = arena_strdup(arena, head);
    size_t length = 0;
    for (const char *at = head; seal && at < seal; at++)
        if (!strchr(" \t\r\n", *at))
            bare[length++] = *at;
    const char *text = arena_printf(arena, "%.*s\"seal\":\"%016" PRIx64 "\"}",
                                    seal ? (int)(seal - head) : 0, head, XXH3_64bits(bare, length));
    struct error error;
    if (manifest_parse(&manifest, arena, text, "NAME", &error) != MANIFEST_GOOD)
        return;
    const struct saved_snapshot *snapshot = &manifest.snapshot;
    require(!snapshot->world_size || (snapshot->shared_parts > 0 && snapshot->id.run > 0));
    for (int i = 0; i < snapshot->shared_parts + snapshot->world_size; i++) {
        const char *name = snapshot->files[i].name;
        require(text_starts(name, "save-") && strchr(name, '/') == strrchr(name, '/'));
    }
    require(manifest_parse(&manifest, arena, manifest_format(&manifest, arena), "NAME", &error) ==
            MANIFEST_GOOD);
}

static void read_names(struct arena *arena, const char *text)
{
    struct staged_part staged, again;
    struct snapshot_id id, id_again;
    if (parse_staging_name(arena_printf(arena, STAGING_PREFIX "%s", text), &id))
        require(parse_staging_name(staging_path(arena, "", id) + 1, &id_again) &&
                snapshot_equal(id, id_again));
    if (!parse_part_name(arena_printf(arena, "part-%s", text), sound_id, &staged))
        return;
    require(staged.part.kind < PART_KIND_COUNT && staged.part.index >= 0 &&
            staged.part.index < staged.part.count);
    require(parse_part_name(part_file_name(arena, staged.part, staged.offer, staged.checksum),
                            sound_id, &again));
    require(part_equal(staged.part, again.part) && staged.checksum == again.checksum &&
            snapshot_equal(staged.offer.id, again.offer.id));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    if (size < 2)
        return 0;
    const char *text = as_text(&arena, data + 2, size - 2);
    if (data[0] % 4 == 0)
        read_message(&arena, text);
    else if (data[0] % 4 == 1)
        read_message(&arena, with_value(&arena, sound_message(&arena), data[1] % 48, text));
    else if (data[0] % 4 == 2)
        read_manifest(&arena, data[1] % 24, text);
    else
        read_names(&arena, text);
    arena_free(&arena);
    return 0;
}
