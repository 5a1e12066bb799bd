/* The messages are those of NCCL, gloo, c10d, PyTorch's CUDA layer and Paddle.
 * tests/unit/test_known_errors.c has each in its whole message. */
#include "supervise/failure/known_errors.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_MESSAGE_BYTES = 8192
};

enum known_error_kind {
    KNOWN_OWN,
    KNOWN_UNCLEAR,
    KNOWN_LOST,
    KNOWN_LATE,
};

enum known_error_source {
    FROM_ANY,
    FROM_FRAMEWORK, /* from other code, these words say nothing of a peer */
};

static const char *const framework_phrases[] = {"gloo",
                                                "nccl",
                                                "bkcl",
                                                "c10d",
                                                "torch.distributed",
                                                "DistBackendError",
                                                "DistNetworkError",
                                                "DistStoreError",
                                                "TCPStore",
                                                "tcp_store",
                                                "tcp_utils",
                                                "TCP connection",
                                                "TCP receive",
                                                "TCP send",
                                                "TensorPipe",
                                                "monitoredBarrier",
                                                "ProcessGroup",
                                                "Process group watchdog",
                                                "collective operation",
                                                "operation to complete",
                                                "closed by peer",
                                                "closed by remote peer",
                                                "socketStartConnect",
                                                "socketPollConnect",
                                                "socketProgress",
                                                "NET/IB",
                                                "Socket Timeout",
                                                "Find timeout",
                                                NULL};

/* The first that matches decides. */
static const struct {
    const char *phrase;
    enum known_error_kind kind;
    enum known_error_source source;
} known_errors[] = {
    /* A GPU that reads a dead peer's memory fails in these ways too. */
    {"peer GPU memory", KNOWN_UNCLEAR, FROM_ANY},
    {"uncorrectable NVLink error", KNOWN_UNCLEAR, FROM_ANY},

    /* CUDA and its libraries. */
    {"out of memory", KNOWN_OWN, FROM_ANY},
    {"CUDA error", KNOWN_OWN, FROM_ANY},
    {"CUDA driver error", KNOWN_OWN, FROM_ANY},
    {"Cuda failure", KNOWN_OWN, FROM_ANY},
    {"HIP error", KNOWN_OWN, FROM_ANY},
    {"CUBLAS error", KNOWN_OWN, FROM_ANY},
    {"cuDNN error", KNOWN_OWN, FROM_ANY},
    {"ResourceExhausted", KNOWN_OWN, FROM_ANY},

    /* NCCL, for what is wrong on this rank or its host. */
    {"Duplicate GPU detected", KNOWN_OWN, FROM_FRAMEWORK},
    {"ncclInvalidUsage", KNOWN_OWN, FROM_FRAMEWORK},
    {"ncclInvalidArgument", KNOWN_OWN, FROM_FRAMEWORK},
    {"invalid usage", KNOWN_OWN, FROM_FRAMEWORK},
    {"invalid argument (run with", KNOWN_OWN, FROM_FRAMEWORK},
    {"no socket interface found", KNOWN_OWN, FROM_FRAMEWORK},
    {"No space left on device", KNOWN_OWN, FROM_ANY},
    {"Cannot allocate memory", KNOWN_OWN, FROM_ANY},
    {"Too many open files", KNOWN_OWN, FROM_ANY},
    {"async fatal event", KNOWN_OWN, FROM_FRAMEWORK},
    {"Message truncated", KNOWN_OWN, FROM_FRAMEWORK},

    /* c10d and gloo, for the same. */
    {"address already in use", KNOWN_OWN, FROM_ANY},
    {"EADDRINUSE", KNOWN_OWN, FROM_ANY},
    {"watchdog got stuck", KNOWN_OWN, FROM_FRAMEWORK},
    {"mismatch between collectives", KNOWN_OWN, FROM_ANY},
    {"op.preamble.length", KNOWN_OWN, FROM_ANY},
    {"DataLoader worker", KNOWN_OWN, FROM_ANY},
    {"DataLoader timed out", KNOWN_OWN, FROM_ANY},

    /* After a time-out, the connections are closed and the communicator is aborted. */
    {"collective operation timeout", KNOWN_LATE, FROM_FRAMEWORK},
    {"collective timeout", KNOWN_LATE, FROM_FRAMEWORK},
    {"Application timeout caused pair closure", KNOWN_LATE, FROM_FRAMEWORK},

    {"closed by peer", KNOWN_LOST, FROM_FRAMEWORK},
    {"remote process exit", KNOWN_LOST, FROM_FRAMEWORK},
    {"ncclRemoteError", KNOWN_LOST, FROM_FRAMEWORK},
    {"Got completion from peer", KNOWN_LOST, FROM_FRAMEWORK},
    {"communicator was aborted", KNOWN_LOST, FROM_FRAMEWORK},
    {"No route to host", KNOWN_LOST, FROM_FRAMEWORK},
    {"failed to recv", KNOWN_LOST, FROM_FRAMEWORK},
    {"failed to send", KNOWN_LOST, FROM_FRAMEWORK},
    {"TCP receive", KNOWN_LOST, FROM_FRAMEWORK},
    {"TCP send", KNOWN_LOST, FROM_FRAMEWORK},
    {"connectFullMesh", KNOWN_LOST, FROM_FRAMEWORK},
    {"Socket unexpectedly closed", KNOWN_LOST, FROM_FRAMEWORK},
    {"pair closure", KNOWN_LOST, FROM_FRAMEWORK},
    {"read error", KNOWN_LOST, FROM_FRAMEWORK},
    {"eof: end of file", KNOWN_LOST, FROM_FRAMEWORK},
    /* From other code, these are unclear. They also match the names of Python's exceptions. */
    {"connection closed", KNOWN_LOST, FROM_ANY},
    {"connection reset", KNOWN_LOST, FROM_ANY},
    {"connection refused", KNOWN_LOST, FROM_ANY},
    {"connection abort", KNOWN_LOST, FROM_ANY},
    {"broken pipe", KNOWN_LOST, FROM_ANY},
    {"socket closed", KNOWN_LOST, FROM_ANY},

    {"timeout", KNOWN_LATE, FROM_FRAMEWORK},
    {"timed out", KNOWN_LATE, FROM_FRAMEWORK},
    {"failed to pass monitoredBarrier", KNOWN_LATE, FROM_FRAMEWORK},
    {"clients joined", KNOWN_LATE, FROM_FRAMEWORK},

    {"cannot be connected", KNOWN_UNCLEAR, FROM_ANY},
    {"NCCL error", KNOWN_UNCLEAR, FROM_FRAMEWORK},
    {"DistBackendError", KNOWN_UNCLEAR, FROM_FRAMEWORK},
    {"DistNetworkError", KNOWN_UNCLEAR, FROM_FRAMEWORK},
    {"DistStoreError", KNOWN_UNCLEAR, FROM_FRAMEWORK},
};

