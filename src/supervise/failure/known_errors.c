/* The wordings are those of NCCL, gloo, c10d, PyTorch's CUDA layer and Paddle.
 * tests/unit/test_known_errors.c has each in its whole message. */
#include "supervise/failure/known_errors.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_MESSAGE = 8192
};

enum kind {
    OWN,
    UNCLEAR,
    LOST,
    LATE,
};

enum origin {
    ANYBODY,
    FRAMEWORK, /* from other code, these words say nothing of a peer */
};

static const char *const framework_words[] = {"gloo",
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
    const char *words;
    enum kind kind;
    enum origin origin;
} known_errors[] = {
    /* A GPU that reads a dead peer's memory fails in these ways too. */
    {"peer GPU memory", UNCLEAR, ANYBODY},
    {"uncorrectable NVLink error", UNCLEAR, ANYBODY},

    /* CUDA and its libraries. */
    {"out of memory", OWN, ANYBODY},
    {"CUDA error", OWN, ANYBODY},
    {"CUDA driver error", OWN, ANYBODY},
    {"Cuda failure", OWN, ANYBODY},
    {"HIP error", OWN, ANYBODY},
    {"CUBLAS error", OWN, ANYBODY},
    {"cuDNN error", OWN, ANYBODY},
    {"ResourceExhausted", OWN, ANYBODY},

    /* NCCL, for what is wrong on this rank or its host. */
    {"Duplicate GPU detected", OWN, FRAMEWORK},
    {"ncclInvalidUsage", OWN, FRAMEWORK},
    {"ncclInvalidArgument", OWN, FRAMEWORK},
    {"invalid usage", OWN, FRAMEWORK},
    {"invalid argument (run with", OWN, FRAMEWORK},
    {"no socket interface found", OWN, FRAMEWORK},
    {"No space left on device", OWN, ANYBODY},
    {"Cannot allocate memory", OWN, ANYBODY},
    {"Too many open files", OWN, ANYBODY},
    {"async fatal event", OWN, FRAMEWORK},
    {"Message truncated", OWN, FRAMEWORK},

    /* c10d and gloo, for the same. */
    {"address already in use", OWN, ANYBODY},
    {"EADDRINUSE", OWN, ANYBODY},
    {"watchdog got stuck", OWN, FRAMEWORK},
    {"mismatch between collectives", OWN, ANYBODY},
    {"op.preamble.length", OWN, ANYBODY},
    {"DataLoader worker", OWN, ANYBODY},
    {"DataLoader timed out", OWN, ANYBODY},

    /* After a time-out, the connections are closed and the communicator is aborted. */
    {"collective operation timeout", LATE, FRAMEWORK},
    {"collective timeout", LATE, FRAMEWORK},
    {"Application timeout caused pair closure", LATE, FRAMEWORK},

    {"closed by peer", LOST, FRAMEWORK},
    {"remote process exit", LOST, FRAMEWORK},
    {"ncclRemoteError", LOST, FRAMEWORK},
    {"Got completion from peer", LOST, FRAMEWORK},
    {"communicator was aborted", LOST, FRAMEWORK},
    {"No route to host", LOST, FRAMEWORK},
    {"failed to recv", LOST, FRAMEWORK},
    {"failed to send", LOST, FRAMEWORK},
    {"TCP receive", LOST, FRAMEWORK},
    {"TCP send", LOST, FRAMEWORK},
    {"connectFullMesh", LOST, FRAMEWORK},
    {"Socket unexpectedly closed", LOST, FRAMEWORK},
    {"pair closure", LOST, FRAMEWORK},
    {"read error", LOST, FRAMEWORK},
    {"eof: end of file", LOST, FRAMEWORK},
    /* From other code, these are unclear. They also match the names of Python's exceptions. */
    {"connection closed", LOST, ANYBODY},
    {"connection reset", LOST, ANYBODY},
    {"connection refused", LOST, ANYBODY},
    {"connection abort", LOST, ANYBODY},
    {"broken pipe", LOST, ANYBODY},
    {"socket closed", LOST, ANYBODY},

    {"timeout", LATE, FRAMEWORK},
    {"timed out", LATE, FRAMEWORK},
    {"failed to pass monitoredBarrier", LATE, FRAMEWORK},
    {"clients joined", LATE, FRAMEWORK},

    {"cannot be connected", UNCLEAR, ANYBODY},
    {"NCCL error", UNCLEAR, FRAMEWORK},
    {"DistBackendError", UNCLEAR, FRAMEWORK},
    {"DistNetworkError", UNCLEAR, FRAMEWORK},
    {"DistStoreError", UNCLEAR, FRAMEWORK},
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

static bool has(const char *squeezed, const char *words)
{
    char needle[64];
    squeeze(needle, sizeof needle, words, strlen(words));
    return strstr(squeezed, needle) != NULL;
}

static bool is_from_framework(const char *squeezed)
{
    for (const char *const *words = framework_words; *words; words++)
        if (has(squeezed, *words))
            return true;
    return false;
}

static bool has_own_exception_type(const char *message)
{
    /* Paddle's store raises all of its troubles as ValueError. */
    if (strstr(message, "(InvalidArgument) TCP") || strstr(message, "(InvalidArgument) Network"))
        return false;
    if (text_starts(message, "builtins."))
        message += strlen("builtins.");
    return text_starts_any(message, own_exception_types);
}

struct wording wording_of(const char *message)
{
    static const enum symptom symptoms[] = {[OWN] = SYMPTOM_NONE,
                                            [UNCLEAR] = SYMPTOM_CONNECTION,
                                            [LOST] = SYMPTOM_PEER_LOST,
                                            [LATE] = SYMPTOM_PEER_LATE};
    if (has_own_exception_type(message))
        return (struct wording){.is_own = true};
    char squeezed[MAX_MESSAGE];
    squeeze(squeezed, sizeof squeezed, message, strcspn(message, "\n"));
    bool from_framework = is_from_framework(squeezed);
    if (from_framework)
        squeeze(squeezed, sizeof squeezed, message, strlen(message));
    for (size_t i = 0; i < COUNT_OF(known_errors); i++) {
        enum kind kind = known_errors[i].kind;
        if ((known_errors[i].origin == FRAMEWORK && !from_framework) ||
            !has(squeezed, known_errors[i].words))
            continue;
        if (kind == LOST && !from_framework)
            kind = UNCLEAR;
        return (struct wording){.symptom = symptoms[kind], .is_own = kind == OWN};
    }
    return (struct wording){0};
}

/* c10's "[W103 12:00:00.123 TCPStore.cpp:125]", and glog's "W0103 12:00:00.123". */
static bool is_log_line(const char *line)
{
    bool is_bracketed = *line == '[';
    line += is_bracketed;
    if (!*line || !strchr("IWE", *line))
        return false;
    size_t digits = strspn(line + 1, "0123456789");
    return line[1 + digits] == ' ' && (is_bracketed ? strstr(line, "pp:") != NULL : digits >= 4);
}

bool is_library_output(const char *line)
{
    static const char *const starts[] = {"frame #",
                                         "Exception raised from",
                                         "CUDA kernel errors might be asynchronously",
                                         "For debugging consider passing",
                                         "Compile with `TORCH_USE_",
                                         "Device-side assertions were explicitly omitted",
                                         "Search for `",
                                         "For more detailed error information",
                                         NULL};
    return is_log_line(line) || text_starts_any(line, starts) || strstr(line, " NCCL INFO ") ||
           strstr(line, " NCCL WARN ");
}

bool error_mentions_gpu(const char *message)
{
    static const char *const words[] = {"cuda", "cudnn", "cublas", "nccl", "gpu", "nvidia", NULL};
    return text_has_any(message, words);
}
