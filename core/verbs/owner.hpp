// Move-only owners of verbs objects.
#pragma once

#include <memory>

#include "core/verbs/api.hpp"

namespace rs::verbs {

struct Destroy {
    void operator()(ibv_context* context) const;
    void operator()(ibv_comp_channel* channel) const;
    void operator()(ibv_pd* domain) const;
    void operator()(ibv_cq* queue) const;
    void operator()(ibv_qp* queue_pair) const;
    void operator()(ibv_mr* region) const;
    void operator()(ibv_ah* handle) const;
};

template <typename T>
using Owner = std::unique_ptr<T, Destroy>;

}  // namespace rs::verbs
