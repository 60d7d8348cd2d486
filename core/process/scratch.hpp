#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

namespace rs::process {

// An array for one call: on the stack when it is short. Items are built as they are added.
template <typename T, std::size_t short_size>
class Scratch {
public:
    Scratch() = default;
    ~Scratch() {
        clear();
        if (items_ != on_stack()) ::operator delete(items_);
    }
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

    // Call once, first. Throws std::bad_alloc.
    void reserve(std::size_t capacity) {
        if (capacity > short_size) items_ = static_cast<T*>(::operator new(capacity * sizeof(T)));
    }
    T& add() { return *new (items_ + size_++) T; }
    void clear() { std::destroy_n(items_, std::exchange(size_, 0)); }

    T* begin() { return items_; }
    T* end() { return items_ + size_; }
    [[nodiscard]] std::size_t size() const { return size_; }

private:
    T* on_stack() { return reinterpret_cast<T*>(storage_); }

    alignas(T) std::byte storage_[short_size * sizeof(T)];
    T* items_ = on_stack();
    std::size_t size_ = 0;
};

}  // namespace rs::process
