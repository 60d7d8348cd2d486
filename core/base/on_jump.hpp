#pragma once

#include <pthread.h>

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
    explicit OnJump(T& object) {
        _pthread_cleanup_push(
            &buffer_, [](void* self) { static_cast<T*>(self)->end(); }, &object);
    }
    ~OnJump() { _pthread_cleanup_pop(&buffer_, 0); }
    OnJump(const OnJump&) = delete;
    OnJump& operator=(const OnJump&) = delete;

private:
    _pthread_cleanup_buffer buffer_;
};

}  // namespace rs::base
