#include "core/verbs/path.hpp"

namespace rs::verbs {

void mark(CmId& id, base::Marking marking) {
    if (marking.traffic_class != 0)
        id.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &marking.traffic_class, 1);
}

// On RoCE the service level is the VLAN priority. The CM has seen to one that merely follows from
// the traffic class, and on InfiniBand the subnet manager decides.
void mark(ibv_ah_attr& path, const Device& device, base::Marking marking) {
    const auto [traffic_class, priority] = marking;
    constexpr int implied_by_tos[] = {0, 2, 6, 4};
    constexpr int highest = 7;
    if (traffic_class != 0) path.grh.traffic_class = traffic_class;
    if (priority <= 0 || priority > highest || priority == implied_by_tos[traffic_class >> 3 & 3])
        return;
    ibv_port_attr port{};
    if (device.query_port(path.port_num, port) == 0 && port.link_layer == IBV_LINK_LAYER_ETHERNET)
        path.sl = static_cast<std::uint8_t>(priority);
}

ibv_path_data to_path_data(const ibv_sa_path_rec& route) {
    const auto exactly = [](std::uint8_t value) { return static_cast<std::uint8_t>(0x80 | value); };
    ibv_path_data data{};
    data.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
    ibv_path_record& path = data.path;
    path.dgid = route.dgid;
    path.sgid = route.sgid;
    path.dlid = route.dlid;
    path.slid = route.slid;
    path.flowlabel_hoplimit = htonl(ntohl(route.flow_label) << 8 | route.hop_limit);
    path.tclass = route.traffic_class;
    path.reversible_numpath = (route.reversible != 0 ? IBV_PATH_RECORD_REVERSIBLE : 0) | 1;
    path.pkey = route.pkey;
    path.qosclass_sl = htons(route.sl);
    path.mtu = exactly(route.mtu);
    path.rate = exactly(route.rate);
    path.packetlifetime = exactly(route.packet_life_time);
    path.preference = route.preference;
    return data;
}

}  // namespace rs::verbs
