// Making and ending a UD queue pair and its address handles.
#include <algorithm>
#include <cstring>

#include "core/ud/queue_pair.hpp"

namespace rs::ud {
namespace {

constexpr std::uint32_t fewest_receives = 16;
// A port that is down may complete no send, and report nothing.
constexpr auto longest_stall = std::chrono::seconds(2);

std::size_t bytes_of(unsigned mtu) {
    return std::size_t{128} << std::clamp<unsigned>(mtu, IBV_MTU_256, IBV_MTU_4096);
}

}  // namespace

int bind_datagram_id(verbs::CmId& id, const base::Address& local) {
    if (const int error = id.open(RDMA_PS_UDP)) return error;
    if (const int error = id.bind(local.get())) return error;
    const ibv_context* context = id.get()->verbs;
    if (context == nullptr) return -ENODEV;
    return context->device->transport_type == IBV_TRANSPORT_IB ? 0 : -EOPNOTSUPP;
}

status::Reason reason_for(int error) {
    return error == -EOPNOTSUPP ? status::Reason::no_ud : verbs::reason_for(error);
}

QueuePair::QueuePair(Listener& listener, const base::Address& local)
    : listener_(listener), local_(local.with_port(0)), id_(*this, [this](verbs::CmEvent& event) {
          if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || event.type == RDMA_CM_EVENT_ADDR_CHANGE)
              on_failure();
      }) {}

int QueuePair::open(Depths depths) {
    if (const int error = open_device()) return error;
    if (const int error = open_buffers(depths)) return error;
    const ibv_qp_cap wanted{depths.send, depths.receive, 1, 1, depths.inline_bytes};
    if (const int error = queue_pair_.open(*device_, IBV_QPT_UD, id_.get()->port_num, wanted)) {
        return error;
    }
    number_ = queue_pair_.get()->qp_num;
    slots_.resize(queue_pair_.capacity().max_recv_wr);
    for (Message& slot : slots_) {
        slot.owner = this;
        recycled_.push_back(slot);
    }
    return start();
}

int QueuePair::open_device() {
    if (const int error = bind_datagram_id(id_, local_)) return error;
    if (const int error = id_.device(device_)) return error;
    if (const int error = device_->query_port(id_.get()->port_num, port_)) return error;
    mtu_ = bytes_of(port_.active_mtu);
    return port_.state == IBV_PORT_ACTIVE ? 0 : -ENETDOWN;
}

int QueuePair::open_buffers(Depths& depths) {
    const auto most = static_cast<std::uint32_t>(device_->limits().max_qp_wr);
    // With fewer, it would drop bursts that the kernel's queue holds.
    const std::uint32_t fewest = std::max(depths.receive / 2, fewest_receives);
    if (most < fewest) return -EOPNOTSUPP;
    depths.send = std::min(depths.send, most);
    const int error = send_memory_.open(*device_, depths.send * mtu_, verbs::Access::local_read);
    if (error != 0) return error;
    for (const std::uint32_t count : {std::min(depths.receive, most), fewest}) {
        depths.receive = count;
        const std::size_t size = count * (grh_size + mtu_);
        if (count > fewest_receives && !verbs::api().pinning().can_spare(size)) continue;
        const int result = receive_memory_.open(*device_, size, verbs::Access::local_write);
        if (result != -ENOBUFS) return result;
    }
    return -ENOBUFS;
}

// For a datagram identifier, the CM gives the attributes of the first step only.
int QueuePair::start() {
    if (const int error = id_.advance(queue_pair_, IBV_QPS_INIT)) return error;
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RTR;
    if (const int error = queue_pair_.modify(attributes, IBV_QP_STATE)) return error;
    attributes.qp_state = IBV_QPS_RTS;
    if (const int error = queue_pair_.modify(attributes, IBV_QP_STATE | IBV_QP_SQ_PSN))
        return error;
    const guest::Lock lock(queue_pair_.mutex());
    usable_ = true;
    post_receives();
    return usable() ? 0 : -EIO;
}

