#include "tests/handover/director.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/lane.hpp"

namespace rs::test {

Actor::Actor() : memory_(must(memfd_create("ledger", 0), "memfd_create")) {
    must(ftruncate(memory_, sizeof(Ledger)), "ftruncate");
    ledger_ = new (mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, memory_, 0))
        Ledger{};
}

Actor::~Actor() {
    kill();
    munmap(ledger_, sizeof(Ledger));
}

void Actor::start(Listener& listener, bool dials, bool library) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    UnixPair channel;
    std::fflush(nullptr);
    group_ = must(fork(), "fork");
    setpgid(group_, group_);
    if (group_ != 0) {
        control_ = std::move(channel.a);
        return;
    }
    channel.a.close();
    fcntl(channel.b, F_SETFD, 0);
    set_limit(RLIMIT_NOFILE, 256);
    Fd socket;
    if (dials) {
        socket = library ? dial(listener.address) : dial_unseen(listener.address);
    } else {
        socket =
            library ? listener.accept() : Fd(must(unseen_call(SYS_accept, listener.fd), "accept"));
    }
    listener.fd.close();
    fcntl(socket, F_SETFD, 0);
    for (const int name : {SO_SNDBUF, SO_RCVBUF}) {
        if (ledger_->small_buffers) set_option(socket, SOL_SOCKET, name, 65536);
    }
    serve_end(socket, channel.b, memory_, false);
}

void Actor::tell(Command command) const {
    expect(::send(control_, &command, sizeof command, MSG_NOSIGNAL) == sizeof command,
           "an end that lives");
}

void Actor::await(Command command) {
    if (command.occasion > Occasion::close) {
        expect(eventually([&] { return is_in_state(ledger_->holder, 'Z'); }), "an exit");
        return kill();
    }
    pollfd answer{control_, POLLIN, 0};
    char byte = 0;
    if (poll(&answer, 1, patience_ms) != 1 || read(control_, &byte, 1) != 1)
        fail("no answer from the end that " + describe());
    if (command.occasion == Occasion::close) kill();
}

void Actor::send(std::uint64_t count) {
    ledger_->send_limit = ledger_->sent + count;
    order({});
    expect(eventually([&] { return ledger_->sent == ledger_->send_limit; }), "a send");
}

void Actor::await_arrival(std::uint64_t count) {
    const auto arrived = [&] {
        order({Command::Kind::count});
        return ledger_->arrived >= count;
    };
    expect(eventually(arrived), "the bytes to arrive");
}

void Actor::stop() const {
    ::kill(-group_, SIGSTOP);
    expect(eventually([&] { return is_in_state(ledger_->holder, 'T'); }), "a stop");
}

void Actor::resume() const {
    if (is_open()) ::kill(-group_, SIGCONT);
}

void Actor::kill() {
    if (!is_open()) return;
    ::kill(-group_, SIGKILL);
    while (waitpid(-group_, nullptr, 0) > 0) continue;
    group_ = 0;
}

std::string Actor::describe() const {
    return "sent " + std::to_string(ledger_->sent) + " of " + std::to_string(ledger_->send_limit) +
           " (error " + std::to_string(ledger_->send_error) + ") and received " +
           std::to_string(ledger_->received) + " (ending " + std::to_string(ledger_->ending) + ")";
}

void Scene::connect(bool library) {
    Listener listener;
    a.start(listener, false, library);
    b.start(listener, true, library);
    if (library && lane_expected()) {
        b.tell({Command::Kind::follow});
        a.order({Command::Kind::lead});
        b.await({});
    }
    a.order({});
    b.order({});
}

void Scene::finish() {
    for (Actor* end : {&a, &b}) {
        if (!end->is_open()) continue;
        (*end)->reading = (*end)->finishing = true;
        end->order({});
    }
    const auto has_ended = [](const Actor& end) {
        return !end.is_open() || end->ending != Ledger::open;
    };
    if (!eventually([&] { return has_ended(a) && has_ended(b); })) fail("a hang: " + describe());
}

Outcome Scene::outcome(const Actor& reader, const Actor& writer) {
    if (!reader.is_open()) return {true, true};
    return {reader->received >= writer->sent,
            reader->ending == 0 && reader->send_error != -ECONNRESET};
}

std::string Scene::describe() const {
    return "a " + a.describe() + "; b " + b.describe();
}

bool lane_is_remote() {
    return result_of_death() != 0;
}

}  // namespace rs::test
