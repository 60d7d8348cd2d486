// The executable and the libraries in this process, as their dynamic symbol tables describe them.
#pragma once

#include <link.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace rs::guest {

// Valid while the object stays loaded. Finding one takes the dynamic loader's lock.
class LoadedObject {
public:
    struct Function {
        const char* name;
        void* address;
    };
    struct Redirection {
        Elf64_Sym* symbol;
        void* target;
    };

    LoadedObject() = default;
    explicit LoadedObject(const dl_phdr_info& info);
    // Only for functions by name.
    explicit LoadedObject(const link_map& entry);
    // Empty if there is none.
    static LoadedObject containing(const void* address);

    explicit operator bool() const { return !segments_.empty(); }
    [[nodiscard]] bool contains(const void* address) const;
    [[nodiscard]] bool has_table() const { return hashes_ != nullptr; }
    [[nodiscard]] bool has_soname(const char* name) const;

    [[nodiscard]] std::size_t tls_size() const;
    // All that a library has mapped.
    [[nodiscard]] std::span<std::byte> image() const;

    // The default version of a function. Null if it has none, or picks one as it is loaded.
    [[nodiscard]] void* function(const char* name) const;
    // False only if it is sure to define nothing of that name.
    [[nodiscard]] bool may_define(const char* name) const;
    [[nodiscard]] std::vector<Function> functions() const;
    // The entries for that version, and for older ones that share its code.
    [[nodiscard]] std::vector<Elf64_Sym*> symbols_of(const char* name) const;
    // Has later look-ups of these entries find their targets. Returns 0 or -errno.
    [[nodiscard]] int redirect(std::span<const Redirection> redirections) const;
    // Has this object alone find a variable of another's at `address`, if its table can be written.
    void rebind(std::string_view variable, void* address) const;

private:
    void read_tables(const Elf64_Dyn* dynamic);
    template <typename Visit>
    void for_each_in_bucket(std::uint32_t bucket, Visit visit) const;
    template <typename Visit>
    void for_each_named(const char* name, Visit visit) const;
    [[nodiscard]] const Elf64_Phdr* segment_of(const void* address) const;
    [[nodiscard]] void* address_of(const Elf64_Sym& symbol) const;

    std::uintptr_t base_ = 0;
    std::span<const Elf64_Phdr> segments_;
    const char* soname_ = "";
    Elf64_Sym* symbols_ = nullptr;
    const char* names_ = nullptr;
    const Elf64_Rela* relocations_ = nullptr;
    std::size_t relocation_count_ = 0;
    const Elf64_Half* versions_ = nullptr;
    const std::uint32_t* hashes_ = nullptr;  // DT_GNU_HASH
};

// libc, and before glibc 2.34 the libraries that held parts of it.
std::span<const LoadedObject> glibc_objects();
// The thread-local variables of the objects that were loaded when that was first called, if it was.
std::size_t static_tls_size();
// As LoadedObject::function, from the first of them that has it.
void* glibc_function(const char* name);
// Whether a library that is searched after ours and before libc may define `name`.
bool may_be_defined_between(const char* name);
// Null if `address` is in none of them.
const LoadedObject* glibc_object_of(const void* address);

// The rest calls nothing, since a sanitizer calls dlsym while its versions of libc's functions lead
// nowhere.

// Who defines a function, among the objects that are searched up to libc.
struct Definitions {
    void* ours = nullptr;
    bool in_glibc = false;
    bool elsewhere = false;
    bool in_doubt = false;  // some object has only the older kind of table, which we do not read
};
Definitions definitions_of(const char* name);

using Dlsym = void* (*)(void*, const char*);
Dlsym next_dlsym();

}  // namespace rs::guest
