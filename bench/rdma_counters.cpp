// A preload that counts a program's system calls, and what librdmacm's rsockets ask of the device.
// At exit it writes the totals, as JSON, to the file that RDMA_COUNTERS_FILE names.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <linux/perf_event.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace {

std::atomic<unsigned long> work_requests;
std::atomic<unsigned long> doorbells;
std::atomic<unsigned long> signalled;
int system_call_counter = -1;
decltype(ibv_context_ops::post_send) real_post_send;
decltype(ibv_context_ops::poll_cq) real_poll_cq;

int count_post_send(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** bad) {
    ++doorbells;
    for (const ibv_send_wr* request = first; request != nullptr; request = request->next) {
        ++work_requests;
    }
    return real_post_send(queue_pair, first, bad);
}

int count_poll_cq(ibv_cq* queue, int room, ibv_wc* completions) {
    const int count = real_poll_cq(queue, room, completions);
    for (int i = 0; i < count; ++i) {
        if ((completions[i].opcode & IBV_WC_RECV) == 0) ++signalled;
    }
    return count;
}

// Unlike strace, a tracepoint does not slow the program enough to change how it batches.
[[gnu::constructor]] void count_system_calls() {
    std::FILE* file = std::fopen("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id", "re");
    if (file == nullptr) return;
    char text[32] = {};
    const bool known = std::fgets(text, sizeof text, file) != nullptr;
    std::fclose(file);
    if (!known) return;
    perf_event_attr event{};
    event.type = PERF_TYPE_TRACEPOINT;
    event.size = sizeof event;
    event.config = std::strtoull(text, nullptr, 10);
    event.inherit = 1;
    system_call_counter =
        static_cast<int>(syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC));
}

[[gnu::destructor]] void write_totals() {
    const char* path = std::getenv("RDMA_COUNTERS_FILE");
    std::FILE* file = path == nullptr ? nullptr : std::fopen(path, "we");
    if (file == nullptr) return;
    std::fprintf(file, R"({"work requests": %lu, "doorbells": %lu, "signalled completions": %lu)",
                 work_requests.load(), doorbells.load(), signalled.load());
    unsigned long calls = 0;
    if (read(system_call_counter, &calls, sizeof calls) == sizeof calls) {
        std::fprintf(file, R"(, "system calls": %lu)", calls);
    }
    std::fputs("}\n", file);
    std::fclose(file);
}

}  // namespace

// ibv_post_send is an inline call through the context, so that is where to stand.
extern "C" [[gnu::visibility("default")]] ibv_context* ibv_open_device(ibv_device* device) {
    static const auto real_open =
        reinterpret_cast<decltype(&ibv_open_device)>(dlsym(RTLD_NEXT, "ibv_open_device"));
    ibv_context* context = real_open(device);
    if (context == nullptr) return nullptr;
    if (real_post_send == nullptr) {
        real_post_send = context->ops.post_send;
        real_poll_cq = context->ops.poll_cq;
    }
    if (context->ops.post_send == real_post_send) {
        context->ops.post_send = count_post_send;
        context->ops.poll_cq = count_poll_cq;
    }
    return context;
}
