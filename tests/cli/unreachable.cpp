// A program that LD_PRELOAD cannot reach: linked statically, or marked as Go's linker marks its
// own.
#ifdef AS_GO
[[gnu::used, gnu::section(".note.go.buildid")]] static const int note[4] = {};
#endif

int main() {
    return 7;
}