// RoCE lists each address once for each protocol version. The CM prefers v2, and so do we. The
// table changes with the host's addresses, and has a link-local one for each VLAN.
std::optional<std::uint8_t> QueuePair::find_gid(const ibv_gid& gid) {
    const std::uint32_t interface =
        local_.family() == AF_INET6
            ? reinterpret_cast<const sockaddr_in6*>(local_.get())->sin6_scope_id
            : 0;
    std::optional<std::uint8_t> found;
    const guest::Foreign foreign;
    const int count = std::min(port_.gid_tbl_len, 256);  // a GRH's index is one byte
    for (int index = 0; index < count; ++index) {
        ibv_gid_entry entry{};
        // An old library does not tell the version, but the kernel adds v2 after v1.
        entry.gid_type = IBV_GID_TYPE_ROCE_V1;
        const verbs::Api& api = verbs::api();
        const std::uint8_t port = id_.get()->port_num;
        const int error =
            api.query_gid_ex != nullptr
                ? api.query_gid_ex(device_->context(), port, index, &entry, 0, sizeof entry)
                : api.ibv_query_gid(device_->context(), port, index, &entry.gid);
        if (error != 0 || std::memcmp(&entry.gid, &gid, sizeof gid) != 0) continue;
        if (interface != 0 && entry.ndev_ifindex != 0 && entry.ndev_ifindex != interface) continue;
        found = static_cast<std::uint8_t>(index);
        if (entry.gid_type != IBV_GID_TYPE_ROCE_V1) break;
    }
    return found;
}

int QueuePair::attributes_for(const ibv_sa_path_rec& record, ibv_ah_attr& attributes) {
    attributes.dlid = ntohs(record.dlid);
    attributes.sl = record.sl;
    attributes.src_path_bits = ntohs(record.slid) & ((1U << port_.lmc) - 1);
    attributes.static_rate = record.rate;
    attributes.port_num = id_.get()->port_num;
    if (port_.link_layer != IBV_LINK_LAYER_ETHERNET && record.hop_limit <= 1) return 0;

    const std::optional<std::uint8_t> source = find_gid(record.sgid);
    if (!source) return -EADDRNOTAVAIL;
    attributes.is_global = 1;
    attributes.grh.dgid = record.dgid;
    attributes.grh.flow_label = ntohl(record.flow_label);
    attributes.grh.sgid_index = *source;
    attributes.grh.hop_limit = std::max<std::uint8_t>(record.hop_limit, 1);
    attributes.grh.traffic_class = record.traffic_class;
    return 0;
}

int QueuePair::make_route(const Path& path, Route& route) {
    if (!usable()) return -EIO;
    ibv_ah_attr attributes = path.attributes.value_or(ibv_ah_attr{});
    if (const int error = path.attributes ? 0 : attributes_for(path.record, attributes))
        return error;
    verbs::mark(attributes, *device_, path.marking);
    std::unique_ptr<Route::Handle> handle(new (std::nothrow) Route::Handle);
    if (!handle) return -ENOMEM;
    {
        const guest::Foreign foreign;
        handle->handle.reset(verbs::api().ibv_create_ah(device_->domain(), &attributes));
        if (!handle->handle) return errno == ENOMEM ? -ENOMEM : -EHOSTUNREACH;
    }
    Route made;
    made.queue_pair_ = base::Ref<QueuePair>(this);
    made.max_message_ = std::min(mtu_, bytes_of(path.record.mtu));
    if (port_.link_layer == IBV_LINK_LAYER_ETHERNET)
        made.max_message_ = std::min(made.max_message_, path.roce_room);
    {
        const guest::Lock lock(queue_pair_.mutex());
        made.handle_ = handle.release();
        handles_.push_back(*made.handle_);
    }
    route = std::move(made);
    return 0;
}

void QueuePair::sweep() {
    Handles finished;
    {
        const guest::Lock lock(queue_pair_.mutex());
        for (Route::Handle& handle : handles_) {
            if (!handle.dropped || handle.last_send > completed_) continue;
            Handles::remove(handle);
            finished.push_back(handle);
        }
        if (full_ && base::now() - full_since_ > longest_stall) on_failure();
    }
    while (Route::Handle* handle = finished.pop_front()) delete handle;
}

QueuePair::~QueuePair() {
    while (Route::Handle* handle = handles_.pop_front()) delete handle;
}

void QueuePair::close() {
    usable_ = false;
    queue_pair_.close();
    for (Route::Handle& handle : handles_) handle.handle.reset();
    send_memory_ = {};
    receive_memory_.deregister();
    device_ = {};
    id_.reset();
}

Route& Route::operator=(Route&& other) noexcept {
    std::swap(queue_pair_, other.queue_pair_);
    std::swap(handle_, other.handle_);
    std::swap(max_message_, other.max_message_);
    return *this;
}

Route::~Route() {
    if (handle_ != nullptr) handle_->dropped = true;
}

}  // namespace rs::ud
