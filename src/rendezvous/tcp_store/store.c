#include "rendezvous/tcp_store/store.h"

#include "base/buffer.h"

#include <inttypes.h>
#include <search.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    MAGIC_NUMBER = 0x3C85F7CE,
    MAX_KEYS_IN_REQUEST = 1 << 17, /* as in PyTorch's server */
    /* Before 2.2 there was no VALIDATE, and a connection began with an operation up to this. */
    LAST_OLD_OPERATION = 11,
    TLS_HANDSHAKE = 0x16,
    MAX_NUMBER_BYTES = 32,
    /* What is counted for malloc's header, and for a tree node or an entry in a list of replies. */
    ALLOCATION_OVERHEAD = 64,
    /* Above all that a request allocates for each of its strings, apart from their bytes. */
    STRING_OVERHEAD = 384,
};

/* The one-byte replies. */
enum {
    KEYS_READY = 0,
    KEYS_NOT_READY = 1,
    WAIT_ENDED = 0,
    WAIT_CANCELLED = 1,
};

struct tcp_store_span {
    const char *data;
    size_t length;
};

/* Bytes as they are sent. A value is kept with its length in front, and replies share it, so that
 * a thousand readers of a large value cost no copy. */
struct tcp_store_blob {
    size_t references;
    size_t length;
    STAILQ_ENTRY(tcp_store_blob) in_queue;
    char data[];
};

/* A client's wait for one key. */
struct tcp_store_waiter {
    struct tcp_store_client *client;
    struct tcp_store_entry *entry; /* NULL once the key has come */
    TAILQ_ENTRY(tcp_store_waiter) in_entry;
};

/* Exists while its key has a value, a queue or a waiter. */
struct tcp_store_entry {
    struct tcp_store_span key; /* first, so that a span can stand for an entry in a search */
    struct tcp_store_blob *value;
    STAILQ_HEAD(, tcp_store_blob) queue;
    int64_t queue_length;
    TAILQ_HEAD(, tcp_store_waiter) waiters;
    TAILQ_ENTRY(tcp_store_entry) in_store;
    char key_data[];
};

struct tcp_store_client {
    struct tcp_store *store;
    void *owner;
    bool is_validated;
    struct buffer request; /* the start of one */
    size_t request_needs;  /* bytes, before it is worth parsing again */

    struct tcp_store_waiter *waiters;
    size_t waiter_count;
    size_t missing_keys;

    struct buffer replies; /* of pointers to blobs */
    size_t first_reply;
    size_t sent_of_first;
    bool has_new_replies;
    TAILQ_ENTRY(tcp_store_client) in_new_replies;
};

struct tcp_store {
    size_t memory, memory_limit;
    void *tree;
    TAILQ_HEAD(, tcp_store_entry) entries;
    int64_t value_count;
    size_t key_bytes; /* of the keys that have a value */
    TAILQ_HEAD(, tcp_store_client) with_new_replies;
};

/* A whole request, which is read from the front. */
struct tcp_store_request {
    struct tcp_store *store;
    struct tcp_store_client *client;
    const char *next;
    size_t count; /* of its keys */
    enum tcp_store_error error;
};

static void *allocate(struct tcp_store *store, size_t size)
{
    store->memory += size + ALLOCATION_OVERHEAD;
    return xrealloc(NULL, size);
}

static void release(struct tcp_store *store, void *memory, size_t size)
{
    store->memory -= size + ALLOCATION_OVERHEAD;
    free(memory);
}

static bool has_room(const struct tcp_store *store, size_t size, bool is_data)
{
    return store->memory + size <= store->memory_limit - (is_data ? store->memory_limit / 8 : 0);
}

static struct tcp_store_blob *blob_new(struct tcp_store *store, size_t length)
{
    struct tcp_store_blob *blob = allocate(store, sizeof *blob + length);
    blob->references = 1;
    blob->length = length;
    return blob;
}

static void blob_release(struct tcp_store *store, struct tcp_store_blob *blob)
{
    if (blob && --blob->references == 0)
        release(store, blob, sizeof *blob + blob->length);
}

static char *put_string(char *to, struct tcp_store_span string)
{
    to = mempcpy(to, &(uint64_t){string.length}, sizeof(uint64_t));
    return mempcpy(to, string.data, string.length);
}

static struct tcp_store_blob *value_new(struct tcp_store *store, struct tcp_store_span bytes)
{
    struct tcp_store_blob *value = blob_new(store, sizeof(uint64_t) + bytes.length);
    put_string(value->data, bytes);
    return value;
}

