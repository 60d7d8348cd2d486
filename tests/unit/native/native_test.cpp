#include <arpa/inet.h>
#include <rdma/rsocket.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "core/native/ib_address.hpp"
#include "core/native/names.hpp"
#include "core/native/options.hpp"
#include "tests/unit/catch.hpp"

namespace rs::native {
namespace {

constexpr std::uint64_t all_bits = ~std::uint64_t{0};

ib_addr gid(const char* text) {
    ib_addr result{};
    inet_pton(AF_INET6, text, &result);
    return result;
}

const Port roce{false, gid("fe80::1"), 7};
const Port second_roce{false, gid("fe80::2"), 9};
const Port infiniband{true, gid("fe80::2:c903:0:1"), 0};

struct Mapped {
    int error;
    sockaddr_storage address;

    [[nodiscard]] std::string text() const { return to_ip(address).text().data(); }
};

Mapped map(const std::vector<Port>& ports, const char* text, std::uint64_t service = 0x01060050,
           std::uint64_t mask = all_bits, End end = End::local) {
    const sockaddr_ib given{AF_IB, 0x0180, 0, gid(text), htobe64(service), htobe64(mask), 0};
    Mapped mapped{};
    mapped.error = ib_to_cm(reinterpret_cast<const sockaddr*>(&given), sizeof given, end, ports,
                            mapped.address);
    return mapped;
}

TEST_CASE("on RoCE a GID is an IP address, and a service id is a port", "[native]") {
    CHECK(map({roce}, "::ffff:10.0.0.1").text() == "10.0.0.1:80");
    CHECK(map({roce}, "fd77::2").text() == "[fd77::2]:80");
    CHECK(map({roce}, "::", 0x01060050, ~0xffffULL).text() == "[::]:0");
    CHECK(map({roce}, "::", 0, 0).text() == "[::]:0");
    CHECK(map({roce}, "fd77::2", 0x01060050, 0, End::remote).text() == "[fd77::2]:80");
    CHECK(map({roce}, "fd77::2", 0x013f0050).error == -EINVAL);
}

TEST_CASE("a link-local GID gets its port's interface", "[native]") {
    const auto interface = [](const char* text) {
        const Mapped mapped = map({roce, second_roce}, text);
        return reinterpret_cast<const sockaddr_in6&>(mapped.address).sin6_scope_id;
    };
    CHECK(interface("fe80::2") == 9);
    CHECK(interface("fe80::99") == 7);
    CHECK(interface("fd77::1") == 0);
}

TEST_CASE("an InfiniBand address reaches the CM unchanged", "[native]") {
    const sockaddr_ib seen = ib_from_cm(map({infiniband}, "fe80::5").address);
    CHECK(seen.sib_pkey == 0x0180);
    CHECK(be64toh(seen.sib_sid) == 0x01060050);
    CHECK(map({infiniband, roce}, "fe80::5").address.ss_family == AF_IB);
    CHECK(map({infiniband, roce}, "::").address.ss_family == AF_IB);
    CHECK(map({infiniband, roce}, "fe80::1").address.ss_family == AF_INET6);
    CHECK(map({infiniband, roce}, "::ffff:10.0.0.1").address.ss_family == AF_INET);
}

TEST_CASE("an AF_IB name has its exact bytes and full length", "[native]") {
    const unsigned char expected[48] = {
        27, 0, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0,  0,    0,    0,    0,    0,    0,    0xff, 0xff,
        10, 0, 0,    1,    0, 0, 0, 0, 1, 6, 0, 80, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff};
    sockaddr_storage name{};
    socklen_t length = sizeof name;
    REQUIRE(copy_name(map({roce}, "::ffff:10.0.0.1").address, AF_IB,
                      reinterpret_cast<sockaddr*>(&name), &length) == 0);
    CHECK(length == sizeof expected);
    CHECK(std::memcmp(&name, expected, sizeof expected) == 0);
}

TEST_CASE("ports are read from sysfs", "[native]") {
    std::string root = std::filesystem::temp_directory_path() / "sysfs-XXXXXX";
    REQUIRE(mkdtemp(root.data()) != nullptr);
    const auto write = [&](const std::string& name, const char* line) {
        const std::filesystem::path path = root + '/' + name;
        std::filesystem::create_directories(path.parent_path());
        std::ofstream(path) << line << '\n';
    };
    write("infiniband/siw0/node_type", "4: RNIC");
    write("infiniband/siw0/ports/1/link_layer", "Ethernet");
    write("infiniband/mlx/ports/1/link_layer", "InfiniBand");
    write("infiniband/mlx/ports/2/link_layer", "Ethernet");
    write("infiniband/mlx/ports/2/gids/0", "fe80:0000:0000:0000:0000:0000:0000:0001");
    write("infiniband/mlx/ports/2/gid_attrs/ndevs/0", "eth3");
    write("net/eth3/ifindex", "7");
    std::vector<Port> ports = local_ports(root.c_str());
    std::filesystem::remove_all(root);

    REQUIRE(ports.size() == 2);
    if (ports[0].infiniband) std::swap(ports[0], ports[1]);
    CHECK(ports[1].infiniband);
    CHECK(ports[0].interface == 7);
    CHECK(ib_addr_cmp(&ports[0].gid, &roce.gid) == 0);
}

TEST_CASE("SOL_RDMA values are capped, rounded or refused", "[native]") {
    Options options;
    const auto round_trip = [&](int name, int value) {
        if (const int error = options.set_rdma(name, &value, sizeof value)) return error;
        socklen_t length = sizeof value;
        options.get_rdma(name, &value, &length, nullptr);
        return value;
    };
    CHECK(round_trip(RDMA_SQSIZE, 100000) == 65534);
    CHECK(round_trip(RDMA_INLINE, 0) == 0);
    CHECK(round_trip(RDMA_IOMAPSIZE, 128) == 128);
    CHECK(round_trip(RDMA_IOMAPSIZE, 255) == 128);
    CHECK(round_trip(RDMA_IOMAPSIZE, 300) == 256);
    CHECK(round_trip(RDMA_IOMAPSIZE, 1 << 20) == 32512);
    CHECK(round_trip(RDMA_IOMAPSIZE, -1) == -EINVAL);
    CHECK(round_trip(RDMA_ROUTE, 0) == -EINVAL);
    CHECK(round_trip(99, 0) == -ENOPROTOOPT);
    CHECK(options.set_rdma(RDMA_SQSIZE, "x", 1) == -EINVAL);
}

TEST_CASE("reading a pending route gives whole records and keeps it", "[native]") {
    Options options;
    ibv_path_data paths[2]{};
    paths[0].flags = 0x2b;
    REQUIRE(options.set_rdma(RDMA_ROUTE, paths, sizeof paths) == 0);
    ibv_path_data read[2]{};
    socklen_t length = sizeof read - 1;
    REQUIRE(options.get_rdma(RDMA_ROUTE, read, &length, nullptr) == 0);
    CHECK(length == 72);
    CHECK(read[0].flags == 0x2b);
    CHECK(options.route().size() == 2);
}

}  // namespace
}  // namespace rs::native
