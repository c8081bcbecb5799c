// Sorting, and the suppression of overlapping boxes.
#ifndef PATCHER_ORDERING_H
#define PATCHER_ORDERING_H

#include <algorithm>
#include <numeric>

#include "value.h"

namespace patcher::detail {

// An integer that is ordered as the float is, with NaN as the largest.
inline int32_t rank_of(float value) {
    int32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    const int32_t size = bits & INT32_MAX;
    return size > 0x7F800000 ? INT32_MAX : bits < 0 ? -size : size;
}

// The places of the first `count` values in this order. Of equal ones, the first comes first.
inline Ids order_of(const float* values, size_t size, size_t count, bool is_falling,
                    size_t step = 1) {
    std::vector<int64_t> keys(size);
    for (size_t i = 0; i < size; i++)
        keys[i] =
            (is_falling ? -1 : 1) * (int64_t(1) << 32) * rank_of(values[i * step]) + int64_t(i);
    if (count < size / 64) {
        std::partial_sort(keys.begin(), keys.begin() + count, keys.end());
    } else {
        std::nth_element(keys.begin(), keys.begin() + count, keys.end());
        std::sort(keys.begin(), keys.begin() + count);
    }
    Ids places(count);
    for (size_t i = 0; i < count; i++) places[i] = int(keys[i] & INT32_MAX);
    return places;
}

// Each box has its two corners first.
inline float shared_area(const float* a, const float* b) {
    const float wide = (std::min)(a[2], b[2]) - (std::max)(a[0], b[0]);
    const float high = (std::min)(a[3], b[3]) - (std::max)(a[1], b[1]);
    return wide > 0 && high > 0 ? wide * high : 0;
}

// The greedy choice among boxes from the best down.
template <class Overlap>
Ids survivors(const Ids& order, Overlap overlap) {
    Ids kept;
    for (int box : order)
        if (std::none_of(kept.begin(), kept.end(),
                         [&](int better) { return overlap(better, box); }))
            kept.push_back(box);
    return kept;
}

}  // namespace patcher::detail

#endif
