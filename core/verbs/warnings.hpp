#pragma once

namespace rs::verbs {

// libibverbs writes to stderr when a provider or their list is missing, as in a slim container, and
// when little can be pinned. From now on, what our calls make it say goes to the log instead.
// `function` is any of its own. False if memory is short.
bool divert_warnings(const void* function);

}  // namespace rs::verbs
