#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <boost/config.hpp>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/base/copy.hpp"

namespace rs {

// A position in the program's iovecs.
class Cursor {
public:
    Cursor(const iovec* vectors, std::size_t total) : vector_(vectors), remaining_(total) {}

    [[nodiscard]] std::size_t remaining() const { return remaining_; }
    [[nodiscard]] bool empty() const { return remaining_ == 0; }

    // The next contiguous bytes: never empty, unless the cursor is.
    BOOST_FORCEINLINE std::span<std::byte> piece() {
        if (remaining_ == 0) return {};
        while (offset_ == vector_->iov_len) {
            ++vector_;
            offset_ = 0;
        }
        return {static_cast<std::byte*>(vector_->iov_base) + offset_,
                std::min(vector_->iov_len - offset_, remaining_)};
    }

    // In these four, `length` is at most remaining().
    void advance(std::size_t length) {
        walk(length, [](std::byte* /*piece*/, std::size_t /*done*/, std::size_t /*size*/) {});
    }
    void copy_to(std::byte* target, std::size_t length) {
        walk(length, [target](std::byte* piece, std::size_t done, std::size_t size) {
            base::copy(target + done, piece, size);
        });
    }
    void copy_past_cache_to(std::byte* target, std::size_t length) {
        walk(length, [target](std::byte* piece, std::size_t done, std::size_t size) {
            base::copy_past_cache(target + done, piece, size);
        });
    }
    void fill_from(const std::byte* source, std::size_t length) {
        walk(length, [source](std::byte* piece, std::size_t done, std::size_t size) {
            base::copy(piece, source + done, size);
        });
    }

    // The same position, with no more than `limit` bytes after it.
    [[nodiscard]] Cursor first(std::size_t limit) const {
        Cursor copy = *this;
        copy.remaining_ = std::min(remaining_, limit);
        return copy;
    }

private:
    template <typename Visit>
    void walk(std::size_t length, Visit visit) {
        for (std::size_t done = 0; done < length;) {
            const std::span<std::byte> next = piece();
            const std::size_t size = std::min(next.size(), length - done);
            visit(next.data(), done, size);
            done += size;
            offset_ += size;
            remaining_ -= size;
        }
    }

    const iovec* vector_;
    std::size_t offset_ = 0;
    std::size_t remaining_;
};

}  // namespace rs
