// What a decoder keeps of the tokens that it has read, as caches.py has it.
#ifndef PATCHER_CACHE_H
#define PATCHER_CACHE_H

#include "graph.h"
#include "indexing.h"

namespace patcher::detail {

// A copy of these tokens of ncnn's own cache, which has room for more than it holds.
inline ncnn::Mat tokens_of(const ncnn::Mat& old, int start, int end) {
    const int room = int(old.cstep / old.w) - start;
    const size_t row = old.w * old.elemsize;
    ncnn::Mat made(old.w, room, old.c, old.elemsize, old.elempack);
    for (int head = 0; head < old.c && !made.empty(); head++)
        std::memcpy(made.channel(head).data,
                    static_cast<const char*>(old.channel(head).data) + start * row, room * row);
    made.h = end - start;
    return made;
}

// ncnn's own cache grows in place, so two texts can go on from one only if one has a `copy`.
struct Cache {
    static constexpr int aligned_tokens = 64;  // x86 interleaves up to 16

    const Graph* decoder;
    int length = 0;
    Values values = {};               // by the decoder's input
    std::map<int, int> dropped = {};  // the earliest tokens, by window

    int dropped_in(int window) const {
        return dropped.count(window) ? dropped.find(window)->second : 0;
    }
    Cache copy() const { return part(length, dropped, true); }

    void keep_within_windows() {
        std::map<int, int> now = dropped;
        for (const Blob& blob : decoder->inputs)
            if (const int count = (length - blob.window) / aligned_tokens * aligned_tokens;
                blob.window && count > dropped_in(blob.window))
                now[blob.window] = count;
        if (now != dropped) *this = part(length, now, false);
    }

    // Nothing if it cannot go back: it has a recurrent state, or a window has moved on.
    std::optional<Cache> cut_to(int wanted) const {
        if (wanted >= length) return *this;
        for (const Blob& blob : decoder->inputs)
            if (!wanted || blob.role == "state" ||
                (dropped_in(blob.window) && wanted - blob.window < dropped_in(blob.window)))
                return std::nullopt;
        return part(wanted, dropped, true);
    }

private:
    Cache part(int wanted, const std::map<int, int>& gone, bool copies) const {
        Cache made{decoder, wanted, values, gone};
        for (const Blob& blob : decoder->inputs) {
            if (blob.role != "cache") continue;
            Value& value = made.values[blob.name];
            const int start = made.dropped_in(blob.window) - dropped_in(blob.window),
                      end = wanted - dropped_in(blob.window);
            if (blob.is_opaque && (copies || start)) {
                value.mat = tokens_of(value.mat, start, end);
            } else if (start || wanted < length) {
                const Value bounds[] = {start,
                                        end + 1};  // the slot before the first token is a spare one
                const int axis = value.rank() - 2;
                value =
                    along(value.shape, axis, slice_of(value.shape[axis], bounds, 2)).from(value);
            }
        }
        return made;
    }
};

}  // namespace patcher::detail

#endif
