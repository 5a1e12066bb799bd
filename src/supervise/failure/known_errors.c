/* The messages are those of NCCL, gloo, c10d, PyTorch's CUDA layer and Paddle.
 * tests/unit/test_known_errors.c has each in its whole message. */
#include "supervise/failure/known_errors.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_MESSAGE_BYTES = 8192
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
    enum symptom symptom; /* SYMPTOM_NONE for an error of the worker's own */
    enum known_error_source source;
} known_errors[] = {
    /* A GPU that reads a dead peer's memory fails in these ways too. */
    {"peer GPU memory", SYMPTOM_CONNECTION, FROM_ANY},
    {"uncorrectable NVLink error", SYMPTOM_CONNECTION, FROM_ANY},

    /* CUDA and its libraries. */
    {"out of memory", SYMPTOM_NONE, FROM_ANY},
    {"CUDA error", SYMPTOM_NONE, FROM_ANY},
    {"CUDA driver error", SYMPTOM_NONE, FROM_ANY},
    {"Cuda failure", SYMPTOM_NONE, FROM_ANY},
    {"HIP error", SYMPTOM_NONE, FROM_ANY},
    {"CUBLAS error", SYMPTOM_NONE, FROM_ANY},
    {"cuDNN error", SYMPTOM_NONE, FROM_ANY},
    {"ResourceExhausted", SYMPTOM_NONE, FROM_ANY},

    /* NCCL, for what is wrong on this rank or its host. */
    {"Duplicate GPU detected", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"ncclInvalidUsage", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"ncclInvalidArgument", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"invalid usage", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"invalid argument (run with", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"no socket interface found", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"No space left on device", SYMPTOM_NONE, FROM_ANY},
    {"Cannot allocate memory", SYMPTOM_NONE, FROM_ANY},
    {"Too many open files", SYMPTOM_NONE, FROM_ANY},
    {"async fatal event", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"Message truncated", SYMPTOM_NONE, FROM_FRAMEWORK},

    /* c10d and gloo, for the same. */
    {"address already in use", SYMPTOM_NONE, FROM_ANY},
    {"EADDRINUSE", SYMPTOM_NONE, FROM_ANY},
    {"watchdog got stuck", SYMPTOM_NONE, FROM_FRAMEWORK},
    {"mismatch between collectives", SYMPTOM_NONE, FROM_ANY},
    {"op.preamble.length", SYMPTOM_NONE, FROM_ANY},
    {"DataLoader worker", SYMPTOM_NONE, FROM_ANY},
    {"DataLoader timed out", SYMPTOM_NONE, FROM_ANY},

    /* After a time-out, the connections are closed and the communicator is aborted. */
    {"collective operation timeout", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},
    {"collective timeout", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},
    {"Application timeout caused pair closure", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},

    {"closed by peer", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"remote process exit", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"ncclRemoteError", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"Got completion from peer", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"communicator was aborted", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"No route to host", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"failed to recv", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"failed to send", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"TCP receive", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"TCP send", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"connectFullMesh", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"Socket unexpectedly closed", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"pair closure", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"read error", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    {"eof: end of file", SYMPTOM_PEER_LOST, FROM_FRAMEWORK},
    /* From other code, these are unclear. They also match the names of Python's exceptions. */
    {"connection closed", SYMPTOM_PEER_LOST, FROM_ANY},
    {"connection reset", SYMPTOM_PEER_LOST, FROM_ANY},
    {"connection refused", SYMPTOM_PEER_LOST, FROM_ANY},
    {"connection abort", SYMPTOM_PEER_LOST, FROM_ANY},
    {"broken pipe", SYMPTOM_PEER_LOST, FROM_ANY},
    {"socket closed", SYMPTOM_PEER_LOST, FROM_ANY},

    {"timeout", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},
    {"timed out", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},
    {"failed to pass monitoredBarrier", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},
    {"clients joined", SYMPTOM_PEER_LATE, FROM_FRAMEWORK},

    {"cannot be connected", SYMPTOM_CONNECTION, FROM_ANY},
    {"NCCL error", SYMPTOM_CONNECTION, FROM_FRAMEWORK},
    {"DistBackendError", SYMPTOM_CONNECTION, FROM_FRAMEWORK},
    {"DistNetworkError", SYMPTOM_CONNECTION, FROM_FRAMEWORK},
    {"DistStoreError", SYMPTOM_CONNECTION, FROM_FRAMEWORK},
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
    if (has_own_exception_type(message))
        return (struct error_class){.is_own = true};
    char squeezed[MAX_MESSAGE_BYTES];
    squeeze(squeezed, sizeof squeezed, message, strcspn(message, "\n"));
    bool from_framework = is_from_framework(squeezed);
    if (from_framework)
        squeeze(squeezed, sizeof squeezed, message, strlen(message));
    for (size_t i = 0; i < COUNT_OF(known_errors); i++) {
        enum symptom symptom = known_errors[i].symptom;
        if ((known_errors[i].source == FROM_FRAMEWORK && !from_framework) ||
            !has(squeezed, known_errors[i].phrase))
            continue;
        if (symptom == SYMPTOM_PEER_LOST && !from_framework)
            symptom = SYMPTOM_CONNECTION;
        return (struct error_class){.symptom = symptom, .is_own = symptom == SYMPTOM_NONE};
    }
    return (struct error_class){0};
}

/* Those of libraries, and OSError with most of its kinds, often stand for a transient fault. */
static bool has_outside_exception_type(const char *message)
{
    static const char *const types[] = {
        "OSError",          "EOFError",        "BrokenPipeError", "BlockingIOError",
        "InterruptedError", "FileExistsError", "SystemError",     NULL};
    const char *dot = memrchr(message, '.', strcspn(message, ": /"));
    return (dot && isupper((unsigned char)dot[1])) || text_starts_any(message, types);
}

bool error_may_be_transient(const char *message)
{
    static const char *const words[] = {"timeout",
                                        "timed out",
                                        "connect",
                                        "already in use",
                                        "EADDRINUSE",
                                        "socket",
                                        "network",
                                        "unreachable",
                                        "service not known",
                                        "temporar",
                                        "transient",
                                        "unavailable",
                                        "busy",
                                        "try again",
                                        "retry",
                                        "retries",
                                        "request",
                                        "server error",
                                        "http",
                                        "download",
                                        "stale file",
                                        "input/output",
                                        "i/o",
                                        "locked",
                                        "out of memory",
                                        "no space",
                                        "not yet",
                                        "not ready",
                                        "killed by signal",
                                        "exited unexpectedly",
                                        NULL};
    if (has_own_exception_type(message))
        return text_starts(message, "MemoryError");
    return has_outside_exception_type(message) || error_mentions_gpu(message) ||
           text_has_any(message, words);
}

bool error_mentions_gpu(const char *message)
{
    static const char *const words[] = {"cuda", "cudnn", "cublas", "nccl", "gpu", "nvidia", NULL};
    return text_has_any(message, words);
}
