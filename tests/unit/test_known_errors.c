/* Replays the failures of NCCL, CUDA, c10d, gloo and Paddle. The messages are put together from the
 * format strings in those libraries, with made-up addresses and numbers. */
#include "testing.h"

#include "base/buffer.h"
#include "supervise/failure/diagnosis.h"

#define TORCH_NCCL(result, name, last)                                                         \
    "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/" \
    "NCCLUtils.cpp:94, " result ", NCCL version 2.27.5\n" name "\nLast error:\n" last
#define SYSTEM_ERROR(last)                                                                    \
    TORCH_NCCL("unhandled system error (run with NCCL_DEBUG=INFO for details)",               \
               "ncclSystemError: System call (e.g. socket, malloc) or external library call " \
               "failed or device error. ",                                                    \
               last)
#define REMOTE_ERROR(last)                                                                   \
    TORCH_NCCL("remote process exited or there was a network error",                         \
               "ncclRemoteError: A call failed possibly due to a network error or a remote " \
               "process exiting prematurely.",                                               \
               last)
#define INTERNAL_ERROR(last)                                                       \
    TORCH_NCCL("internal error - please report this issue to the NCCL developers", \
               "ncclInternalError: Internal check failed.", last)
#define CUDA_ERROR(text)                                                                        \
    "torch.AcceleratorError: CUDA error: " text "\nSearch for `cudaError' in https://docs."     \
    "nvidia.com for more information.\nCUDA kernel errors might be asynchronously reported at " \
    "some other API call, so the stacktrace below might be incorrect.\nFor debugging consider " \
    "passing CUDA_LAUNCH_BLOCKING=1"
#define WATCHDOG                                                                            \
    "[PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread terminated with " \
    "exception: "
#define GLOO "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:544] "
#define PADDLE_NCCL(text) "OSError: (External) NCCL error" text " (at nccl_comm_context.cc:65)"

enum expected {
    UNCLEAR = SYMPTOM_CONNECTION,
    LOST = SYMPTOM_PEER_LOST,
    LATE = SYMPTOM_PEER_LATE,
    OWN,
};

