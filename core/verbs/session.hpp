// A CM event channel, with its identifiers and devices. For this layer only.
//
// One begins with a process's first identifier, and ends a moment after its last, giving back
// every descriptor and letting the service thread go. The kernel ties a channel to the credentials
// that opened it, so after setuid new identifiers begin another session.
#pragma once

#include <vector>

#include "core/reactor/service.hpp"
#include "core/verbs/cm.hpp"
#include "core/verbs/removal.hpp"

namespace rs::verbs {

// Guards every session and identifier. After a socket's lock, before a device's.
guest::Mutex& cm_mutex();

// Its public methods are called under cm_mutex().
class Session : public base::RefCounted {
public:
    Session();

    static int create_id(CmId& id, rdma_port_space space);
    // Gives `id` the identifier of the request that is being dispatched.
    static void adopt(CmId& id, rdma_cm_id* request);
    void destroy_id(CmId& id);
    int find_device(ibv_context* cm_context, base::Ref<Device>& found);
    // Ends it now if it has no identifier, and otherwise as soon as it has none.
    void hurry();

private:
    int begin();
    void end();
    int add(CmId& id, rdma_port_space space);
    void link(CmId& id, rdma_cm_id* identifier);
    void end_when_unused();
    void dispatch();
    int take_event(CmEvent& event, CmId*& target);
    void cut_off();
    void on_unplugged();
    // Gives DEVICE_REMOVAL to identifiers that the kernel will not, or not yet.
    void evict(const std::function<bool(const rdma_cm_id&)>& matches, int status);
    void remove_device(ibv_context* cm_context);

    rdma_event_channel* channel_ = nullptr;
    bool loaded_ = false;
    bool hurried_ = false;
    bool dispatching_ = false;
    base::List<CmId, CmId> ids_;
    std::vector<base::Ref<Device>> devices_;
    reactor::Watch watch_;
    RemovalNotices notices_;
    reactor::Task linger_;
};

}  // namespace rs::verbs