static struct tcp_store_span value_bytes(const struct tcp_store_blob *value)
{
    return (struct tcp_store_span){.data = value->data + sizeof(uint64_t),
                                   .length = value->length - sizeof(uint64_t)};
}

static int compare_spans(const void *a, const void *b)
{
    const struct tcp_store_span *left = a;
    const struct tcp_store_span *right = b;
    if (left->length != right->length)
        return left->length < right->length ? -1 : 1;
    return memcmp(left->data, right->data, left->length);
}

static struct tcp_store_entry *entry_find(const struct tcp_store *store, struct tcp_store_span key)
{
    struct tcp_store_entry **found = tfind(&key, &store->tree, compare_spans);
    return found ? *found : NULL;
}

static struct tcp_store_entry *entry_find_or_add(struct tcp_store *store, struct tcp_store_span key)
{
    struct tcp_store_entry *entry = entry_find(store, key);
    if (entry)
        return entry;
    entry = allocate(store, sizeof *entry + key.length);
    *entry = (struct tcp_store_entry){.key = {.data = entry->key_data, .length = key.length}};
    memcpy(entry->key_data, key.data, key.length);
    STAILQ_INIT(&entry->queue);
    TAILQ_INIT(&entry->waiters);
    TAILQ_INSERT_TAIL(&store->entries, entry, in_store);
    if (!tsearch(entry, &store->tree, compare_spans))
        abort(); /* as any allocation does that fails */
    return entry;
}

static bool entry_is_present(const struct tcp_store_entry *entry)
{
    return entry && (entry->value || entry->queue_length > 0);
}

static void entry_remove_if_unused(struct tcp_store *store, struct tcp_store_entry *entry)
{
    if (entry_is_present(entry) || !TAILQ_EMPTY(&entry->waiters))
        return;
    tdelete(entry, &store->tree, compare_spans);
    TAILQ_REMOVE(&store->entries, entry, in_store);
    release(store, entry, sizeof *entry + entry->key.length);
}

/* Takes over the reference to `value`, which may be NULL. */
static void entry_set(struct tcp_store *store, struct tcp_store_entry *entry,
                      struct tcp_store_blob *value)
{
    int change = (value != NULL) - (entry->value != NULL);
    store->value_count += change;
    store->key_bytes += (size_t)change * entry->key.length;
    blob_release(store, entry->value);
    entry->value = value;
}

static struct tcp_store_blob *entry_pop(struct tcp_store_entry *entry)
{
    struct tcp_store_blob *value = STAILQ_FIRST(&entry->queue);
    STAILQ_REMOVE_HEAD(&entry->queue, in_queue);
    entry->queue_length--;
    return value;
}

/* Takes over the reference to `blob`. */
static void reply(struct tcp_store_client *client, struct tcp_store_blob *blob)
{
    buffer_append(&client->replies, (const void *)&blob, sizeof(struct tcp_store_blob *));
    client->store->memory += 2 * sizeof(struct tcp_store_blob *);
    if (!client->has_new_replies)
        TAILQ_INSERT_TAIL(&client->store->with_new_replies, client, in_new_replies);
    client->has_new_replies = true;
}

static void reply_bytes(struct tcp_store_client *client, const void *data, size_t length)
{
    struct tcp_store_blob *blob = blob_new(client->store, length);
    memcpy(blob->data, data, length);
    reply(client, blob);
}

static void reply_byte(struct tcp_store_client *client, uint8_t byte)
{
    reply_bytes(client, &byte, sizeof byte);
}

static void reply_number(struct tcp_store_client *client, int64_t number)
{
    reply_bytes(client, &number, sizeof number);
}

/* A key with no value reads as an empty one. */
static void reply_value(struct tcp_store_client *client, const struct tcp_store_entry *entry)
{
    if (!entry || !entry->value) {
        reply_number(client, 0);
        return;
    }
    entry->value->references++;
    reply(client, entry->value);
}

static void wait_end(struct tcp_store_client *client)
{
    for (size_t i = 0; i < client->waiter_count; i++) {
        struct tcp_store_waiter *waiter = &client->waiters[i];
        if (!waiter->entry)
            continue;
        TAILQ_REMOVE(&waiter->entry->waiters, waiter, in_entry);
        entry_remove_if_unused(client->store, waiter->entry);
    }
    if (client->waiters)
        release(client->store, client->waiters,
                client->waiter_count * sizeof(struct tcp_store_waiter));
    client->waiters = NULL;
    client->waiter_count = client->missing_keys = 0;
}

