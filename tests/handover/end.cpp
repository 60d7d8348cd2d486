#include "tests/handover/end.hpp"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "tests/support/lane.hpp"

namespace rs::test {
namespace {

char* no_environment[] = {nullptr};

// The command line of a holder without the library.
struct Successor {
    Successor(int socket, int control, int ledger)
        : words{helper("../handover/handover-end"), std::to_string(socket), std::to_string(control),
                std::to_string(ledger)} {}
    void exec() { execve(argv[0], argv, no_environment); }

    std::string words[4];
    char* argv[5] = {words[0].data(), words[1].data(), words[2].data(), words[3].data(), nullptr};
};

// A timer outlives exec, and its handler does not.
void stop_timer() {
    const itimerval never{};
    setitimer(ITIMER_REAL, &never, nullptr);
}

void reap(pid_t pid) {
    while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) continue;
}

class End {
public:
    End(int socket, int control, int ledger)
        : fd_(socket),
          control_(control),
          ledger_fd_(ledger),
          ledger_(*static_cast<Ledger*>(
              mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, ledger, 0))),
          random_(ledger_.seed + ledger_.sent) {}

    [[noreturn]] void serve(bool answers) {
        if (!answers && ledger_.has_elder) fork_elder();
        take_office();
        if (answers) answer();
        for (;;) {
            start_timer();
            const bool sends = !ledger_.write_is_shut && ledger_.send_error == 0;
            if (sends && ledger_.finishing && ledger_.sent == ledger_.send_limit) shut(SHUT_WR);
            const bool reads = ledger_.reading && ledger_.ending == Ledger::open;
            const bool writes = sends && ledger_.sent < ledger_.send_limit;
            if (wait((reads ? POLLIN : 0) | (writes ? POLLOUT : 0))) {
                obey();
                continue;
            }
            if (reads) receive_some();
            if (writes) send_some(std::min(random_.size(18), ledger_.send_limit - ledger_.sent));
        }
    }

private:
    void take_office() {
        ledger_.holder = getpid();
        set_.reset();
        timer_runs_ = false;
    }

    void start_timer() {
        if (!ledger_.with_signals || std::exchange(timer_runs_, true)) return;
        catch_signal(SIGALRM);
        const itimerval often{{0, 700}, {0, 700}};
        setitimer(ITIMER_REAL, &often, nullptr);
    }

    void answer() const {
        while (write(control_, "k", 1) != 1 && errno == EINTR) continue;
    }

    // Whether a command is waiting.
    bool wait(int events) {
        pollfd fds[] = {{control_, POLLIN, 0},
                        {events != 0 ? fd_ : -1, static_cast<short>(events), 0}};
        if (blind_) {
            unseen_call(SYS_ppoll, word(+fds), 2);
        } else if (!ledger_.by_epoll || events == 0) {
            poll(fds, 2, -1);
        } else {
            if (!set_) {
                set_.emplace().add(control_, EPOLLIN);
                set_->add(fd_, events);
            }
            set_->modify(fd_, events);
            epoll_event ready[2]{};
            epoll_wait(set_->fd, ready, 2, -1);
            return ready[0].data.fd == control_ || ready[1].data.fd == control_;
        }
        return fds[0].revents != 0;
    }

    void receive_some() {
        buffer_.resize(1 << 18);
        const auto size = static_cast<long>(random_.size(18));
        const long got =
            blind_
                ? result(unseen_call(SYS_recvfrom, fd_, word(buffer_.data()), size, MSG_DONTWAIT))
                : result(recv(fd_, buffer_.data(), size, MSG_DONTWAIT));
        if (got > 0) {
            verify(ledger_.received, {buffer_.data(), static_cast<std::size_t>(got)});
            ledger_.received += got;
        } else if (got != -EAGAIN) {
            ledger_.ending = got;
        }
    }

