#include "core/verbs/session.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <cstring>

#include "core/guest/fork.hpp"
#include "core/guest/resident.hpp"
#include "core/status/log.hpp"
#include "core/verbs/library.hpp"

namespace rs::verbs {
namespace {

// Long enough that one connection after another does not load rdma-core each time.
constexpr auto linger_time = std::chrono::seconds(1);

class Sessions final : public guest::Resident {
public:
    void settle(Occasion occasion) override {
        const guest::Lock lock(mutex);
        if (const base::Ref<Session> session = current; session && occasion == Occasion::vacate) {
            session->hurry();
        }
    }

    guest::Mutex mutex;
    base::Ref<Session> current;
    Session* dispatcher = nullptr;
};
constinit guest::PerProcess<Sessions> sessions;

void copy_event(const rdma_cm_event& from, CmEvent& to) {
    to.type = from.event;
    to.status = from.status;
    const void* data = nullptr;
    if (from.id->ps == RDMA_PS_UDP) {
        to.ud = from.param.ud;
        data = std::exchange(to.ud.private_data, nullptr);
        to.length = to.ud.private_data_len;
    } else {
        to.conn = from.param.conn;
        data = std::exchange(to.conn.private_data, nullptr);
        to.length = to.conn.private_data_len;
    }
    if (data == nullptr) to.length = 0;
    if (data != nullptr) std::memcpy(to.bytes.data(), data, to.length);
    if (from.event == RDMA_CM_EVENT_CONNECT_REQUEST) to.request = from.id;
}

void refuse(const CmEvent& event) {
    const ForeignCall call;
    api().rdma_reject(event.request, event.refusal.data(),
                      static_cast<std::uint8_t>(event.refusal.size()));
    api().rdma_destroy_id(event.request);
}

}  // namespace

guest::Mutex& cm_mutex() {
    return sessions->mutex;
}

Session::Session()
    : watch_(*this, [this](std::uint32_t /*events*/) { dispatch(); }),
      notices_(*this, [this] { on_unplugged(); }),
      linger_(*this, [this] {
          const guest::Lock lock(cm_mutex());
          if (ids_.empty()) end();
      }) {}

int Session::create_id(CmId& id, rdma_port_space space) {
    if (const base::Ref<Session> old = sessions->current) {
        const int error = old->add(id, space);
        if (error != -EACCES) return error;
        sessions->current = {};
        old->hurry();
    }
    const status::Reason reason = availability();
    if (reason != status::Reason::none) {
        return reason == status::Reason::no_rdma_library ? -ELIBACC : -ENODEV;
    }
    const base::Ref<Session> session = base::make_ref<Session>();
    if (!session) return -ENOMEM;
    int error = session->begin();
    if (error == 0) error = session->add(id, space);
    if (error != 0) {
        session->end();
        return error;
    }
    sessions->current = session;
    guest::enrol(sessions.get());
    return 0;
}

int Session::begin() {
    {
        const ForeignCall call;
        if (const int error = load_library()) return error;
        loaded_ = true;
        channel_ = api().rdma_create_event_channel();
        if (channel_ == nullptr) return last_error();
        if (const int error = hide_and_unblock(channel_->fd)) return error;
    }
    const int error = watch_.start(channel_->fd, EPOLLIN, reactor::Watch::Queue::service);
    if (error == 0) notices_.start();
    return error;
}

void Session::end() {
    watch_.stop();
    notices_.stop();
    linger_.cancel();
    for (const base::Ref<Device>& device : devices_) device->retire();
    devices_.clear();
    {
        const ForeignCall call;
        if (channel_ != nullptr) {
            guest::unhide_descriptor(channel_->fd);
            api().rdma_destroy_event_channel(std::exchange(channel_, nullptr));
        }
        if (std::exchange(loaded_, false)) unload_library();
    }
    if (sessions->current.get() == this) sessions->current = {};
}

void Session::hurry() {
    hurried_ = true;
    if (ids_.empty() && !dispatching_) end();
}

void Session::end_when_unused() {
    if (!ids_.empty() || !loaded_) return;
    linger_.cancel();
    linger_.post_after(hurried_ ? base::Duration::zero() : linger_time);
}

int Session::add(CmId& id, rdma_port_space space) {
    rdma_cm_id* identifier = nullptr;
    const guest::Foreign foreign;
    if (api().rdma_create_id(channel_, &identifier, nullptr, space) != 0) return last_error();
    link(id, identifier);
    return 0;
}

void Session::adopt(CmId& id, rdma_cm_id* request) {
    sessions->dispatcher->link(id, request);
}

void Session::link(CmId& id, rdma_cm_id* identifier) {
    retain();
    id.owner_.retain();
    id.session_ = this;
    id.id_ = identifier;
    identifier->context = &id;
    ids_.push_back(id);
}

// The caller releases the references that link() took.
void Session::destroy_id(CmId& id) {
    ids_.remove(id);
    id.id_->context = nullptr;  // if destroying it fails, it may yet have events
    {
        const ForeignCall call;
        api().rdma_destroy_id(std::exchange(id.id_, nullptr));
    }
    end_when_unused();
}

int Session::find_device(ibv_context* cm_context, base::Ref<Device>& found) {
    if (cm_context == nullptr) return -ENODEV;
    std::erase_if(devices_,
                  [](const base::Ref<Device>& device) { return device->retired_.load(); });
    for (const base::Ref<Device>& device : devices_) {
        if (device->cm_context_ != cm_context) continue;
        found = device;
        return 0;
    }
    const base::Ref<Device> device = base::make_ref<Device>();
    if (!device) return -ENOMEM;
    devices_.push_back(device);
    const int error = device->open(cm_context);
    if (error == 0) {
        found = device;
    } else {
        device->retire();
        devices_.pop_back();
    }
    return error;
}

void Session::remove_device(ibv_context* cm_context) {
    std::erase_if(devices_, [cm_context](const base::Ref<Device>& device) {
        if (device->cm_context_ == cm_context) device->retire();
        return device->cm_context_ == cm_context;
    });
    const ForeignCall call;
    drop_cm_context(cm_context);
}

// Acknowledging under the lock means that destroying an identifier never waits for us.
int Session::take_event(CmEvent& event, CmId*& target) {
    ibv_context* cm_context = nullptr;
    {
        const ForeignCall call;
        rdma_cm_event* taken = nullptr;
        if (api().rdma_get_cm_event(channel_, &taken) != 0) return last_error();
        copy_event(*taken, event);
        const rdma_cm_id* addressee = event.request != nullptr ? taken->listen_id : taken->id;
        target = static_cast<CmId*>(addressee->context);
        if (event.request != nullptr) event.request->context = nullptr;
        cm_context = taken->id->verbs;
        api().rdma_ack_cm_event(taken);
        hide_cm_context(cm_context);
    }
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) remove_device(cm_context);
    return 0;
}