/* A client has one wait at a time. */
static void wait_begin(struct tcp_store_client *client, size_t keys)
{
    wait_end(client);
    client->waiter_count = keys;
    if (keys == 0)
        return;
    client->waiters = allocate(client->store, keys * sizeof(struct tcp_store_waiter));
    memset(client->waiters, 0, keys * sizeof(struct tcp_store_waiter));
}

static void wait_for(struct tcp_store_client *client, struct tcp_store_entry *entry)
{
    struct tcp_store_waiter *waiter = &client->waiters[client->missing_keys++];
    *waiter = (struct tcp_store_waiter){.client = client, .entry = entry};
    TAILQ_INSERT_TAIL(&entry->waiters, waiter, in_entry);
}

/* Tells waiters that the key has come, oldest first, until `max_count` clients have their reply. */
static void wake(struct tcp_store_entry *entry, size_t max_count)
{
    while (max_count > 0 && !TAILQ_EMPTY(&entry->waiters)) {
        struct tcp_store_waiter *waiter = TAILQ_FIRST(&entry->waiters);
        struct tcp_store_client *client = waiter->client;
        TAILQ_REMOVE(&entry->waiters, waiter, in_entry);
        waiter->entry = NULL;
        if (--client->missing_keys > 0)
            continue;
        wait_end(client);
        reply_byte(client, WAIT_ENDED);
        max_count--;
    }
}

static int64_t read_number(struct tcp_store_request *request)
{
    int64_t number;
    memcpy(&number, request->next, sizeof number);
    request->next += sizeof number;
    return number;
}

static struct tcp_store_span read_string(struct tcp_store_request *request)
{
    size_t length = (size_t)read_number(request);
    request->next += length;
    return (struct tcp_store_span){.data = request->next - length, .length = length};
}

static struct tcp_store_entry *read_entry(struct tcp_store_request *request)
{
    return entry_find(request->store, read_string(request));
}

static void run_validate(struct tcp_store_request *request)
{
    request->client->is_validated = memcmp(request->next, &(uint32_t){MAGIC_NUMBER}, 4) == 0;
    if (!request->client->is_validated)
        request->error = TCP_STORE_OTHER_PROTOCOL;
}

static void run_ping(struct tcp_store_request *request)
{
    reply_bytes(request->client, request->next, sizeof(uint32_t));
}

static void run_set(struct tcp_store_request *request)
{
    for (size_t i = 0; i < request->count; i++) {
        struct tcp_store_entry *entry = entry_find_or_add(request->store, read_string(request));
        entry_set(request->store, entry, value_new(request->store, read_string(request)));
        wake(entry, SIZE_MAX);
    }
}

static void run_get(struct tcp_store_request *request)
{
    for (size_t i = 0; i < request->count; i++)
        reply_value(request->client, read_entry(request));
}

static void run_compare_set(struct tcp_store_request *request)
{
    struct tcp_store *store = request->store;
    struct tcp_store_span key = read_string(request);
    struct tcp_store_span expected = read_string(request);
    struct tcp_store_entry *entry = entry_find(store, key);
    bool has_value = entry && entry->value;
    /* PyTorch's server answers so, although the caller cannot tell it from a value. */
    if (!has_value && expected.length > 0) {
        reply(request->client, value_new(store, expected));
        return;
    }
    struct tcp_store_span current = has_value ? value_bytes(entry->value) : expected;
    if (compare_spans(&current, &expected) == 0) {
        entry = entry_find_or_add(store, key);
        entry_set(store, entry, value_new(store, read_string(request)));
        wake(entry, SIZE_MAX);
    }
    reply_value(request->client, entry);
}

/* Counters are stored as decimal text. Returns NULL if the key has some other value. */
static struct tcp_store_entry *add_to(struct tcp_store_request *request, struct tcp_store_span key,
                                      int64_t *number)
{
    struct tcp_store_entry *entry = entry_find_or_add(request->store, key);
    char text[MAX_NUMBER_BYTES] = "";
    if (entry->value) {
        struct tcp_store_span old = value_bytes(entry->value);
        char *end;
        memcpy(text, old.data, old.length < sizeof text ? old.length : sizeof text - 1);
        *number = (int64_t)((uint64_t)*number + (uint64_t)strtoll(text, &end, 10));
        if (end == text) {
            request->error = TCP_STORE_NOT_A_NUMBER;
            return NULL;
        }
    }
    size_t length = (size_t)snprintf(text, sizeof text, "%" PRId64, *number);
    entry_set(request->store, entry,
              value_new(request->store, (struct tcp_store_span){.data = text, .length = length}));
    return entry;
}

