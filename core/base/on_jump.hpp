#pragma once

#include <pthread.h>

#include <utility>

// glibc's older clean-up list, which longjmp runs and its headers no longer declare.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer*, void (*)(void*), void*) noexcept;
extern "C" void _pthread_cleanup_pop(_pthread_cleanup_buffer*, int) noexcept;
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace rs::base {

// Calls object.end() if a signal handler jumps out of the scope, which runs no destructor.
// Cancellation runs both, so a second call must be harmless. For the stack only.
class OnJump {
public:
    template <typename T>
    explicit OnJump(T& object)
        : object_(&object), end_([](void* self) { static_cast<T*>(self)->end(); }) {
        _pthread_cleanup_push(&buffer_, run, this);
    }
    ~OnJump() {
        if (end_ != nullptr) _pthread_cleanup_pop(&buffer_, 0);
    }
    OnJump(const OnJump&) = delete;
    OnJump& operator=(const OnJump&) = delete;

    // For a handler that switches to another context, which may never come back, and which libc
    // does not take for a jump.
    static void end_all() {
        _pthread_cleanup_buffer probe{};
        _pthread_cleanup_push(
            &probe, [](void* /*nothing*/) {}, nullptr);
        _pthread_cleanup_pop(&probe, 0);
        for (auto* last = probe.__prev; last != nullptr && last->__routine == run;
             last = last->__prev) {
            _pthread_cleanup_pop(last, 1);
        }
    }

private:
    static void run(void* self) {
        auto& guard = *static_cast<OnJump*>(self);
        std::exchange(guard.end_, nullptr)(guard.object_);
    }

    void* object_;
    void (*end_)(void*);
    _pthread_cleanup_buffer buffer_;
};

}  // namespace rs::base
