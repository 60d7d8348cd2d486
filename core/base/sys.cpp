#include "core/base/sys.hpp"

#include <pthread.h>

#include <boost/config.hpp>

namespace rs::sys {

// Out of line and with nothing to clean up, so that it can be unwound from any instruction.
BOOST_NOINLINE long invoke_cancellable(long number, long a, long b, long c, long d, long e,
                                       long f) {
    int type = 0;
    // NOLINTNEXTLINE(cert-pos47-c,concurrency-thread-canceltype-asynchronous)
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
    const long result = invoke(number, a, b, c, d, e, f);
    pthread_setcanceltype(type, nullptr);
    return result;
}

}  // namespace rs::sys
