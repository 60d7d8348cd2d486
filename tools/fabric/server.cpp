#include <algorithm>
#include <cstdio>
#include <sstream>

#include "tools/fabric/protocol.hpp"
#include "tools/fabric/roles.hpp"

namespace rs::fabric {
namespace {

Connection accept_client(const Options& options) {
    const Listener listener(options.bind, options.port);
    const std::string port =
        options.port == Options().port ? "" : "--port " + std::to_string(options.port) + " ";
    std::printf(
        "Waiting. On the other host, run: rsocket-fabric %s%s\n", port.c_str(),
        options.bind.empty() ? "THIS-HOSTS-RDMA-ADDRESS" : tools::printable(options.bind).c_str());
    return listener.accept();
}

// On the same port, so that a firewall needs only one.
Connection accept_second(const Connection& first) {
    const Listener listener(first.local(), Kind::preloaded);
    greet(first);
    return listener.accept();
}

void do_job(const Request& request, const Connection& connection, std::span<std::byte> message) {
    const std::uint32_t count = request.count;
    switch (request.job) {
        case Job::echo:
            for (std::uint32_t i = 0; i < count; ++i) {
                connection.receive(message);
                connection.send(message);
            }
            return;
        case Job::upload:
            for (std::uint32_t i = 0; i < count; ++i) connection.receive(message);
            return connection.put('.');
        case Job::download:
            for (std::uint32_t i = 0; i < count; ++i) connection.send(message);
            return;
        case Job::verify:
            connection.receive(message);
            connection.send(pattern(message.size(), false));
            return connection.put<std::uint8_t>(
                std::ranges::equal(message, pattern(message.size(), true)) ? 1 : 0);
        default:
            throw Failure{"the other end sent an unknown request",
                          "Install the same release on both hosts."};
    }
}

void print_report(std::span<const std::byte> text) {
    std::istringstream lines(std::string(reinterpret_cast<const char*>(text.data()), text.size()));
    for (std::string line; std::getline(lines, line);) std::puts(tools::printable(line).c_str());
}

}  // namespace

int run_server(const Options& options) {
    const Connection plain = accept_client(options);
    const Connection preloaded = accept_second(plain);
    std::vector<std::byte> buffer(largest_message, std::byte{1});
    for (;;) {
        set_deadline(seconds_for_a_job);
        const auto request = plain.get<Request>();
        if (request.size == 0 || request.size > buffer.size())
            throw Failure{"the other end sent a bad size",
                          "Install the same release on both hosts."};
        const std::span message(buffer.data(), request.size.value());
        if (request.job == Job::finish) {
            plain.receive(message);
            print_report(message);
            return request.count == 0 ? 0 : 1;
        }
        if (request.job == Job::state) {
            plain.put(state_of(preloaded));
        } else {
            do_job(request, request.preloaded != 0 ? preloaded : plain, message);
        }
    }
}

}  // namespace rs::fabric