    bool send_some(std::size_t size) {
        const std::string_view bytes = pattern(ledger_.sent, size);
        const std::uint64_t before = blind_ ? 0 : info(fd_).lane_sent;
        constexpr int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
        const long sent =
            blind_
                ? result(unseen_call(SYS_sendto, fd_, word(bytes.data()), std::ssize(bytes), flags))
                : result(send(fd_, bytes.data(), bytes.size(), flags));
        if (sent > 0) ledger_.sent += sent;
        if (sent > 0 && !blind_ && info(fd_).lane_sent > before) ledger_.lane_bytes += sent;
        if (sent < 0 && sent != -EAGAIN) ledger_.send_error = sent;
        return sent > 0;
    }

    void shut(int how) {
        shutdown(fd_, how);
        if (how != SHUT_RD) ledger_.write_is_shut = true;
        if (how != SHUT_WR) ledger_.read_is_shut = true;
    }

    void obey() {
        Command command;
        const long got = result(read(control_, &command, sizeof command));
        if (got == -EINTR) return;
        if (got != sizeof command) _exit(0);
        if (command.kind == Command::Kind::count)
            ledger_.arrived = ledger_.received + ioctl_value(fd_, FIONREAD);
        if (command.kind == Command::Kind::lead) {
            lead_promotion(fd_);
            take(fd_, 1);  // so that it has nothing in flight
        }
        if (command.kind == Command::Kind::follow) {
            follow_promotion(fd_);
            put(fd_, ".");
        }
        if (command.kind == Command::Kind::fill || command.kind == Command::Kind::settle) {
            // A reader that is reading might keep up for ever.
            const std::uint64_t most = ledger_.sent + (12 << 20);
            for (int waits = command.kind == Command::Kind::settle ? 3 : 0; waits >= 0; --waits) {
                while (ledger_.sent < most && send_some(65536)) continue;
                if (waits != 0) sleep_ms(40);
            }
            ledger_.send_limit = ledger_.sent.load();
        }
        if (command.kind == Command::Kind::occasion) act(command.occasion);
        answer();
    }

    // It sleeps, holding the socket, until the parent wakes it to take over.
    void fork_elder() {
        Pipe gate;
        if (must(fork(), "fork") != 0) {
            elder_ = std::move(gate.in);
            return;
        }
        gate.in.close();
        char woken = 0;
        if (read(gate.out, &woken, 1) != 1) _exit(0);
        if (woken != 'w') await_parent(woken == 's' ? 'T' : 'Z');
        take_office();
        events_now(fd_);
        answer();
    }

    // Until the last holder has stopped, or died.
    void await_parent(char state) const {
        expect(eventually([&] { return is_in_state(ledger_.holder, state); }), "the parent's end");
    }

    [[noreturn]] static void retire(int signal) {
        if (signal != 0) raise(signal);
        stop_timer();
        sleep_forever();
    }

    // Returns in the child, once the parent has done `last_act`.
    template <typename Act>
    void leave_to_child(char state, Act last_act) {
        Pipe gate;
        if (must(fork(), "fork") != 0) {
            if (state == 0) last_act();
            gate.in.close();
            if (state != 0) last_act();
            retire(0);
        }
        gate.in.close();
        char nothing = 0;
        expect(read(gate.out, &nothing, 1) == 0, "the parent's word");
        if (state != 0) await_parent(state);
        take_office();
        events_now(fd_);
    }

    [[noreturn]] void wake_elder(char how, int signal) {
        expect(write(elder_, &how, 1) == 1, "the elder to wake");
        retire(signal);
    }

    [[noreturn]] void pass() {
        const UnixPair channel;
        fcntl(channel.b, F_SETFD, 0);
        fcntl(fd_, F_SETFD, FD_CLOEXEC);
        Successor successor(-channel.b, control_, ledger_fd_);
        pid_t pid = 0;
        posix_spawn(&pid, successor.argv[0], nullptr, nullptr, successor.argv, no_environment);
        send_descriptor(channel.a, fd_);
        close(fd_);
        retire(0);
    }

    void act(Occasion occasion);

