// echo-program [FD]: sends back what arrives on an inherited descriptor (0 by default), until EOF
// or a full stop, which it echoes. It never reads past that, so others can go on with the stream.
#include <unistd.h>

#include <cstdlib>

int main(int argc, char** argv) {
    const int fd = argc > 1 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 0;
    for (char byte = 0; byte != '.';) {
        const ssize_t got = read(fd, &byte, 1);
        if (got <= 0) return got == 0 ? 0 : 1;
        if (write(fd, &byte, 1) != 1) return 2;
    }
    return 0;
}
