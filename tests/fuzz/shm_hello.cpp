// Whatever arrives at the rendezvous is refused, or is a whole message of our version.
#include <unistd.h>

#include <cstdlib>

#include "core/shm/wire.hpp"

using namespace rs::shm;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* input, std::size_t size) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) < 0 || send(ends[0], input, size, 0) < 0)
        std::abort();
    Message message;
    Enclosures memory;
    if (receive_message(ends[1], Message::Kind::hello, message, memory) == 0 &&
        (size != sizeof message || message.version != version || memory.lane)) {
        std::abort();
    }
    close(ends[0]);
    close(ends[1]);
    return 0;
}