    int fd_;
    int control_;
    int ledger_fd_;
    Ledger& ledger_;
    Random random_;
    std::string buffer_;
    std::optional<Epoll> set_;
    Fd elder_;
    bool blind_ = false;
    bool timer_runs_ = false;
};

void End::act(Occasion occasion) {
    Successor successor(fd_, control_, ledger_fd_);
    pid_t pid = 0;
    switch (occasion) {
        case Occasion::nothing:
            return;
        case Occasion::request:
            if (!info(fd_).reason.empty() || info(fd_).send_path != "kernel") request_return(fd_);
            return;
        case Occasion::seteuid:
            must(seteuid(geteuid()), "seteuid");
            return;
        case Occasion::out_of_descriptors:
            exhaust_descriptors();
            return;
        case Occasion::smaller_buffer:
            return set_option(fd_, SOL_SOCKET, SO_SNDBUF, 8192);
        case Occasion::low_water:
            set_option(fd_, SOL_SOCKET, SO_RCVLOWAT, 2);
            return set_option(fd_, SOL_SOCKET, SO_RCVLOWAT, 1);
        case Occasion::system:
            return expect(system("") == 0, "a command");
        case Occasion::fork_and_exec_other:
            if ((pid = fork()) == 0) _exit(execle("/bin/true", "true", nullptr, no_environment));
            return reap(pid);
        case Occasion::vfork_and_exec_other:
            if ((pid = vfork()) == 0) _exit(execle("/bin/true", "true", nullptr, no_environment));
            return reap(pid);
        case Occasion::failed_exec:
            fcntl(fd_, F_SETFD, FD_CLOEXEC);
            execl("/nonexistent", "none", nullptr);
            fcntl(fd_, F_SETFD, 0);
            return;
        case Occasion::fork_idle_child:
            if (fork() == 0) retire(0);
            return;
        case Occasion::child_takes_over:
            return leave_to_child(0, [] {});
        case Occasion::child_after_close:
            return leave_to_child(0, [this] { close(fd_); });
        case Occasion::child_after_exit:
            return leave_to_child('Z', [] { _exit(0); });
        case Occasion::child_after_stop:
            return leave_to_child('T', [] { raise(SIGSTOP); });
        case Occasion::child_after_kill:
            return leave_to_child('Z', [] { raise(SIGKILL); });
        case Occasion::elder_child:
            wake_elder('w', 0);
        case Occasion::elder_child_after_stop:
            wake_elder('s', SIGSTOP);
        case Occasion::elder_child_after_kill:
            wake_elder('k', SIGKILL);
        case Occasion::fdopen:
            expect(fdopen(fd_, "r+") != nullptr, "a stream");
            blind_ = true;
            return;
        case Occasion::seccomp:
            return install_filter({SYS_reboot}, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
        case Occasion::exec:
            stop_timer();
            return successor.exec();
        case Occasion::spawn:
            posix_spawn(&pid, successor.argv[0], nullptr, nullptr, successor.argv, no_environment);
            retire(0);
        case Occasion::fork_and_exec:
            if (fork() == 0) successor.exec();
            retire(0);
        case Occasion::pass:
            pass();
        case Occasion::shut_write:
            return shut(SHUT_WR);
        case Occasion::shut_read:
            return shut(SHUT_RD);
        case Occasion::shut_both:
            return shut(SHUT_RDWR);
        case Occasion::close:
            close(fd_);
            answer();
            retire(0);
        case Occasion::exit:
            _exit(0);
        case Occasion::exec_and_close:
            stop_timer();
            fcntl(fd_, F_SETFD, FD_CLOEXEC);
            execle("/bin/true", "true", nullptr, no_environment);
    }
}

}  // namespace

void serve_end(int socket, int control, int ledger, bool answers) {
    try {
        End(socket < 0 ? receive_descriptor(-socket).release() : socket, control, ledger)
            .serve(answers);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "an end failed: %s\n", error.what());
        _exit(1);
    }
}

}  // namespace rs::test
