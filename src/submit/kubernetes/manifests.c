#include "submit/kubernetes/manifests.h"

#include "base/text.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/encryption.h"
#include "submit/kubernetes/section.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_SECRET = 1 << 20
};

json_t *manifest_begin(const struct submission *submission, const char *version, const char *kind,
                       const char *name)
{
    const struct kube_section *kube = submission->settings;
    return json_pack("{ss ss s{ss ss* s{ss ss}}}", "apiVersion", version, "kind", kind, "metadata",
                     "name", name, "namespace", kube->namespace, "labels",
                     "app.kubernetes.io/managed-by", "longboat", JOB_LABEL, submission->job.id);
}

const char *manifest_part_name(const struct submission *submission, int part)
{
    return arena_printf(submission->arena, "%s-files-%d", submission->job.id, part);
}

static json_t *in_base64(const char *bytes, size_t length)
{
    size_t size = sodium_base64_encoded_len(length, sodium_base64_VARIANT_ORIGINAL);
    char *text = xcalloc(size, 1);
    json_t *json = json_string(sodium_bin2base64(text, size, (const unsigned char *)bytes, length,
                                                 sodium_base64_VARIANT_ORIGINAL));
    free(text);
    return json;
}

static json_t *with_contents(json_t *object, const char *key, json_t *contents)
{
    json_object_set_new(object, "immutable", json_true());
    json_object_set_new(object, key, contents);
    return object;
}

bool manifest_mounts_paper(const char *name)
{
    return !text_equal(name, TOKEN_FILE);
}

static json_t *paper_in_secret(const struct submission *submission, const struct paper *paper)
{
    struct buffer bytes = {0};
    buffer_add(&bytes, paper->text);
    if (manifest_mounts_paper(paper->name))
        encrypt_with_token(&bytes, submission->token);
    json_t *json = in_base64(bytes.data, bytes.length);
    buffer_free(&bytes);
    return json;
}

static json_t *secret(const struct submission *submission)
{
    bool is_masked = submission->request->dry_run;
    json_t *data = json_object();
    for (const struct paper *paper = submission_papers(submission); paper->name; paper++)
        json_object_set_new(data, paper->name,
                            is_masked ? json_string("***") : paper_in_secret(submission, paper));
    return with_contents(manifest_begin(submission, "v1", "Secret", submission->job.id),
                         is_masked ? "stringData" : "data", data);
}

static json_t *config_map(const struct submission *submission, const struct buffer *bundle,
                          int part)
{
    size_t start = (size_t)part * BUNDLE_PART, left = bundle->length - start;
    size_t length = submission->request->dry_run ? 0 : left < BUNDLE_PART ? left : BUNDLE_PART;
    return with_contents(
        manifest_begin(submission, "v1", "ConfigMap", manifest_part_name(submission, part)),
        "binaryData",
        json_pack("{so}", arena_printf(submission->arena, "part-%02d", part),
                  in_base64(bundle->data + start, length)));
}

/* It gives each pod a name, from the moment that it has an address. */
static json_t *service(const struct submission *submission)
{
    json_t *object = manifest_begin(submission, "v1", "Service", submission->job.id);
    json_object_set_new(object, "spec",
                        json_pack("{ss sb s{ss}}", "clusterIP", "None", "publishNotReadyAddresses",
                                  true, "selector", JOB_LABEL, submission->job.id));
    return object;
}

json_t *manifests_make(const struct submission *submission, const struct buffer *bundle)
{
    int parts = (int)((bundle->length + BUNDLE_PART - 1) / BUNDLE_PART);
    json_t *objects =
        json_pack("[o o]", job_manifest(submission, false, parts), secret(submission));
    if (submission->job.topology.nodes > 1)
        json_array_append_new(objects, service(submission));
    for (int part = 0; part < parts; part++)
        json_array_append_new(objects, config_map(submission, bundle, part));
    if (submission->job.topology.roles_apart)
        json_array_append_new(objects, job_manifest(submission, true, parts));
    return objects;
}

bool manifests_check(const struct submission *submission, struct error *error)
{
    size_t size = 0;
    for (const struct paper *paper = submission_papers(submission); paper->name; paper++)
        size += strlen(paper->text) + ENCRYPTION_OVERHEAD;
    return size <= MAX_SECRET ||
           fail_invalid(
               error,
               "the job's line, variables and configuration have %zu bytes, and a Secret holds "
               "1 MiB; send what is long as a file",
               size);
}
