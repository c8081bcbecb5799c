// Work that the runtime does faster than the graph, as shortcuts.py has it.
#ifndef PATCHER_SHORTCUTS_H
#define PATCHER_SHORTCUTS_H

#include "net.h"
#include "ordering.h"

namespace patcher::detail {

// An extractor whose blobs are named. ncnn's own search for a name would go through them all.
class Blobs {
public:
    using Places = std::map<std::string, int, std::less<>>;

    ncnn::Extractor extractor;
    const bool is_on_gpu;

    Blobs(const ncnn::Net& net, const Places& known)
        : extractor(net.create_extractor()), is_on_gpu(net.opt.use_vulkan_compute), places(known) {}

    bool feed(const std::string& blob, const ncnn::Mat& mat) {
        return !mat.empty() && !extractor.input(place_of(blob), mat);
    }

    // If it `is_raw`, the Mat keeps ncnn's own layout and precision.
    bool extract(const std::string& blob, ncnn::Mat& mat, bool is_raw = false) {
        return !extractor.extract(place_of(blob), mat, is_raw) && !mat.empty();
    }

    // With ncnn's batch as the first axis.
    bool extract(const std::string& blob, Value& value) {
        ncnn::Mat mat;
        if (!extract(blob, mat)) return false;
        Shape shape = shape_of(mat);
        shape.insert(shape.begin(), mat.n);
        value = Value::of(mat, shape, 0);
        return true;
    }

private:
    const Places& places;

    int place_of(const std::string& blob) const {
        const auto found = places.find(blob);
        return found == places.end() ? -1 : found->second;
    }
};

inline Value places_of_largest(const Value& rows, int count) {
    const size_t size = rows.shape.back();
    Floats found;
    for (size_t start = 0; start < rows.values().size(); start += size)
        for (int place : order_of(&rows.values()[start], size, count, true))
            found.push_back(float(place));
    Shape shape = rows.shape;
    shape.back() = count;
    return Value(shape, std::move(found));
}

// A box has two corners, its part of the overlap that is allowed, and whether it takes part.
inline Value kept_boxes(const Value& boxes) {
    Shape shape = boxes.shape;
    const int size = shape.end()[-2];
    shape.end()[-2] = 2, shape.back() = size;
    Floats rows(elements_in(shape));
    for (size_t list = 0; list < rows.size() / 2 / size; list++) {
        const float* first = &boxes.values()[list * size * 6];
        Ids order;
        for (int box = 0; box < size; box++)
            if (first[6 * box + 5] > 0) order.push_back(box);
        const auto overlap = [&](int better, int other) {
            const float *a = first + 6 * better, *b = first + 6 * other;
            return shared_area(a, b) - a[4] - b[4] > 0;
        };
        for (int box : survivors(order, overlap)) rows[2 * list * size + box] = 1;
    }
    return Value(shape, std::move(rows));
}

// Each expert, which is its inputs and its output, gets only the rows that have chosen it. On
// Vulkan it gets them all, since ncnn ignores what is fed to a blob that is on the GPU already.
inline bool mix_experts(Blobs& blobs, const Value& x, const Value& shares, const Node& experts,
                        Value& total) {
    const size_t width = x.shape.back(), count = experts.items.size(),
                 rows = x.values().size() / width;
    for (size_t number = 0; number < count; number++) {
        Ids chosen;
        Floats inputs;
        const auto chooses = [&](size_t row) { return shares.values()[row * count + number] != 0; };
        bool gets_all = number + 1 == count && !total.is_set();  // so that the total has a width
        for (size_t row = 0; row < rows && blobs.is_on_gpu; row++) gets_all |= chooses(row);
        for (size_t row = 0; row < rows; row++) {
            if (!gets_all && !chooses(row)) continue;
            chosen.push_back(int(row));
            inputs.insert(inputs.end(), &x.values()[row * width], &x.values()[row * width] + width);
        }
        if (chosen.empty()) continue;
        const std::vector<Node>& ends = experts.items[number].items;
        const ncnn::Mat fed =
            Value({1, int(chosen.size()), int(width)}, std::move(inputs)).as_mat(0);
        for (size_t i = 0; i + 1 < ends.size(); i++) blobs.feed(ends[i].text, fed);
        Value made;
        if (!blobs.extract(ends.back().text, made)) return false;
        const size_t wide = made.shape.back();
        if (!total.is_set()) total = Value::zeros({1, int(rows), int(wide)});
        float* sums = total.writable().data();
        for (size_t at = 0; at < chosen.size(); at++) {
            const float share = shares.values()[chosen[at] * count + number];
            const float* own = &made.values()[at * wide];
            for (size_t i = 0; i < wide; i++) sums[chosen[at] * wide + i] += share * own[i];
        }
    }
    return true;
}

inline bool take_shortcut(Blobs& blobs, const Node& shortcut) {
    const std::string& kind = shortcut["kind"].text;
    const Node &takes = shortcut["takes"], &constants = shortcut["constants"];
    Value x, shares, made;
    if (!blobs.extract(takes.at(0).text, x)) return false;
    if (kind == "nms") made = kept_boxes(x);
    else if (kind != "experts") made = places_of_largest(x, constants.at(0).whole(x.shape.back()));
    else if (!blobs.extract(takes.at(1).text, shares) ||
             !mix_experts(blobs, x, shares, constants, made))
        return false;
    return blobs.feed(shortcut["gives"].text, made.as_mat(0));
}

}  // namespace patcher::detail

#endif
