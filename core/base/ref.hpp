// Intrusive reference counts.
#pragma once

#include <atomic>
#include <boost/config.hpp>
#include <cstdint>
#include <new>
#include <utility>

namespace rs::base {

class RefCounted {
public:
    RefCounted() = default;
    RefCounted(const RefCounted&) = delete;
    RefCounted& operator=(const RefCounted&) = delete;

    void retain() { references_.fetch_add(1, std::memory_order_relaxed); }
    [[gnu::hot]] void release() {
        if (BOOST_UNLIKELY(references_.fetch_sub(1, std::memory_order_acq_rel) == 1)) delete this;
    }
    // Fails once destruction has begun.
    bool try_retain() {
        std::uint32_t count = references_.load(std::memory_order_relaxed);
        while (BOOST_LIKELY(count != 0)) {
            if (BOOST_LIKELY(references_.compare_exchange_weak(count, count + 1,
                                                               std::memory_order_acquire))) {
                return true;
            }
        }
        return false;
    }

protected:
    virtual ~RefCounted() = 0;

private:
    std::atomic<std::uint32_t> references_{1};
};

inline RefCounted::~RefCounted() = default;

template <typename T>
class Ref {
public:
    Ref() = default;
    explicit Ref(T* object) : object_(object) {
        if (object_ != nullptr) object_->retain();
    }
    Ref(const Ref& other) : Ref(other.object_) {}
    Ref(Ref&& other) noexcept : object_(other.leak()) {}
    template <typename Derived>
    Ref(Ref<Derived> other) : object_(other.leak()) {}
    Ref& operator=(Ref other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Ref() {
        if (BOOST_LIKELY(object_ != nullptr)) object_->release();
    }

    // Takes over a reference that the caller already counts.
    static Ref adopt(T* object) {
        Ref ref;
        ref.object_ = object;
        return ref;
    }
    T* leak() { return std::exchange(object_, nullptr); }

    [[nodiscard]] T* get() const { return object_; }
    T* operator->() const { return object_; }
    T& operator*() const { return *object_; }
    explicit operator bool() const { return object_ != nullptr; }

private:
    T* object_ = nullptr;
};

// Empty if memory is short.
template <typename T, typename... Args>
Ref<T> make_ref(Args&&... args) {
    return Ref<T>::adopt(new (std::nothrow) T(std::forward<Args>(args)...));
}

}  // namespace rs::base