/* No library reports a lost peer as one of these, whatever words follow. */
static const char *const own_exception_types[] = {
    "ValueError",        "TypeError",           "KeyError",
    "IndexError",        "AttributeError",      "NameError",
    "AssertionError",    "ZeroDivisionError",   "FloatingPointError",
    "OverflowError",     "ImportError",         "ModuleNotFoundError",
    "FileNotFoundError", "PermissionError",     "SyntaxError",
    "MemoryError",       "NotImplementedError", "RecursionError",
    "UnboundLocalError", "UnicodeDecodeError",  NULL};

/* Copies the text in lower case and without blanks. */
static void squeeze(char *out, size_t room, const char *text, size_t length)
{
    for (; length > 0 && room > 1; text++, length--) {
        if (isspace((unsigned char)*text))
            continue;
        *out++ = (char)tolower((unsigned char)*text);
        room--;
    }
    *out = '\0';
}

static bool has(const char *squeezed, const char *phrase)
{
    char needle[64];
    squeeze(needle, sizeof needle, phrase, strlen(phrase));
    return strstr(squeezed, needle) != NULL;
}

static bool is_from_framework(const char *squeezed)
{
    for (const char *const *phrase = framework_phrases; *phrase; phrase++)
        if (has(squeezed, *phrase))
            return true;
    return false;
}

static bool has_own_exception_type(const char *message)
{
    /* Paddle's store raises all of its errors as ValueError. */
    if (strstr(message, "(InvalidArgument) TCP") || strstr(message, "(InvalidArgument) Network"))
        return false;
    if (text_starts(message, "builtins."))
        message += strlen("builtins.");
    return text_starts_any(message, own_exception_types);
}

struct error_class error_classify(const char *message)
{
    static const enum symptom symptoms[] = {[KNOWN_OWN] = SYMPTOM_NONE,
                                            [KNOWN_UNCLEAR] = SYMPTOM_CONNECTION,
                                            [KNOWN_LOST] = SYMPTOM_PEER_LOST,
                                            [KNOWN_LATE] = SYMPTOM_PEER_LATE};
    if (has_own_exception_type(message))
        return (struct error_class){.is_own = true};
    char squeezed[MAX_MESSAGE_BYTES];
    squeeze(squeezed, sizeof squeezed, message, strcspn(message, "\n"));
    bool from_framework = is_from_framework(squeezed);
    if (from_framework)
        squeeze(squeezed, sizeof squeezed, message, strlen(message));
    for (size_t i = 0; i < COUNT_OF(known_errors); i++) {
        enum known_error_kind kind = known_errors[i].kind;
        if ((known_errors[i].source == FROM_FRAMEWORK && !from_framework) ||
            !has(squeezed, known_errors[i].phrase))
            continue;
        if (kind == KNOWN_LOST && !from_framework)
            kind = KNOWN_UNCLEAR;
        return (struct error_class){.symptom = symptoms[kind], .is_own = kind == KNOWN_OWN};
    }
    return (struct error_class){0};
}

bool error_mentions_gpu(const char *message)
{
    static const char *const phrase[] = {"cuda", "cudnn", "cublas", "nccl", "gpu", "nvidia", NULL};
    return text_has_any(message, phrase);
}
