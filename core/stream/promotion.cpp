#include "core/stream/promotion.hpp"

#include <sys/stat.h>

#include "core/base/sys.hpp"
#include "core/guest/resident.hpp"
#include "core/rc/search.hpp"
#include "core/shm/search.hpp"
#include "core/stream/stream.hpp"

namespace rs::stream {

// The promotions of streams that are closed but have not finished returning.
class Orphans final : public guest::Resident {
public:
    void add(Promotion& promotion) {
        guest::enrol(*this);
        const guest::Lock lock(mutex_);
        if (!list_.linked(promotion)) list_.push_back(promotion);
    }
    void remove(Promotion& promotion) {
        const guest::Lock lock(mutex_);
        list_.remove(promotion);
    }
    void settle(Occasion occasion) override {
        // Making room is not worth waiting for a peer that does not read.
        const base::Time deadline =
            occasion == Occasion::exit ? base::never : base::now() + std::chrono::seconds(1);
        while (const base::Ref<Stream> stream = first()) {
            if (!stream->await_return_until(deadline)) return;
        }
    }

private:
    base::Ref<Stream> first() {
        const guest::Lock lock(mutex_);
        return list_.empty() ? base::Ref<Stream>() : list_.front()->stream_;
    }

    guest::Mutex mutex_;
    base::List<Promotion> list_;
};

namespace {

constinit guest::PerProcess<Orphans> orphans;

}  // namespace

Promotion::Promotion(Stream& owner, const Endpoints& ends, bool use_shm)
    : endpoints(ends), by_shm(use_shm), stream_(&owner) {}

Promotion::~Promotion() = default;

void Promotion::outlive_close() {
    orphans->add(*this);
}

void Promotion::end() {
    if (closing) orphans->remove(*this);
    restore_reuse();
    if (lane) {
        lane.reset();
        task_.cancel();
    } else {
        task_.post();  // to cancel the search
    }
}

void Promotion::notify(std::uint32_t events) {
    stream_->notify(events);
}

void Promotion::wake() {
    stream_->wake();
}

void Promotion::attention() {
    task_.post();
    stream_->wake();
}

void Promotion::serve() {
    if (stream_->serve(*this)) {
        if (!std::exchange(searched_, true)) search();
    } else if (search_) {
        std::exchange(search_, {})->cancel();
    }
}

void Promotion::search() {
    struct stat status {};
    {
        const guest::Lock lock(stream_->mutex());
        if (!stream_->is_current(*this)) return;
        sys::call(SYS_fstat, stream_->fd(), &status);
        // On iWARP, the RDMA CM can listen on the client's port only if its TCP socket allows it.
        int reuses = 1;
        if (!by_shm && endpoints.is_client)
            sys::get_option(stream_->fd(), SOL_SOCKET, SO_REUSEADDR, reuses);
        set_reuse_ =
            reuses == 0 && sys::set_option(stream_->fd(), SOL_SOCKET, SO_REUSEADDR, 1) == 0;
    }
    const base::Ref<Search::Client> self(this);
    search_ = by_shm ? shm::start_search(endpoints, status.st_ino, self)
                     : rc::start_search(endpoints, self);
    if (!search_) lane_refused(status::Reason::no_memory, true);
}

void Promotion::restore_reuse() {
    if (std::exchange(set_reuse_, false))
        sys::set_option(stream_->fd(), SOL_SOCKET, SO_REUSEADDR, 0);
}

void Promotion::lane_found(std::unique_ptr<Lane> found) {
    search_ = {};
    const guest::Lock lock(stream_->mutex());
    restore_reuse();
    if (stream_->is_current(*this)) stream_->attach(std::move(found));
}

void Promotion::lane_refused(status::Reason why, bool tried) {
    search_ = {};
    const guest::Lock lock(stream_->mutex());
    if (stream_->is_current(*this)) stream_->search_failed(why, tried);
}

}  // namespace rs::stream