static void run_add(struct tcp_store_request *request)
{
    struct tcp_store_span key = read_string(request);
    int64_t number = read_number(request);
    struct tcp_store_entry *entry = add_to(request, key, &number);
    if (!entry)
        return;
    wake(entry, SIZE_MAX);
    reply_number(request->client, number);
}

static void run_barrier(struct tcp_store_request *request)
{
    int64_t arrived = 1;
    struct tcp_store_entry *entry = add_to(request, read_string(request), &arrived);
    if (!entry)
        return;
    wait_begin(request->client, 1);
    wait_for(request->client, entry);
    if (arrived >= read_number(request))
        wake(entry, SIZE_MAX);
}

static void run_append(struct tcp_store_request *request)
{
    struct tcp_store *store = request->store;
    struct tcp_store_entry *entry = entry_find_or_add(store, read_string(request));
    struct tcp_store_span more = read_string(request);
    struct tcp_store_blob *value = entry->value;
    /* A reply that is on its way keeps the old bytes. */
    if (value && value->references > 1 && !has_room(store, value->length + more.length, true)) {
        request->error = TCP_STORE_FULL;
        return;
    }
    if (!value || value->references > 1)
        entry_set(
            store, entry,
            value_new(store, value ? value_bytes(value) : (struct tcp_store_span){.data = ""}));
    value = xrealloc(entry->value, sizeof *value + entry->value->length + more.length);
    entry->value = value;
    store->memory += more.length;
    memcpy(value->data + value->length, more.data, more.length);
    value->length += more.length;
    memcpy(value->data, &(uint64_t){value_bytes(value).length}, sizeof(uint64_t));
    wake(entry, SIZE_MAX);
}

static void run_check(struct tcp_store_request *request)
{
    size_t present = 0;
    for (size_t i = 0; i < request->count; i++)
        present += entry_is_present(read_entry(request));
    reply_byte(request->client, present == request->count ? KEYS_READY : KEYS_NOT_READY);
}

static void run_wait(struct tcp_store_request *request)
{
    struct tcp_store_client *client = request->client;
    wait_begin(client, request->count);
    for (size_t i = 0; i < request->count; i++) {
        struct tcp_store_entry *entry = entry_find_or_add(request->store, read_string(request));
        if (!entry_is_present(entry))
            wait_for(client, entry);
    }
    if (client->missing_keys > 0)
        return;
    wait_end(client);
    reply_byte(client, WAIT_ENDED);
}

static void run_cancel_wait(struct tcp_store_request *request)
{
    wait_end(request->client);
    reply_byte(request->client, WAIT_CANCELLED);
}

static void run_count_keys(struct tcp_store_request *request)
{
    reply_number(request->client, request->store->value_count);
}

static void run_list_keys(struct tcp_store_request *request)
{
    struct tcp_store *store = request->store;
    size_t length = (size_t)(store->value_count + 1) * sizeof(uint64_t) + store->key_bytes;
    if (!has_room(store, length + STRING_OVERHEAD, false)) {
        request->error = TCP_STORE_FULL;
        return;
    }
    struct tcp_store_blob *list = blob_new(store, length);
    char *next = mempcpy(list->data, &store->value_count, sizeof store->value_count);
    for (struct tcp_store_entry *entry = TAILQ_FIRST(&store->entries); entry;
         entry = TAILQ_NEXT(entry, in_store))
        if (entry->value)
            next = put_string(next, entry->key);
    reply(request->client, list);
}

static void run_delete(struct tcp_store_request *request)
{
    struct tcp_store_entry *entry = read_entry(request);
    reply_number(request->client, entry && entry->value);
    if (!entry)
        return;
    entry_set(request->store, entry, NULL);
    entry_remove_if_unused(request->store, entry);
}

static void run_queue_push(struct tcp_store_request *request)
{
    struct tcp_store_entry *entry = entry_find_or_add(request->store, read_string(request));
    struct tcp_store_blob *value = value_new(request->store, read_string(request));
    STAILQ_INSERT_TAIL(&entry->queue, value, in_queue);
    entry->queue_length++;
    wake(entry, 1);
}