void Session::dispatch() {
    CmEvent event;
    CmId* target = nullptr;
    base::Ref<base::RefCounted> owner;
    int error = 0;
    {
        const guest::Lock lock(cm_mutex());
        if (channel_ == nullptr) return;
        error = take_event(event, target);
        if (target != nullptr) owner = base::Ref<base::RefCounted>(&target->owner_);
        sessions->dispatcher = this;
        dispatching_ = error == 0;
    }
    if (error == -EACCES) cut_off();
    if (error != 0) return;
    try {
        if (target != nullptr) target->deliver(event);
    } catch (const std::bad_alloc&) {
        status::log_debug("memory is short: an RDMA CM event is dropped");
    }
    const guest::Lock lock(cm_mutex());
    if (event.request != nullptr) refuse(event);
    dispatching_ = false;
    end_when_unused();
}

// The channel will stay readable and can no longer be read.
void Session::cut_off() {
    status::log_info("the process has changed its credentials, which ends its RDMA identifiers");
    {
        const guest::Lock lock(cm_mutex());
        if (sessions->current.get() == this) sessions->current = {};
        watch_.stop();
        hurry();
    }
    evict([](const rdma_cm_id& /*id*/) { return true; }, -EACCES);
}

void Session::on_unplugged() {
    RemovalNotices::Name name{};
    {
        const guest::Lock lock(cm_mutex());
        if (!notices_.take(name)) return;
    }
    const auto is_it = [&name](const ibv_context* context) {
        return context != nullptr && std::strcmp(context->device->dev_name, name.data()) == 0;
    };
    status::log_debug("the RDMA device %s is being removed", name.data());
    evict([&is_it](const rdma_cm_id& id) { return is_it(id.verbs); }, 0);

    const guest::Lock lock(cm_mutex());
    const auto found =
        std::find_if(devices_.begin(), devices_.end(),
                     [&](const base::Ref<Device>& device) { return is_it(device->context()); });
    if (found != devices_.end()) remove_device((*found)->cm_context_);
    const ForeignCall call;
    drop_cm_context(find_cm_context(name.data()));
}

void Session::evict(const std::function<bool(const rdma_cm_id&)>& matches, int status) {
    std::vector<std::pair<CmId*, base::Ref<base::RefCounted>>> targets;
    {
        const guest::Lock lock(cm_mutex());
        for (CmId& id : ids_) {
            if (matches(*id.id_))
                targets.emplace_back(&id, base::Ref<base::RefCounted>(&id.owner_));
        }
    }
    for (const auto& [id, owner] : targets) {
        CmEvent event;
        event.type = RDMA_CM_EVENT_DEVICE_REMOVAL;
        event.status = status;
        id->callback_(event);
    }
}

}  // namespace rs::verbs
