#include <algorithm>
#include <chrono>
#include <cstdio>
#include <optional>
#include <thread>

#include "tools/fabric/diagnosis.hpp"
#include "tools/fabric/roles.hpp"

namespace rs::fabric {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t small_message = 64;
constexpr std::size_t bulk_message = 256 << 10;
// Inline, under and over a packet, and over the first and the largest window.
constexpr std::size_t verified_sizes[] = {1, 64, 1000, 4097, 65537, (1 << 20) + 1, (4 << 20) + 1};

double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

template <typename... Values>
std::string format(const char* layout, Values... values) {
    std::string text(std::snprintf(nullptr, 0, layout, values...), '\0');
    std::snprintf(text.data(), text.size() + 1, layout, values...);
    return text;
}

bool is_on_lane(const EndState& state) {
    return text_of(state.send_path) != "kernel" && text_of(state.receive_path) != "kernel";
}

class Client {
public:
    explicit Client(const Options& options) : options_(options), buffer_(bulk_message) {}

    int run() {
        int status = 0;
        try {
            connect();
            promote();
            verify();
            measure();
            say("");
            say(path_ == "shm" ? "Shared memory works. Both ends are on one host, so no fabric "
                                 "was checked."
                               : "The fabric works.");
            if (path_ == "iwarp") say("It is iWARP, so run programs with --via shm,rdma.");
        } catch (const Failure& failure) {
            say(format("%-9sFAILED: %s", step_, failure.problem.c_str()));
            say(format("%-9s%s", "remedy", failure.remedy.c_str()));
            status = 1;
        }
        share_report(status);
        return status;
    }

private:
    struct Ends {
        EndState client;
        EndState server;
    };

    void say(const std::string& line) {
        std::puts(tools::printable(line).c_str());
        report_ += line + "\n";
    }
    void passed(const std::string& what) { say(format("%-9sok: %s", step_, what.c_str())); }

