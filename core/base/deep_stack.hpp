// A hook runs on whatever stack its caller has left, which may be a few KiB. libc's formatting and
// thread creation need more.
#pragma once

namespace rs::base {

void call_on_deep_stack(void (*function)(void*), void* argument);

// Calls `work` on a stack that is mapped for it, or on this one if memory is short. It must not
// throw, and the program's signal handlers should be held back meanwhile.
template <typename Work>
void on_deep_stack(Work work) {
    call_on_deep_stack([](void* argument) { (*static_cast<Work*>(argument))(); }, &work);
}

}  // namespace rs::base
