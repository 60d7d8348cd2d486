#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "config/report.hpp"
#include "tests/unit/catch.hpp"

namespace rs::config {
namespace {

using namespace std::string_literals;

class Directory {
public:
    Directory() { REQUIRE(mkdtemp(path_.data()) != nullptr); }
    ~Directory() {
        for (const std::string& file : files_) std::remove(file.c_str());
        rmdir(path_.c_str());
    }

    std::string file(const char* name) { return files_.emplace_back(path_ + "/" + name); }
    void write(const char* name, const std::string& text) {
        std::FILE* out = std::fopen(file(name).c_str(), "w");
        REQUIRE(std::fwrite(text.data(), 1, text.size(), out) == text.size());
        std::fclose(out);
    }
    Settings load(const char* program = "nginx", std::vector<const char*> environment = {}) {
        const std::string directory = "RS_CONFIG_DIR=" + path_;
        environment.push_back(directory.c_str());
        environment.push_back(nullptr);
        return config::load(program, environment.data());
    }

private:
    std::string path_ = "/tmp/rs-config-XXXXXX";
    std::vector<std::string> files_;
};

Settings with_rules(const std::string& text, const char* program = "nginx",
                    const std::vector<const char*>& environment = {}) {
    Directory directory;
    directory.write("preload_config", text);
    return directory.load(program, environment);
}

const Policy* tcp(const Settings& settings) {
    return settings.policy_for(AF_INET, SOCK_STREAM, 0);
}

const Policy* udp(const Settings& settings) {
    return settings.policy_for(AF_INET, SOCK_DGRAM, 0);
}

bool warns(const Settings& settings, const std::string& words) {
    for (const std::string& warning : settings.warnings) {
        if (warning.find(words) != std::string::npos) return true;
        UNSCOPED_INFO(warning);
    }
    return false;
}

std::string utf16(const std::string& text, bool big_endian) {
    std::string wide;
    for (const char c : text) wide += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
    return wide;
}

bool excludes(const Settings& settings, std::uint16_t local, std::uint16_t port, const char* peer) {
    Ends ends{local, port, {}};
    REQUIRE(inet_pton(AF_INET6, peer, &ends.peer) == 1);
    return settings.policy_between(AF_INET6, SOCK_STREAM, ends)->excludes();
}

TEST_CASE("config: port= matches either end, and peer= the peer", "[config]") {
    const auto excluding = [](const std::string& options) {
        Settings settings = with_rules("* * * * " + options + " via=none\n* * * *");
        CHECK(settings.warnings.empty());
        CHECK(tcp(settings)->undecided == AF_INET);
        CHECK_FALSE(settings.policy_for(AF_IB, SOCK_STREAM, 0)->excludes());
        return settings;
    };
    const Settings ports = excluding("PORT = 80, 6000-6010 port=65535");
    for (const std::uint16_t port : {80, 6000, 6010, 65535})
        CHECK((excludes(ports, port, 1, "::1") && excludes(ports, 1, port, "::1")));
    CHECK_FALSE(excludes(ports, 5999, 6011, "::1"));

    const Settings peers = excluding("peer=10.1.2.3/9,192.0.2.7,[fd00::1]/65,::ffff:11.0.0.0/104");
    for (const char* peer :
         {"::ffff:10.127.0.1", "::ffff:192.0.2.7", "fd00::7fff:0:0:9", "::ffff:11.1.1.1"})
        CHECK(excludes(peers, 1, 2, peer));
    for (const char* peer :
         {"::ffff:10.128.0.1", "::ffff:192.0.2.6", "fd00::8000:0:0:9", "::10.1.2.3"})
        CHECK_FALSE(excludes(peers, 1, 2, peer));

    CHECK_FALSE(excludes(excluding("peer=::/0"), 1, 2, "::ffff:10.0.0.1"));
    CHECK_FALSE(excludes(excluding("peer=0.0.0.0/0"), 1, 2, "::1"));
    const Settings both = excluding("port=80 peer=::1");
    CHECK(excludes(both, 80, 2, "::1"));
    CHECK_FALSE((excludes(both, 81, 2, "::1") || excludes(both, 80, 2, "::2")));
}

TEST_CASE("config: a bad port or peer keeps the line's programs on the kernel", "[config]") {
    for (const std::string option : {"port",
                                     "port=",
                                     "port=0",
                                     "port=65536",
                                     "port=redis",
                                     "port=9-8",
                                     "port=-8",
                                     "port=8-",
                                     "port=1-2-3",
                                     "port=80,,81",
                                     "port=80;81",
                                     "port=80 81",
                                     "port=80, via=none",
                                     "port=\"80\"",
                                     "ports=80",
                                     "peer=",
                                     "peer=db1",
                                     "peer=10.0.0",
                                     "peer=10.0.0.0/33",
                                     "peer=10.0.0.0/",
                                     "peer=10.0.0.1:80",
                                     "peer=::/129",
                                     "peer=10.0.0.*",
                                     "peer=fe80::1%eth0",
                                     "peer=010.0.0.1"}) {
        CAPTURE(option);
        const std::string text = "nginx * * * " + option + "\n* * * *";
        CHECK(warns(with_rules(text), "preload_config:1: "));
        CHECK(tcp(with_rules(text))->excludes());
        CHECK_FALSE(tcp(with_rules(text, "redis"))->excludes());
    }
    CHECK(warns(with_rules("* IB * * port=80"), "'IB'"));
}

TEST_CASE("config: only a rule that comes first leaves a socket undecided", "[config]") {
    const Settings settings = with_rules(
        "* * DGRAM * handshake=native\n* * * * port=80 via=none\n* * * * handshake=native");
    CHECK(udp(settings)->undecided == 0);
    CHECK(udp(settings)->handshake == Handshake::native);
    CHECK(tcp(settings)->handshake == Handshake::automatic);
    CHECK(warns(settings, "preload_config:2: the handshake is chosen before"));
}

TEST_CASE("config: no rules match every TCP and UDP socket", "[config]") {
    for (const Settings& settings : {Directory().load(), with_rules(""), with_rules(" # x\n\n")}) {
        CHECK(settings.warnings.empty());
        REQUIRE(tcp(settings) != nullptr);
        CHECK(tcp(settings)->handshake == Handshake::automatic);
        CHECK((tcp(settings)->via_shm && tcp(settings)->via_rdma && !tcp(settings)->via_given));
        CHECK(settings.policy_for(AF_INET6, SOCK_DGRAM, IPPROTO_UDP) != nullptr);
        CHECK(settings.policy_for(AF_IB, SOCK_STREAM, 0) != nullptr);
        CHECK(settings.policy_for(AF_UNIX, SOCK_STREAM, 0) == nullptr);
        CHECK(settings.policy_for(AF_INET, SOCK_RAW, IPPROTO_TCP) == nullptr);
        CHECK(settings.policy_for(AF_INET, SOCK_STREAM, IPPROTO_SCTP) == nullptr);
        CHECK(settings.policy_for(AF_INET, SOCK_DGRAM, IPPROTO_ICMP) == nullptr);
    }
    CHECK_NOTHROW(load(nullptr, nullptr));
}

TEST_CASE("config: the program is a prefix of the base name", "[config]") {
    CHECK(tcp(with_rules("redis * * *", "/usr/bin/redis-server")) != nullptr);
    CHECK(tcp(with_rules("REDIS * * *", "./Redis")) != nullptr);
    CHECK(tcp(with_rules("redis-server * * *", "redis")) == nullptr);
    CHECK(tcp(with_rules("redis * * *", "/opt/redis/server")) == nullptr);
    CHECK(tcp(with_rules("redis * * *", "")) == nullptr);
}

TEST_CASE("config: columns, aliases and socket flags", "[config]") {
    const Settings settings = with_rules("* pf_inet6 SOCK_STREAM IPPROTO_TCP\n* AF_IB * *");
    CHECK(settings.warnings.empty());
    CHECK(settings.policy_for(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0) != nullptr);
    CHECK(settings.policy_for(AF_INET6, SOCK_STREAM, IPPROTO_TCP) != nullptr);
    CHECK(settings.policy_for(AF_INET6, SOCK_DGRAM, 0) == nullptr);
    CHECK(settings.policy_for(AF_IB, SOCK_STREAM, 0) != nullptr);
    CHECK(tcp(settings) == nullptr);
    CHECK(udp(with_rules("* * * udp")) != nullptr);
    CHECK(tcp(with_rules("* * * udp")) == nullptr);
}

TEST_CASE("config: the first rule wins, and variables beat it", "[config]") {
    const std::string rules =
        "nginx * STREAM * handshake=native via=rdma require=yes promote_after=7\n"
        "* * * * via=none\n"
        "* * DGRAM * via=shm\n";
    const Settings plain = with_rules(rules);
    CHECK(tcp(plain)->handshake == Handshake::native);
    CHECK((!tcp(plain)->via_shm && tcp(plain)->via_rdma && tcp(plain)->via_given));
    CHECK(tcp(plain)->require);
    CHECK(tcp(plain)->promote_after == 7U);
    CHECK((!udp(plain)->via_shm && !udp(plain)->via_rdma));
    CHECK(plain.defaults.handshake == Handshake::automatic);

    const Settings set =
        with_rules(rules, "nginx", {"RS_HANDSHAKE=AUTO\r", "RS_REQUIRE=0", "RS_PROMOTE_AFTER=0"});
    CHECK(set.warnings.empty());
    CHECK(tcp(set)->handshake == Handshake::automatic);
    CHECK(!tcp(set)->require);
    CHECK(!tcp(set)->via_shm);
    CHECK(tcp(set)->promote_after == 0U);
    CHECK(set.defaults.promote_after == 0U);
}

TEST_CASE("config: files read the same however they were saved", "[config]") {
    const std::string rule = "nginx INET STREAM TCP via=shm,rdma promote_after=5";
    const std::string variants[] = {
        rule,
        "# one\r\n" + rule + "\r\n",
        "# one\r" + rule + "\r",
        "\xef\xbb\xbf" + rule + "\n",
        "\xff\xfe" + utf16("# one\r\n" + rule + "\r\n", false),
        "\xfe\xff" + utf16(rule, true),
        utf16(rule, false),
        "\tnginx\tINET \t STREAM\xc2\xa0TCP\tvia=shm,rdma\tpromote_after=5\t\n\x1a",
        "NGINX inet Stream tcp VIA=RDMA,Shm Promote_After=5",
        "nginx INET STREAM TCP via = shm, rdma promote-after= 5",
        "   # caf\xe9\n\n  " + rule + "  # why\n",
        rule + "# why",
        "#" + std::string(5000, 'x') + " * * * *\n" + std::string(5000, ' ') + rule,
    };
    for (const std::string& text : variants) {
        INFO(text.substr(0, 80));
        const Settings settings = with_rules(text);
        CHECK(settings.warnings.empty());
        CHECK(udp(settings) == nullptr);
        REQUIRE(tcp(settings) != nullptr);
        CHECK((tcp(settings)->via_shm && tcp(settings)->via_rdma && tcp(settings)->via_given));
        CHECK(tcp(settings)->promote_after == 5U);
    }
}

TEST_CASE("config: a bad line excludes its program, naming file, line and word", "[config]") {
    const std::pair<std::string, std::string> cases[] = {
        {"nginx INET4 * *", "unknown domain 'INET4'"},
        {"nginx AF_ * *", "unknown domain 'AF_'"},
        {"nginx * STEAM *", "unknown type 'STEAM'"},
        {"nginx * * sctp", "unknown protocol 'sctp'"},
        {"nginx * STREAM", "no protocol after 'STREAM'"},
        {"nginx * STREAM UDP", "protocol 'UDP' does not go"},
        {"/usr/sbin/nginx * * *", "bad program '/usr/sbin/nginx'"},
        {"ngin* * * *", "bad program 'ngin*'"},
        {"nginx * * * fast", "unknown option 'fast'"},
        {"nginx * * * via=", "unknown lane ''"},
        {"nginx * * * via=shm,none", "unknown lane 'none'"},
        {"nginx * * * handshake=nativ", "unknown handshake 'nativ'"},
        {"nginx * * * require=maybe", "unknown value of require 'maybe'"},
        {"nginx * * * promote_after=-1", "bad number of calls '-1'"},
        {"nginx * * * promote_after=4294967296", "bad number of calls '4294967296'"},
        {"nginx * * * promote_after=18446744073709551617", "bad number of calls"},
        {"nginx \x1b[2J\0 * *"s, "unknown domain '\\x1b[2J\\x00'"},
    };
    for (const auto& [line, words] : cases) {
        INFO(line);
        const Settings mixed = with_rules("# one\r\n" + line + "\r\n* * DGRAM *\r\n");
        CHECK(warns(mixed, "/preload_config:2: " + words));
        CHECK((tcp(mixed)->excludes() && udp(mixed)->excludes()));
        CHECK(!udp(with_rules(line + "\n* * DGRAM *", "redis"))->excludes());
    }
}

TEST_CASE("config: an exclusion holds however its name was typed", "[config]") {
    for (const std::string name :
         {"\"nginx\"",   "'nginx'",       "\u201cnginx\u201d", "`nginx`",     "[nginx]",
          "nginx:",      "nginx,sshd",    "sshd,nginx",        "sshd, nginx", "sshd nginx",
          "sshd|nginx",  "sshd;nginx",    "nginx\xa0",         "\u200enginx", "ngi\u00adnx",
          "nginx\u2003", "./nginx",       "/usr/sbin/nginx",   "*gin*",       "n?inx",
          "^nginx$",     "C:\\bin\\nginx"}) {
        INFO(name);
        const std::string rules = name + " * * * via=none\n* * * *\n";
        const Settings named = with_rules(rules);
        CHECK(tcp(named)->excludes());
        CHECK(warns(named, "/preload_config:1: "));
        CHECK(!tcp(with_rules(rules, "redis"))->excludes());
    }
    for (const std::string line :
         {"* * * * via=non", "\"*\" * * * via=none", "\u2217 * * * via=none"})
        CHECK(tcp(with_rules(line + "\n* * * *"))->excludes());
    for (const char* name : {"caf\u00e9", "\u670d\u52a1", "g++", "a:b"}) {
        const Settings settings = with_rules(name + " * * *"s, name);
        CHECK(settings.warnings.empty());
        CHECK(!tcp(settings)->excludes());
    }
}

TEST_CASE("config: a variable that undoes an exclusion says so", "[config]") {
    const std::string rules = "nginx * * * via=none\n* * * *";
    const Settings undone = with_rules(rules, "nginx", {"RS_VIA=shm"});
    CHECK(tcp(undone)->via_shm);
    CHECK(warns(undone, "overrides the exclusion at "));
    CHECK(with_rules(rules, "redis", {"RS_VIA=shm"}).warnings.empty());
}

TEST_CASE("config: huge and odd files match nothing, and stay cheap", "[config]") {
    std::string rules;
    while (rules.size() < 1 << 20) rules += "* * * *\n";
    CHECK(with_rules(rules).matches.size() == 1);
    const Settings huge = with_rules(rules + "\n");
    CHECK(huge.matches.empty());
    CHECK(warns(huge, "larger than 1 MiB"));

    std::string noise;
    for (int i = 0; i < 1000; ++i) noise += "x\n";
    CHECK(with_rules(noise).warnings.size() == 12);
    CHECK(warns(with_rules(noise), "990 more bad lines"));

    Directory fifo;
    REQUIRE(mkfifo(fifo.file("preload_config").c_str(), 0600) == 0);
    CHECK(fifo.load().matches.empty());
    CHECK(warns(fifo.load(), "not a regular file"));

    Directory masked;
    REQUIRE(symlink("/dev/null", masked.file("preload_config").c_str()) == 0);
    CHECK(masked.load().warnings.empty());
    CHECK(tcp(masked.load()) != nullptr);

    const char* missing[] = {"RS_CONFIG_DIR=/no/such/place", nullptr};
    CHECK(warns(load("x", missing), "there is no directory /no/such/place"));
}

TEST_CASE("config: tunables", "[config]") {
    Directory directory;
    directory.write("mem_default", "262144\n");
    directory.write("wmem_default", "\xef\xbb\xbf# bytes\r\n 65536 # enough\r\n");
    directory.write("sqsize_default", "100");
    directory.write("rqsize_default", "200");
    directory.write("inline_default", "0");
    directory.write("iomap_size", "300");
    directory.write("polling_time", "0");
    const Settings good =
        directory.load("x", {"RS_SQ_SIZE=128", "RS_RQ_SIZE=0", "RDMAV_FORK_SAFE=1"});
    CHECK(good.warnings.empty());
    CHECK(good.tunables.receive_bytes == 262144U);
    CHECK(good.tunables.send_bytes == 65536U);
    CHECK(good.tunables.sq_size == 128);
    CHECK(good.tunables.rq_size == 200);
    CHECK(good.tunables.inline_size == 0);
    CHECK(good.tunables.iomap_size == 300);
    CHECK(good.tunables.polling_time_us == 0U);
    CHECK(good.tunables.fork_mode);

    directory.write("mem_default", "\n128K");
    directory.write("sqsize_default", "70000");
    directory.write("rqsize_default", "20\n30");
    const Settings bad = directory.load("x", {"RS_INLINE=-1", "RDMAV_FORK_SAFE=0"});
    CHECK(warns(bad, "/mem_default:2: bad number '128K'"));
    CHECK(!bad.tunables.receive_bytes);
    CHECK(warns(bad, "/sqsize_default:1: '70000' is outside 16 to 65534"));
    CHECK(bad.tunables.sq_size == 65534);
    CHECK(warns(bad, "/rqsize_default:2: a second value, '30'"));
    CHECK(warns(bad, "RS_INLINE: bad number '-1'"));
    CHECK(!bad.tunables.fork_mode);
}

TEST_CASE("config: logging variables, bad values and misspellings", "[config]") {
    Directory directory;
    const Settings good = directory.load(
        "x", {"RS_LOG=debug", "RS_LOG_FILE=/a b", "RS_STATS=1", "RS_VIA=", "RS_SESSION_PORT=1"});
    CHECK(good.warnings.empty());
    CHECK(good.log_level == LogLevel::debug);
    CHECK(good.log_file == "/a b");
    CHECK(good.print_stats);

    const Settings bad = directory.load("x", {"RS_LOG=loud", "RS_VIA=tcp", "RS_HANDSAHKE=native"});
    CHECK(warns(bad, "RS_LOG: unknown level 'loud'"));
    CHECK(warns(bad, "RS_VIA: unknown lane 'tcp'"));
    CHECK(warns(bad, "'RS_HANDSAHKE' (did you mean RS_HANDSHAKE?)"));
    CHECK(tcp(bad)->excludes());
}

}  // namespace
}  // namespace rs::config