static const struct {
    enum expected expected;
    const char *message;
} failures[] = {
    /* NCCL, through PyTorch. */
    {LOST, SYSTEM_ERROR("socketStartConnect: Connect to 10.0.0.2<47001> failed : Software caused "
                        "connection abort")},
    {LOST,
     SYSTEM_ERROR("socketStartConnect: connect to 10.0.0.2<47001> failed : No route to host")},
    {LOST,
     REMOTE_ERROR("socketPollConnect: connect to 10.0.0.2<47001> returned Connection refused, "
                  "exceeded error retry count after 35 attempts")},
    {LOST, REMOTE_ERROR("socketProgress: Connection closed by remote peer gpu-2<40112>")},
    {LOST, REMOTE_ERROR("ncclOsSocketProgressOpt: Call to recv from 10.0.0.2<5> failed : "
                        "Connection reset by peer")},
    {LOST, REMOTE_ERROR("NET/IB: Got completion from peer 10.0.0.2<5> with "
                        "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129")},
    {LOST, "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 1. "},
    {LATE, "torch.distributed.DistBackendError: NCCL timeout in: NCCLUtils.cpp:152"},
    {UNCLEAR, INTERNAL_ERROR("Bootstrap Root : rank 3 of 8 ranks has already checked in")},
    {UNCLEAR, SYSTEM_ERROR("")},
    {OWN, SYSTEM_ERROR("Error: failed to extend /dev/shm/nccl-Ab to 9637892 bytes, error: No space "
                       "left on device (28)")},
    {OWN, SYSTEM_ERROR("ncclOsSocketTryAccept: Accept failed: Too many open files")},
    {OWN, SYSTEM_ERROR("NET/IB : mlx5_0:1 async fatal event: local catastrophic error")},
    {OWN, INTERNAL_ERROR("Bootstrap : no socket interface found")},
    {OWN, INTERNAL_ERROR("Message truncated : received 1024 bytes instead of 256")},
    {OWN, TORCH_NCCL("invalid usage (run with NCCL_DEBUG=WARN for details)",
                     "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
                     "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000")},
    {OWN, TORCH_NCCL("invalid argument (run with NCCL_DEBUG=WARN for details)",
                     "ncclInvalidArgument: Invalid value for an argument.", "")},
    {OWN, TORCH_NCCL("unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
                     "ncclUnhandledCudaError: Call to CUDA function failed.",
                     "Failed to CUDA calloc 10485760 bytes")},

    /* ProcessGroupNCCL's threads. */
    {LATE, "RuntimeError: " WATCHDOG "[Rank 1] Watchdog caught collective operation timeout: "
           "WorkNCCL(SeqNum=42, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran "
           "for 600012 milliseconds before timing out."},
    {LATE, "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 1.  Original "
           "reason for failure was: [Rank 1] Watchdog caught collective operation timeout"},
    {LOST, "RuntimeError: " WATCHDOG "NCCL error: remote process exited or there was a network "
           "error, NCCL version 2.27.5"},
    {OWN, "RuntimeError: " WATCHDOG "CUDA error: an illegal memory access was encountered"},
    {OWN, "RuntimeError: [PG ID 0 PG GUID 0(default_pg) Rank 1] ProcessGroupNCCL's watchdog got "
          "stuck for 480 seconds; see TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"},

    /* CUDA. */
    {OWN, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."},
    {OWN, CUDA_ERROR("device-side assert triggered")},
    {OWN, CUDA_ERROR("unspecified launch failure")},
    {OWN, CUDA_ERROR("the launch timed out and was terminated")},
    {OWN, CUDA_ERROR("uncorrectable ECC error encountered")},
    {OWN, CUDA_ERROR("invalid device ordinal")},
    {OWN,
     "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"},
    {OWN, "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"},
    {OWN, "RuntimeError: CUDA driver error: invalid argument"},
    {UNCLEAR, CUDA_ERROR("uncorrectable NVLink error detected during the execution")},
    {UNCLEAR, CUDA_ERROR("Invalid access of peer GPU memory over nvlink or a hardware error")},

    /* c10d's store. */
    {LOST, "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely "
           "closed. Did the remote server shutdown or crash?"},
    {LOST, "torch.distributed.DistNetworkError: Failed to send, sent 0 bytes."},
    {LOST, "torch.distributed.DistNetworkError: Broken pipe"},
    {LOST, "torch.distributed.DistBackendError: [1] is setting up NCCL communicator and retrieving "
           "ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got "
           "error: Connection reset by peer"},
    {LATE, "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0"},
    {LATE, "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 "
           "clients joined."},
    {LATE, "torch.distributed.DistNetworkError: The client socket has timed out after 600000ms "
           "while trying to connect to (10.0.0.1, 29500)."},
    {LATE, "RuntimeError: Socket Timeout"},
    {OWN, "torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
          "network address. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: "
          "address already in use"},

    /* gloo, and c10d's checks. */
    {LOST, GLOO "Connection closed by peer [10.0.0.2]:4"},
    {LOST, GLOO "Read error [10.0.0.2]:4: Connection reset by peer"},
    {LOST, GLOO "Socket unexpectedly closed [10.0.0.2]:4"},
    {LOST, GLOO "Socket closed [10.0.0.2]:4"},
    {LOST, "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error"},
    {LATE, GLOO "Timed out waiting 1800000ms for recv operation to complete"},
    {LATE, GLOO "Application timeout caused pair closure"},
    {LATE, "RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 2000 ms"},
    {OWN, "RuntimeError: [enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= "
          "op.nbytes. 8 vs 4"},
    {OWN, "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running"},
    {OWN, "RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed. "},

    /* Paddle. */
    {LOST, PADDLE_NCCL("(6), remote process exited or there was a network error. ")},
    {UNCLEAR, PADDLE_NCCL("(2), unhandled system error (run with NCCL_DEBUG=INFO for details). ")},
    {OWN, PADDLE_NCCL("(2), unhandled system error.  Detail: No space left on device\nPlease try "
                      "one of the following solutions:\n1. export NCCL_SHM_DISABLE=1;")},
    {OWN, PADDLE_NCCL("(1), unhandled cuda error (run with NCCL_DEBUG=INFO for details). ")},
    {OWN, PADDLE_NCCL("(5), invalid usage (run with NCCL_DEBUG=WARN for details). ")},
    {OWN, "OSError: (External) CUDA error(700), an illegal memory access was encountered. "},
    {OWN, "OSError: (External) CUBLAS error(13). "},
    {OWN, "OSError: (External) CUDNN error(8), CUDNN_STATUS_EXECUTION_FAILED. "},
    {OWN,
     "MemoryError: \n\n-----\nC++ Traceback (most recent call last):\n-----\n0   phi::Alloc\n\n"
     "-----\nError Message Summary:\n-----\nResourceExhaustedError: \n\nOut of memory error on "
     "GPU 0."},
    {LOST,
     "OSError: \n\n-----\nC++ Traceback (most recent call last):\n-----\n0   phi::AllReduce\n\n"
     "-----\nError Message Summary:\n-----\nExternalError: NCCL error(6), remote process "
     "exited or there was a network error."},
    {LOST, "ValueError: (InvalidArgument) TCP connection reset by peer. Details: Success."},
    {LOST, "ValueError: (InvalidArgument) TCP receive error. Details: Connection reset by peer."},
    {LOST, "ValueError: (InvalidArgument) TCP send error. Details: Broken pipe."},
    {LATE, "ValueError: (InvalidArgument) TCPStore timeouted and not all workers got ready."},
    {UNCLEAR, "ValueError: (InvalidArgument) Network 10.0.0.1:6170 cannot be connected."},
};

static void check(size_t index, const char *form, const char *output, enum exit_kind exit_kind)
{
    struct arena arena = {0};
    struct diagnosis diagnosis = diagnose(&arena, output, exit_kind);
    int found = diagnosis.is_own ? OWN : (int)diagnosis.symptom;
    if (found != (int)failures[index].expected)
        print_error("as %s: %s\n", form, failures[index].message);
    assert_int_equal(found, failures[index].expected);
    assert_non_null(diagnosis.exception);
    arena_free(&arena);
}

TEST(each_failure_is_recognised_in_a_traceback_before_any_warnings)
{
    for (size_t i = 0; i < COUNT_OF(failures); i++) {
        struct buffer output = {0};
        buffer_printf(&output,
                      "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\n"
                      "    step()\n%s\n",
                      failures[i].message);
        for (int line = 0; line < 500; line++)
            buffer_add(&output,
                       "[rank1]:[W103 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed: "
                       "Connection reset by peer\nframe #0: c10::Error::Error()\n");
        check(i, "a traceback", output.data, EXIT_OTHER_ERROR);
        buffer_free(&output);
    }
}

TEST(each_of_pytorchs_is_recognised_in_an_abort)
{
    for (size_t i = 0; i < COUNT_OF(failures); i++) {
        const char *message = failures[i].message;
        if (strstr(message, "(External)") || strstr(message, "(InvalidArgument)") ||
            strstr(message, "C++ Traceback"))
            continue;
        struct buffer output = {0};
        buffer_printf(&output,
                      "terminate called after throwing an instance of '%s'\n  what():  %s\nFatal "
                      "Python error: Aborted\n\nThread 0x1 (most recent call first):\n  File "
                      "\"t.py\", line 1 in <module>\n",
                      strstr(message, ".DistNetwork") ? "c10::DistNetworkError"
                      : strstr(message, ".DistStore") ? "c10::DistStoreError"
                                                      : "c10::Error",
                      strchr(message, ' ') + 1);
        check(i, "an abort", output.data, EXIT_OTHER_ERROR);
        buffer_free(&output);
    }
}

static struct collective_sequence sequence_in(const char *output)
{
    struct scanner scanner = {0};
    scanner_feed(&scanner, output, strlen(output), 1);
    struct collective_sequence sequence = scanner.sequence;
    scanner_free(&scanner);
    return sequence;
}

TEST(sequence_numbers_are_read)
{
    static const struct {
        const char *output, *group;
        long long entered, completed;
    } cases[] = {
        {"[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=42, OpType=X)\n",
         "", 42, 41},
        {"[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=42, OpType=X)\n"
         "[PG ID 2 PG GUID 7(tp) Rank 0]  failure detected by watchdog at work sequence id: 42 PG "
         "status: last enqueued work: 45, last completed work: 41\n"
         "[PG ID 0 PG GUID 0(default_pg) Rank 0] Last enqueued NCCL work: 3, last completed NCCL "
         "work: 3.\n",
         "7", 45, 41},
        {"[PG 1 Rank 3] Timeout at NCCL work: 1, last enqueued NCCL work: 1, last completed NCCL "
         "work: -1.\n",
         "1", 1, -1},
        {"E0103 10:00:00.1 12 comm_task_manager.cc:1] Find timeout start but not finish task: "
         "group_key:nccl_ids/0/0,group_ranks:0,1,global_rank:0,local_rank:0,comm_count:9,op:X\n",
         "nccl_ids/0/0", 9, 8},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct collective_sequence sequence = sequence_in(cases[i].output);
        assert_string_equal(sequence.group, cases[i].group);
        assert_int_equal(sequence.entered, cases[i].entered);
        assert_int_equal(sequence.completed, cases[i].completed);
    }
    assert_false(sequence_in("enqueued WorkNCCL(SeqNum=42, OpType=X)\n").is_known);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_failure_is_recognised_in_a_traceback_before_any_warnings),
        cmocka_unit_test(each_of_pytorchs_is_recognised_in_an_abort),
        cmocka_unit_test(sequence_numbers_are_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