static void run_queue_pop(struct tcp_store_request *request)
{
    struct tcp_store_entry *entry = read_entry(request);
    reply_number(request->client, entry ? entry->queue_length : 0);
    if (!entry || entry->queue_length == 0)
        return;
    reply(request->client, entry_pop(entry));
    entry_remove_if_unused(request->store, entry);
}

static void run_queue_length(struct tcp_store_request *request)
{
    struct tcp_store_entry *entry = read_entry(request);
    reply_number(request->client, entry ? entry->queue_length : 0);
}

/* By their numbers on the wire. After that byte comes a count, if the operation takes a list; then
 * so many strings for each key; then a number of so many bytes. */
static const struct tcp_store_operation {
    void (*run)(struct tcp_store_request *request);
    bool takes_list;
    int strings;
    size_t number_bytes;
    bool stores_data;
} operations[] = {
    [0] = {.run = run_validate, .number_bytes = 4},
    [1] = {.run = run_set, .strings = 2, .stores_data = true},
    [2] = {.run = run_compare_set, .strings = 3, .stores_data = true},
    [3] = {.run = run_get, .strings = 1},
    [4] = {.run = run_add, .strings = 1, .number_bytes = 8, .stores_data = true},
    [5] = {.run = run_check, .takes_list = true, .strings = 1},
    [6] = {.run = run_wait, .takes_list = true, .strings = 1},
    [7] = {.run = run_count_keys},
    [8] = {.run = run_delete, .strings = 1},
    [9] = {.run = run_append, .strings = 2, .stores_data = true},
    [10] = {.run = run_get, .takes_list = true, .strings = 1},
    [11] = {.run = run_set, .takes_list = true, .strings = 2, .stores_data = true},
    [12] = {.run = run_cancel_wait},
    [13] = {.run = run_ping, .number_bytes = 4},
    [14] = {.run = run_queue_push, .strings = 2, .stores_data = true},
    [15] = {.run = run_queue_pop, .strings = 1},
    [16] = {.run = run_queue_length, .strings = 1},
    [17] = {.run = run_list_keys},
    [18] = {.run = run_barrier, .strings = 1, .number_bytes = 8, .stores_data = true},
};

/* The length of the request that `input` begins with. If that is more than has come, it is the
 * least that the request may have; SIZE_MAX is for one that can never fit. */
static size_t request_length(const struct tcp_store *store, struct tcp_store_span input,
                             size_t *count)
{
    const struct tcp_store_operation *operation = &operations[(uint8_t)input.data[0]];
    uint64_t number = 1;
    size_t length = 1 + (operation->takes_list ? sizeof number : 0);
    if (length > input.length)
        return length;
    if (operation->takes_list)
        memcpy(&number, input.data + 1, sizeof number);
    if (number > MAX_KEYS_IN_REQUEST)
        return SIZE_MAX;
    *count = number;
    for (size_t left = *count * (size_t)operation->strings; left > 0; left--) {
        if (length + sizeof number > input.length)
            return length + left * sizeof number;
        memcpy(&number, input.data + length, sizeof number);
        if (number > store->memory_limit)
            return SIZE_MAX;
        length += sizeof number + number;
    }
    return length + operation->number_bytes;
}

/* Runs the whole requests at the front of `input`, and leaves the rest in it. */
static enum tcp_store_error run_requests(struct tcp_store_client *client,
                                         struct tcp_store_span *input)
{
    struct tcp_store *store = client->store;
    while (input->length > 0) {
        uint8_t code = (uint8_t)input->data[0];
        if (!client->is_validated && code > LAST_OLD_OPERATION && code != TLS_HANDSHAKE)
            return TCP_STORE_NOT_A_CLIENT;
        if (code >= COUNT_OF(operations) || (!client->is_validated && code != 0))
            return TCP_STORE_OTHER_PROTOCOL;
        const struct tcp_store_operation *operation = &operations[code];
        struct tcp_store_request request = {.store = store, .client = client};
        size_t length = request_length(store, *input, &request.count);
        size_t overhead = (request.count * (size_t)operation->strings + 1) * STRING_OVERHEAD;
        if (length == SIZE_MAX || !has_room(store, length + overhead, operation->stores_data))
            return TCP_STORE_FULL;
        client->request_needs = length;
        if (length > input->length)
            break;
        request.next = input->data + 1 + (operation->takes_list ? sizeof(uint64_t) : 0);
        operation->run(&request);
        if (request.error)
            return request.error;
        input->data += length;
        input->length -= length;
    }
    return TCP_STORE_OK;
}

