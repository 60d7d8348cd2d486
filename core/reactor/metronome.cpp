#include "core/reactor/metronome.hpp"

namespace rs::reactor {

void Metronome::post(Beat& beat) {
    const guest::Lock lock(mutex_);
    if (!waiting_.linked(beat)) {
        beat.owner_.retain();
        waiting_.push_back(beat);
    }
    if (running_) return;
    guest::enrol(*this);
    const base::Time due((base::now().time_since_epoch() / period_ + 1) * period_);
    running_ = task_.post_at(due) == 0;
}

void Metronome::cancel(Beat& beat) {
    {
        const guest::Lock lock(mutex_);
        if (!waiting_.linked(beat)) return;
        waiting_.remove(beat);
    }
    beat.owner_.release();
}

void Metronome::strike() {
    base::List<Beat, Beat> due;  // under the lock, since cancel() may take from it
    {
        const guest::Lock lock(mutex_);
        running_ = false;
        while (Beat* beat = waiting_.pop_front()) due.push_back(*beat);
    }
    for (;;) {
        Beat* beat = nullptr;
        {
            const guest::Lock lock(mutex_);
            if (beat = due.pop_front(); beat == nullptr) return;
        }
        const auto owner = base::Ref<base::RefCounted>::adopt(&beat->owner_);
        try {
            beat->callback_();
        } catch (const std::bad_alloc&) {
            post(*beat);
        }
    }
}

void Metronome::settle(Occasion /*occasion*/) {
    const guest::Lock lock(mutex_);
    if (waiting_.empty() && std::exchange(running_, false)) task_.cancel();
}

}  // namespace rs::reactor
