#include "core/reactor/cpu_list.hpp"

#include <charconv>
#include <string>

#include "core/guest/small_file.hpp"

namespace rs::reactor {
namespace {

cpu_set_t read_cpu_list(const char* path) {
    char buffer[4096];
    return parse_cpu_list(guest::read_file(path, buffer));
}

}  // namespace

cpu_set_t parse_cpu_list(std::string_view text) {
    cpu_set_t cpus{};
    unsigned first = 0;
    for (bool ends_range = false;;) {
        unsigned last = 0;
        const auto [end, error] = std::from_chars(text.begin(), text.end(), last);
        if (error != std::errc{}) break;
        for (unsigned cpu = ends_range ? first : last; cpu <= last && cpu < CPU_SETSIZE; ++cpu)
            CPU_SET(cpu, &cpus);
        if (end == text.end()) break;
        ends_range = *end == '-';
        first = last;
        text = {end + 1, text.end()};
    }
    return cpus;
}

cpu_set_t online_cpus() {
    return read_cpu_list("/sys/devices/system/cpu/online");
}

cpu_set_t cpus_in_package_of(int cpu) {
    const std::string path =
        "/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/core_siblings_list";
    return read_cpu_list(path.c_str());
}

}  // namespace rs::reactor
