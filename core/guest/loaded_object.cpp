#include "core/guest/loaded_object.hpp"

#include <sys/auxv.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "core/base/sys.hpp"
#include "core/guest/fork.hpp"

namespace rs::guest {
namespace {

constexpr Elf64_Half hidden_version = 0x8000;

constexpr const char* glibc_names[] = {"libc.so.6", "libpthread.so.0", "librt.so.1", "libdl.so.2"};

struct Glibc {
    LoadedObject objects[std::size(glibc_names)];
    std::size_t count = 0;
    std::size_t all_tls = 0;
    // The libraries after ours and before libc, as far as there is room.
    LoadedObject between[8];
    std::size_t between_count = 0;
};

constinit Glibc glibc;
constinit std::atomic<std::uint32_t> glibc_epoch{0};
constinit std::atomic<bool> glibc_found{false};

// Stops when `visit` returns true.
template <typename Visit>
void for_each_object(Visit visit) {
    dl_iterate_phdr(
        [](dl_phdr_info* info, std::size_t /*size*/, void* argument) -> int {
            return (*static_cast<Visit*>(argument))(LoadedObject(*info));
        },
        &visit);
}

bool is_part_of_glibc(const LoadedObject& object) {
    return std::ranges::any_of(glibc_names,
                               [&](const char* name) { return object.has_soname(name); });
}

void find_glibc(void* /*storage*/) {
    glibc = {};
    bool is_between = false;
    for_each_object([&](const LoadedObject& object) {
        glibc.all_tls += object.tls_size();
        if (!is_part_of_glibc(object)) {
            if (is_between && glibc.between_count++ < std::size(glibc.between))
                glibc.between[glibc.between_count - 1] = object;
            is_between = is_between || object.contains(&glibc);
        } else if (glibc.count < std::size(glibc.objects)) {
            glibc.objects[glibc.count++] = object;
            is_between = is_between && !object.has_soname(glibc_names[0]);
        }
        return false;
    });
    glibc_found = true;
}

std::uint32_t hash_of(const char* name) {
    std::uint32_t hash = 5381;
    for (; *name != '\0'; ++name) hash = hash * 33 + static_cast<unsigned char>(*name);
    return hash;
}

// Not strcmp: see next_dlsym().
bool are_equal(const char* one, const char* other) {
    while (*one == *other && *one != '\0') ++one, ++other;
    return *one == *other;
}

int protection_of(const Elf64_Phdr& segment) {
    return ((segment.p_flags & PF_R) != 0 ? PROT_READ : 0) |
           ((segment.p_flags & PF_W) != 0 ? PROT_WRITE : 0) |
           ((segment.p_flags & PF_X) != 0 ? PROT_EXEC : 0);
}

}  // namespace

LoadedObject::LoadedObject(const dl_phdr_info& info)
    : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {
    const auto dynamic = std::ranges::find(segments_, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
    if (dynamic != segments_.end())
        read_tables(reinterpret_cast<const Elf64_Dyn*>(base_ + dynamic->p_vaddr));
}

LoadedObject::LoadedObject(const link_map& entry) : base_(entry.l_addr) {
    read_tables(entry.l_ld);
}

void LoadedObject::read_tables(const Elf64_Dyn* dynamic) {
    const Elf64_Dyn* soname = nullptr;
    for (const Elf64_Dyn* entry = dynamic; entry->d_tag != DT_NULL; ++entry) {
        // The loader relocates these in place, unless the section is read-only.
        const std::uintptr_t address = entry->d_un.d_ptr + (entry->d_un.d_ptr < base_ ? base_ : 0);
        if (entry->d_tag == DT_SONAME) soname = entry;
        if (entry->d_tag == DT_SYMTAB) symbols_ = reinterpret_cast<Elf64_Sym*>(address);
        if (entry->d_tag == DT_STRTAB) names_ = reinterpret_cast<const char*>(address);
        if (entry->d_tag == DT_RELA) relocations_ = reinterpret_cast<const Elf64_Rela*>(address);
        if (entry->d_tag == DT_RELASZ) relocation_count_ = entry->d_un.d_val / sizeof(Elf64_Rela);
        if (entry->d_tag == DT_VERSYM) versions_ = reinterpret_cast<const Elf64_Half*>(address);
        if (entry->d_tag == DT_GNU_HASH) hashes_ = reinterpret_cast<const std::uint32_t*>(address);
    }
    if (soname != nullptr && names_ != nullptr) soname_ = names_ + soname->d_un.d_val;
}

LoadedObject LoadedObject::containing(const void* address) {
    LoadedObject found;
    for_each_object([&](const LoadedObject& object) {
        if (object.contains(address)) found = object;
        return !!found;
    });
    return found;
}

bool LoadedObject::has_soname(const char* name) const {
    return are_equal(soname_, name);
}

const Elf64_Phdr* LoadedObject::segment_of(const void* address) const {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - base_;
    for (const Elf64_Phdr& segment : segments_) {
        if (segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz)
            return &segment;
    }
    return nullptr;
}

bool LoadedObject::contains(const void* address) const {
    return segment_of(address) != nullptr;
}

std::size_t LoadedObject::tls_size() const {
    const auto tls = std::ranges::find(segments_, Elf64_Word{PT_TLS}, &Elf64_Phdr::p_type);
    return tls == segments_.end() ? 0 : tls->p_memsz + tls->p_align;
}

std::span<std::byte> LoadedObject::image() const {
    const auto last = std::find_if(segments_.rbegin(), segments_.rend(),
                                   [](const auto& segment) { return segment.p_type == PT_LOAD; });
    return {reinterpret_cast<std::byte*>(base_), last->p_vaddr + last->p_memsz};
}

void* LoadedObject::address_of(const Elf64_Sym& symbol) const {
    return reinterpret_cast<void*>(base_ + symbol.st_value);
}

// The table has four words, a Bloom filter, the buckets, and a word for each symbol from the first
// hashed one on, which is odd at the end of a bucket.
template <typename Visit>
void LoadedObject::for_each_in_bucket(std::uint32_t bucket, Visit visit) const {
    const std::uint32_t* buckets = hashes_ + 4 + std::size_t{2} * hashes_[2];
    const std::uint32_t* chain = buckets + hashes_[0];
    for (std::uint32_t index = buckets[bucket]; index != 0; ++index) {
        Elf64_Sym& symbol = symbols_[index];
        if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF)
            visit(symbol, versions_ == nullptr || (versions_[index] & hidden_version) == 0);
        if ((chain[index - hashes_[1]] & 1) != 0) break;
    }
}

template <typename Visit>
void LoadedObject::for_each_named(const char* name, Visit visit) const {
    if (hashes_ == nullptr) return;
    for_each_in_bucket(hash_of(name) % hashes_[0], [&](Elf64_Sym& symbol, bool is_default) {
        if (are_equal(names_ + symbol.st_name, name)) visit(symbol, is_default);
    });
}

bool LoadedObject::may_define(const char* name) const {
    if (hashes_ == nullptr) return true;
    const std::uint32_t hash = hash_of(name);
    const std::uint64_t word =
        reinterpret_cast<const std::uint64_t*>(hashes_ + 4)[hash / 64 & (hashes_[2] - 1)];
    return (word >> hash % 64 & word >> (hash >> hashes_[3]) % 64 & 1) != 0;
}

void* LoadedObject::function(const char* name) const {
    void* found = nullptr;
    for_each_named(name, [&](const Elf64_Sym& symbol, bool is_default) {
        if (is_default) found = address_of(symbol);
    });
    return found;
}

std::vector<LoadedObject::Function> LoadedObject::functions() const {
    std::vector<Function> all;
    for (std::uint32_t bucket = 0; hashes_ != nullptr && bucket < hashes_[0]; ++bucket) {
        for_each_in_bucket(bucket, [&](const Elf64_Sym& symbol, bool is_default) {
            if (is_default) all.push_back({names_ + symbol.st_name, address_of(symbol)});
        });
    }
    return all;
}

std::vector<Elf64_Sym*> LoadedObject::symbols_of(const char* name) const {
    const void* code = function(name);
    std::vector<Elf64_Sym*> found;
    for_each_named(name, [&](Elf64_Sym& symbol, bool /*is_default*/) {
        if (address_of(symbol) == code) found.push_back(&symbol);
    });
    return found;
}

int LoadedObject::redirect(std::span<const Redirection> redirections) const {
    if (redirections.empty()) return 0;
    const auto [first, last] = std::ranges::minmax(redirections, {}, &Redirection::symbol);
    const std::uintptr_t start =
        reinterpret_cast<std::uintptr_t>(first.symbol) & -getauxval(AT_PAGESZ);
    const std::size_t size = reinterpret_cast<std::uintptr_t>(last.symbol + 1) - start;
    const int protection = protection_of(*segment_of(symbols_));
    if (const int result = sys::call_int(SYS_mprotect, start, size, protection | PROT_WRITE))
        return result;
    for (const auto& [symbol, target] : redirections) {
        __atomic_store_n(&symbol->st_value, reinterpret_cast<std::uintptr_t>(target) - base_,
                         __ATOMIC_RELAXED);
    }
    sys::call(SYS_mprotect, start, size, protection);
    return 0;
}

void LoadedObject::rebind(std::string_view variable, void* address) const {
    const std::uintptr_t page_size = getauxval(AT_PAGESZ);
    const auto relro = std::ranges::find(segments_, Elf64_Word{PT_GNU_RELRO}, &Elf64_Phdr::p_type);
    for (const Elf64_Rela& relocation : std::span(relocations_, relocation_count_)) {
        if (variable != names_ + symbols_[ELF64_R_SYM(relocation.r_info)].st_name) continue;
        const std::uintptr_t page = relocation.r_offset & -page_size;
        // The loader seals the pages that end within that segment.
        const bool sealed = relro != segments_.end() && page + page_size > relro->p_vaddr &&
                            page + page_size <= relro->p_vaddr + relro->p_memsz;
        if (sys::call(SYS_mprotect, base_ + page, page_size, PROT_READ | PROT_WRITE) != 0) return;
        __atomic_store_n(reinterpret_cast<void**>(base_ + relocation.r_offset), address,
                         __ATOMIC_RELEASE);
        if (sealed) sys::call(SYS_mprotect, base_ + page, page_size, PROT_READ);
    }
}

std::span<const LoadedObject> glibc_objects() {
    [[gnu::tls_model("initial-exec")]] static constinit thread_local bool finding = false;
    if (!glibc_found) {
        // A sanitizer may start up inside the first libc call of the search, and call our hooks.
        if (std::exchange(finding, true)) return {};
        build_once(glibc_epoch, nullptr, find_glibc);
        finding = false;
    }
    return {glibc.objects, glibc.count};
}

std::size_t static_tls_size() {
    return glibc_found ? glibc.all_tls : 0;
}

void* glibc_function(const char* name) {
    for (const LoadedObject& object : glibc_objects()) {
        if (void* function = object.function(name)) return function;
    }
    return nullptr;
}

bool may_be_defined_between(const char* name) {
    glibc_objects();
    return glibc.between_count > std::size(glibc.between) ||
           std::any_of(glibc.between, glibc.between + glibc.between_count,
                       [name](const LoadedObject& object) { return object.may_define(name); });
}

Definitions definitions_of(const char* name) {
    Definitions found;
    // Those up to libc are never unloaded, so this needs no lock.
    for (const link_map* entry = _r_debug.r_map; entry != nullptr; entry = entry->l_next) {
        const LoadedObject object(*entry);
        void* function = object.function(name);
        found.in_doubt = found.in_doubt || !object.has_table();
        if (entry->l_ld == _DYNAMIC) {
            found.ours = function;
        } else if (function != nullptr) {
            (is_part_of_glibc(object) ? found.in_glibc : found.elsewhere) = true;
        }
        if (object.has_soname(glibc_names[0])) break;
    }
    return found;
}

Dlsym next_dlsym() {
    static constinit std::atomic<void*> known{nullptr};
    if (known == nullptr) {
        // If we were loaded after libc, it is the last one before ours.
        void* found = nullptr;
        bool is_after_us = false;
        for (const link_map* entry = _r_debug.r_map; entry != nullptr; entry = entry->l_next) {
            if (entry->l_ld == _DYNAMIC) {
                is_after_us = true;
            } else if (void* function = LoadedObject(*entry).function("dlsym")) {
                found = function;
                if (is_after_us) break;
            }
        }
        known = found;
    }
    return reinterpret_cast<Dlsym>(known.load());
}

const LoadedObject* glibc_object_of(const void* address) {
    for (const LoadedObject& object : glibc_objects()) {
        if (object.contains(address)) return &object;
    }
    return nullptr;
}

}  // namespace rs::guest
