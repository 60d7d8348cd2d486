// Stands in for libFuzzer: runs a target on each file that is named or is in a named directory,
// then on seeded mutations of them.
#include <glob.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

namespace {

using Input = std::vector<std::uint8_t>;

Input read_input(const char* path) {
    Input input;
    std::FILE* file = std::fopen(path, "rb");
    if (file == nullptr) {
        std::perror(path);
        std::exit(2);
    }
    for (int byte = 0; (byte = std::fgetc(file)) != EOF;) input.push_back(byte);
    std::fclose(file);
    return input;
}

void mutate(Input& input) {
    if (input.empty() || random() % 4 == 0) input.resize(random() % (input.size() + 256));
    for (std::uint8_t& byte : input) {
        if (random() % 16 == 0) byte = random();
    }
}

}  // namespace

int main(int argc, char** argv) {
    std::vector<Input> seeds(1);
    for (int i = 1; i < argc; ++i) {
        glob_t files{};
        if (glob((std::string(argv[i]) + "/*").c_str(), 0, nullptr, &files) != 0) {
            seeds.push_back(read_input(argv[i]));
        }
        for (std::size_t f = 0; f < files.gl_pathc; ++f) {
            seeds.push_back(read_input(files.gl_pathv[f]));
        }
        globfree(&files);
    }
    constexpr std::size_t mutations = 2000;
    for (std::size_t run = 0; run < seeds.size() + mutations; ++run) {
        Input input = seeds[run % seeds.size()];
        if (run >= seeds.size()) mutate(input);
        input.reserve(1);  // libFuzzer never passes a null pointer
        LLVMFuzzerTestOneInput(input.data(), input.size());
    }
}