    void share_report(int status) {
        if (!preloaded_) return;
        try {
            announce(Job::finish, Kind::plain, report_.size(), status)
                .send(std::as_bytes(std::span(report_)));
        } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): it has been printed here.
        }
    }

    // Returns the connection on which the job runs.
    const Connection& announce(Job job, Kind kind, std::size_t size, std::uint32_t count) {
        set_deadline(seconds_for_a_job);
        plain_->put(
            Request{job, static_cast<std::uint8_t>(kind), static_cast<std::uint32_t>(size), count});
        return kind == Kind::plain ? *plain_ : *preloaded_;
    }

    Ends look() {
        const Ends ends{state_of(*preloaded_),
                        announce(Job::state, Kind::plain, 1, 0).get<EndState>()};
        diagnosis_.hear(client_name_, ends.client);
        diagnosis_.hear(server_name_, ends.server);
        return ends;
    }

    void connect() {
        step_ = "connect";
        plain_.emplace(Connection::dial(options_.host, options_.port));
        greet(*plain_);
        preloaded_.emplace(Connection::dial(plain_->peer(), Kind::preloaded));
        client_name_ = plain_->local().text();
        server_name_ = plain_->peer().text();
        passed("TCP from " + client_name_ + " to " + server_name_);
    }

    void promote() {
        step_ = "promote";
        for (const auto start = Clock::now();;) {
            round_trip(Kind::preloaded, 16);
            const Ends ends = look();
            if (is_on_lane(ends.client) && is_on_lane(ends.server)) {
                path_ = text_of(ends.client.send_path);
                diagnosis_ = {};
                return passed("both directions are on " + path_);
            }
            if (diagnosis_.is_final() || seconds_since(start) > options_.wait)
                throw diagnosis_.failure();
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    }

    // Falling back to TCP would pass every other check. So the lane must have carried most of
    // what `work` moves.
    template <typename Work>
    void on_lane(Work work) {
        const auto carried = [](const Ends& ends) {
            return ends.client.lane_bytes_received.value() + ends.server.lane_bytes_received;
        };
        const std::uint64_t before = carried(look());
        moved_ = 0;
        work();
        if (carried(look()) - before >= moved_ - moved_ / 2) return;
        const Failure cause = diagnosis_.failure();
        throw Failure{"the stream went back to TCP: " + cause.problem, cause.remedy};
    }

    void verify() {
        step_ = "verify";
        on_lane([&] {
            for (const std::size_t size : verified_sizes) verify(size);
        });
        passed(format("%zu sizes from 1 B to %s, both ways", std::size(verified_sizes),
                      tools::byte_count(std::ranges::max(verified_sizes)).c_str()));
    }

    void verify(std::size_t size) {
        const std::vector<std::byte> sent = pattern(size, true);
        std::vector<std::byte> received(size);
        const Connection& connection = announce(Job::verify, Kind::preloaded, size, 1);
        connection.send(sent);
        connection.receive(received);
        const bool arrived = connection.get<std::uint8_t>() == 1;
        moved_ += 2 * size;
        if (arrived && received == pattern(size, false)) return;
        throw Failure{format("a message of %zu bytes reached %s with wrong bytes", size,
                             (arrived ? client_name_ : server_name_).c_str()),
                      "Do not use the library on this fabric. Report this, with the output of "
                      "rsocket-run --check on both hosts."};
    }

    // The median, in seconds.
    double round_trip(Kind kind, std::uint32_t count) {
        const Connection& connection = announce(Job::echo, kind, small_message, count);
        const std::span message(buffer_.data(), small_message);
        std::vector<double> times(count);
        for (double& time : times) {
            const auto start = Clock::now();
            connection.send(message);
            connection.receive(message);
            time = seconds_since(start);
        }
        moved_ += 2 * small_message * count;
        std::ranges::nth_element(times, times.begin() + count / 2);
        return times[count / 2];
    }

    // In bytes a second.
    double transfer(Job job, Kind kind, std::uint32_t count) {
        const auto start = Clock::now();
        const Connection& connection = announce(job, kind, bulk_message, count);
        if (job == Job::upload) {
            for (std::uint32_t i = 0; i < count; ++i) connection.send(buffer_);
            (void)connection.get<char>();
        } else {
            for (std::uint32_t i = 0; i < count; ++i) connection.receive(buffer_);
        }
        moved_ += bulk_message * count;
        return static_cast<double>(bulk_message * count) / seconds_since(start);
    }

    // Doubles the work until one run takes half of the time. The shorter runs are its warm-up.
    double figure(Job job, Kind kind) {
        for (std::uint32_t count = 1;; count *= 2) {
            const auto start = Clock::now();
            const double result =
                job == Job::echo ? round_trip(kind, count) : transfer(job, kind, count);
            if (seconds_since(start) >= options_.seconds / 2 || count >= 1U << 24) return result;
        }
    }

    void compare(Job job, const std::string& name) {
        const double tcp = figure(job, Kind::plain);
        double lane = 0;
        on_lane([&] { lane = figure(job, Kind::preloaded); });
        const char* layout = job == Job::echo ? "%-24s %12.1f us %12.1f us %8.2fx"
                                              : "%-24s %10.1f MB/s %10.1f MB/s %8.2fx";
        const double scale = job == Job::echo ? 1e6 : 1e-6;
        say(format(layout, name.c_str(), tcp * scale, lane * scale,
                   job == Job::echo ? tcp / lane : lane / tcp));
    }

    void measure() {
        step_ = "measure";
        say("");
        say(format("%-24s %15s %15s %9s", "", "TCP", path_.c_str(), "speed-up"));
        compare(Job::echo, "64 B round trip, median");
        compare(Job::upload, "to the waiting host");
        compare(Job::download, "from the waiting host");
    }

    const Options& options_;
    std::optional<Connection> plain_;
    std::optional<Connection> preloaded_;
    std::string client_name_;
    std::string server_name_;
    std::string path_;
    const char* step_ = "";
    std::string report_;
    Diagnosis diagnosis_;
    std::vector<std::byte> buffer_;
    // Bytes in both directions, since on_lane() began.
    std::uint64_t moved_ = 0;
};

}  // namespace

int run_client(const Options& options) {
    return Client(options).run();
}

}  // namespace rs::fabric
