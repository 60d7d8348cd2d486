// locking-program KIB: locks all its memory, without privileges and under that limit. It exits with
// mlockall's errno, or with 255 if that has locked nothing.
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

int main(int /*argc*/, char** argv) {
    const rlim_t bytes = std::strtoul(argv[1], nullptr, 10) << 10;
    const rlimit limit{bytes, bytes};
    void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || (getuid() == 0 && setuid(65534) != 0) ||
        mlockall(MCL_CURRENT | MCL_FUTURE) != 0) {
        return errno;
    }
    unsigned char resident = 0;
    return mincore(page, 1, &resident) == 0 && resident != 0 ? 0 : 255;
}
