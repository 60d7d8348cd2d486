// Writes straight into another process's memory with the rsocket API.
//
//	c++ direct_write.cpp $(pkg-config --cflags --libs rspreload) -o direct-write
//	./direct-write receive 10.0.0.1 7471    # on 10.0.0.1
//	./direct-write send 10.0.0.1 7471       # on another host
#include <netdb.h>
#include <rdma/rsocket.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

char page[4096];

void require(bool succeeded, const char* call) {
    if (succeeded) return;
    std::perror(call);
    std::exit(1);
}

void receive(int listener, const addrinfo& address) {
    require(rbind(listener, address.ai_addr, address.ai_addrlen) == 0, "rbind");
    require(rlisten(listener, 1) == 0, "rlisten");
    const int socket = raccept(listener, nullptr, nullptr);
    require(socket >= 0, "raccept");

    // The peer knows the mapping, as offset 0, once it has received anything sent after it.
    require(riomap(socket, page, sizeof page, PROT_WRITE, 0, 0) == 0, "riomap");
    char signal = 0;
    require(rsend(socket, &signal, 1, 0) == 1, "rsend");
    require(rrecv(socket, &signal, 1, 0) == 1, "rrecv");
    std::puts(page);
    require(riounmap(socket, page, sizeof page) == 0, "riounmap");
    rclose(socket);
}

void send(int socket, const addrinfo& address) {
    const int mappings = 1;  // how many of the peer's we can hold
    require(rsetsockopt(socket, SOL_RDMA, RDMA_IOMAPSIZE, &mappings, sizeof mappings) == 0,
            "rsetsockopt");
    require(rconnect(socket, address.ai_addr, address.ai_addrlen) == 0, "rconnect");
    char signal = 0;
    require(rrecv(socket, &signal, 1, 0) == 1, "rrecv");

    // The device reads a mapped source in place.
    require(riomap(socket, page, sizeof page, PROT_NONE, 0, -1) != -1, "riomap");
    std::snprintf(page, sizeof page, "placed directly");
    require(riowrite(socket, page, sizeof page, 0, 0) == sizeof page, "riowrite");
    // Stream data arrives after the direct write, so it tells the peer that the page is there.
    require(rsend(socket, &signal, 1, 0) == 1, "rsend");
}

}  // namespace

int main(int argc, char** argv) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* address = nullptr;
    if (argc != 4 || getaddrinfo(argv[2], argv[3], &hints, &address) != 0) {
        std::fputs("usage: direct-write receive|send ADDRESS PORT\n", stderr);
        return 2;
    }
    const int socket = rsocket(address->ai_family, SOCK_STREAM, 0);
    require(socket >= 0, "rsocket");
    if (std::strcmp(argv[1], "receive") == 0) {
        receive(socket, *address);
    } else {
        send(socket, *address);
    }
    rclose(socket);
    freeaddrinfo(address);
}
