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
    // `may_end_early` if the scope is still safe after end(): see leave_all().
    template <typename T>
    explicit OnJump(T& object, bool may_end_early = true)
        : object_(&object),
          end_([](void* self) { static_cast<T*>(self)->end(); }),
          may_end_early_(may_end_early) {
        _pthread_cleanup_push(&buffer_, run, this);
    }
    ~OnJump() {
        if (end_ != nullptr) _pthread_cleanup_pop(&buffer_, 0);
    }
    OnJump(const OnJump&) = delete;
    OnJump& operator=(const OnJump&) = delete;

    // For a handler that switches to another context, which libc does not take for a jump. It may
    // come back, or not.
    static void leave_all() {
        _pthread_cleanup_buffer probe{};
        _pthread_cleanup_push(
            &probe, [](void* /*nothing*/) {}, nullptr);
        _pthread_cleanup_pop(&probe, 0);
        for (auto* last = probe.__prev; last != nullptr && last->__routine == run;
             last = last->__prev) {
            auto& guard = *static_cast<OnJump*>(last->__arg);
            _pthread_cleanup_pop(last, guard.may_end_early_ ? 1 : 0);
            guard.end_ = nullptr;
        }
    }

private:
    static void run(void* self) {
        auto& guard = *static_cast<OnJump*>(self);
        std::exchange(guard.end_, nullptr)(guard.object_);
    }

    void* object_;
    void (*end_)(void*);
    bool may_end_early_;
    _pthread_cleanup_buffer buffer_;
};

}  // namespace rs::base
