// The start of threads, and their end while they are in our code.
#include <pthread.h>
#include <unwind.h>

#include "core/guest/spawn.hpp"
#include "core/process/sockets.hpp"
#include "preload/entry.hpp"

using namespace rs;

RS_HOOK(int, pthread_create,
        (pthread_t * thread, const pthread_attr_t* attributes, void* (*function)(void*),
         void* argument)) {
    if (preload::is_participant() && guest::this_thread.foreign_depth == 0 &&
        !process::lanes_forbidden()) {
        preload::quietly(guest::before_program_thread);
    }
    return real::pthread_create(thread, attributes, function, argument);
}

// See DeferredCancellation.
RS_HOOK(int, pthread_setcanceltype, (int type, int* previous)) {
    guest::ThreadState& thread = guest::this_thread;
    if (thread.critical_depth == 0) thread.cancels_at_once = type == PTHREAD_CANCEL_ASYNCHRONOUS;
    return real::pthread_setcanceltype(type, previous);
}

// The linker puts the first of these in the place of the C++ runtime's personality routine.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" _Unwind_Reason_Code __real___gxx_personality_v0(int, _Unwind_Action,
                                                           _Unwind_Exception_Class,
                                                           _Unwind_Exception*, _Unwind_Context*);

// A handler that calls pthread_exit, or an asynchronous cancellation, unwinds from any instruction,
// and C++ terminates unless that is a call which may throw. Outside a Critical section we hold
// nothing that a longjmp may not abandon, so our frames are then left as a longjmp leaves them.
extern "C" _Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                           _Unwind_Exception_Class kind,
                                                           _Unwind_Exception* exception,
                                                           _Unwind_Context* context) {
    const guest::ThreadState& thread = guest::this_thread;
    if ((actions & _UA_FORCE_UNWIND) != 0 && thread.critical_depth == 0 &&
        (thread.handler_frame != nullptr || thread.cancels_at_once)) {
        return _URC_CONTINUE_UNWIND;
    }
    return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