enum tcp_store_error tcp_store_receive(struct tcp_store_client *client, const char *data,
                                       size_t length)
{
    struct tcp_store *store = client->store;
    struct buffer *pending = &client->request;
    struct tcp_store_span input = {.data = data, .length = length};
    if (pending->length == 0) {
        enum tcp_store_error error = run_requests(client, &input);
        if (error || input.length == 0)
            return error;
    }
    if (!has_room(store, input.length, false))
        return TCP_STORE_FULL;
    buffer_append(pending, input.data, input.length);
    store->memory += input.length;
    if (pending->length < client->request_needs)
        return TCP_STORE_OK;

    input = (struct tcp_store_span){.data = pending->data, .length = pending->length};
    enum tcp_store_error error = run_requests(client, &input);
    if (input.length == pending->length)
        return error;
    /* A new buffer, since the old one may be far larger than what is left in it. */
    struct buffer rest = {0};
    if (input.length > 0)
        buffer_append(&rest, input.data, input.length);
    store->memory -= pending->length - rest.length;
    buffer_free(pending);
    *pending = rest;
    return error;
}

void *tcp_store_next_with_replies(struct tcp_store *store)
{
    struct tcp_store_client *client = TAILQ_FIRST(&store->with_new_replies);
    if (!client)
        return NULL;
    TAILQ_REMOVE(&store->with_new_replies, client, in_new_replies);
    client->has_new_replies = false;
    return client->owner;
}

static size_t reply_count(const struct tcp_store_client *client)
{
    return client->replies.length / sizeof(struct tcp_store_blob *);
}

static struct tcp_store_blob *reply_at(const struct tcp_store_client *client, size_t index)
{
    return ((struct tcp_store_blob **)(void *)client->replies.data)[index];
}

int tcp_store_replies(const struct tcp_store_client *client, struct iovec *parts, int max_count)
{
    int count = 0;
    for (size_t i = client->first_reply; i < reply_count(client) && count < max_count; i++) {
        struct tcp_store_blob *blob = reply_at(client, i);
        size_t sent = count == 0 ? client->sent_of_first : 0;
        parts[count++] =
            (struct iovec){.iov_base = blob->data + sent, .iov_len = blob->length - sent};
    }
    return count;
}

void tcp_store_sent(struct tcp_store_client *client, size_t length)
{
    for (; client->first_reply < reply_count(client); client->first_reply++) {
        struct tcp_store_blob *blob = reply_at(client, client->first_reply);
        size_t left = blob->length - client->sent_of_first;
        if (length < left) {
            client->sent_of_first += length;
            return;
        }
        length -= left;
        client->sent_of_first = 0;
        blob_release(client->store, blob);
    }
    client->store->memory -= 2 * client->replies.length;
    client->first_reply = 0;
    buffer_free(&client->replies);
}

struct tcp_store_client *tcp_store_connect(struct tcp_store *store, void *owner)
{
    if (!has_room(store, sizeof(struct tcp_store_client) + ALLOCATION_OVERHEAD, false))
        return NULL;
    struct tcp_store_client *client = allocate(store, sizeof *client);
    *client = (struct tcp_store_client){.store = store, .owner = owner};
    return client;
}

void tcp_store_disconnect(struct tcp_store_client *client)
{
    struct tcp_store *store = client->store;
    wait_end(client);
    tcp_store_sent(client, SIZE_MAX);
    if (client->has_new_replies)
        TAILQ_REMOVE(&store->with_new_replies, client, in_new_replies);
    store->memory -= client->request.length;
    buffer_free(&client->request);
    release(store, client, sizeof *client);
}

struct tcp_store *tcp_store_new(size_t memory_limit)
{
    struct tcp_store *store = xcalloc(1, sizeof *store);
    store->memory_limit = memory_limit;
    TAILQ_INIT(&store->entries);
    TAILQ_INIT(&store->with_new_replies);
    return store;
}

void tcp_store_free(struct tcp_store *store)
{
    struct tcp_store_entry *next;
    for (struct tcp_store_entry *entry = TAILQ_FIRST(&store->entries); entry; entry = next) {
        next = TAILQ_NEXT(entry, in_store);
        while (entry->queue_length > 0)
            blob_release(store, entry_pop(entry));
        entry_set(store, entry, NULL);
        entry_remove_if_unused(store, entry);
    }
    free(store);
}

size_t tcp_store_memory(const struct tcp_store *store)
{
    return store->memory;
}
