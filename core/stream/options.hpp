// What each socket option and ioctl means for a lane.
#pragma once

#include <sys/socket.h>

#include <cstdint>

namespace rs::stream {

enum class Need : std::uint8_t {
    nothing,  // it concerns packets, timers or buffers, and the kernel socket keeps it
    kernel,   // it concerns the stream's bytes, so they must be in TCP before the call
    unknown,  // it is newer than this library: they go there if the kernel accepts it
};

Need need_of_setting(int level, int name, const void* value, socklen_t length);
Need need_of_getting(int level, int name);
Need need_of_ioctl(unsigned long request);

// Whether the socket has an option that needs the kernel, from before it came into our sight.
bool has_kernel_option(int fd);

// Whether setting it changes which bytes a read gives, so that not even ours may use a lane.
bool replaces_stream(int level, int name);
// Whether setting it changes how much TCP takes at once.
bool changes_room(int level, int name);

}  // namespace rs::stream
