// Slices, indices and broadcasting, by NumPy's rules.
#ifndef PATCHER_INDEXING_H
#define PATCHER_INDEXING_H

#include <optional>

#include "value.h"

namespace patcher::detail {

// Places in an array, and the shape that they have as a result.
struct Picks {
    Shape shape;
    std::vector<size_t> starts;  // of runs of `run` values
    size_t run = 1;

    Value from(const Value& x) const {
        Floats found(starts.size() * run);
        for (size_t i = 0; i < starts.size() && run; i++)
            std::memcpy(&found[i * run], &x.values()[starts[i]], run * sizeof(float));
        return x.like(shape, std::move(found));
    }
};

inline int axis_in(int rank, const Value& axis) {
    return rank ? (axis.whole() % rank + rank) % rank : 0;
}

// `bounds` are the start, the end and the step. Each may be unset, or left out.
inline Ids slice_of(int size, const Value* bounds, size_t count) {
    const auto bound = [&](size_t place, int otherwise) {
        if (place >= count || !bounds[place].is_set()) return otherwise;
        const int given = bounds[place].whole();
        return std::clamp(given < 0 ? given + size : given, 0, size);
    };
    const int step = count > 2 && bounds[2].is_set() ? (std::max)(bounds[2].whole(), 1) : 1;
    Ids places;
    for (int64_t at = bound(0, 0); at < bound(1, size); at += step) places.push_back(int(at));
    return places;
}

inline Picks along(const Shape& shape, int axis, const Ids& places, bool keeps_axis = true) {
    Picks picks{shape, {}, elements_in(shape, axis + 1)};
    picks.shape[axis] = int(places.size());
    if (!keeps_axis) picks.shape.erase(picks.shape.begin() + axis);
    for (size_t outer = 0; outer < elements_in(shape, 0, axis); outer++)
        for (int place : places) picks.starts.push_back((outer * shape[axis] + place) * picks.run);
    return picks;
}

// For each element of `shape` in turn, the sum of its indices times `strides`.
inline std::vector<size_t> offsets_of(const Shape& shape, const std::vector<size_t>& strides) {
    std::vector<size_t> found{0};
    for (size_t axis = 0; axis < shape.size(); axis++) {
        std::vector<size_t> finer;
        for (size_t start : found)
            for (int index = 0; index < shape[axis]; index++)
                finer.push_back(start + index * strides[axis]);
        found.swap(finer);
    }
    return found;
}

inline std::optional<Floats> broadcast(const Value& x, const Shape& shape) {
    if (x.shape == shape) return x.values();
    std::vector<size_t> strides(shape.size());
    for (size_t back = 1; back <= x.shape.size(); back++) {
        const size_t axis = x.shape.size() - back;
        if (x.shape[axis] == 1) continue;
        if (back > shape.size() || x.shape[axis] != shape[shape.size() - back]) return std::nullopt;
        strides[shape.size() - back] = elements_in(x.shape, axis + 1);
    }
    Floats found;
    for (size_t offset : offsets_of(shape, strides)) found.push_back(x.values()[offset]);
    return found;
}

// For each axis, the indices of the values that are not zero.
inline std::vector<Floats> nonzero_in(const Value& x) {
    std::vector<Floats> found(x.shape.size());
    for (size_t place = 0; place < x.values().size(); place++) {
        if (x.values()[place] == 0) continue;
        for (size_t axis = found.size(), rest = place; axis--; rest /= x.shape[axis])
            found[axis].push_back(float(rest % x.shape[axis]));
    }
    return found;
}

// An index that is unset takes its whole axis. Nothing if they do not fit the shape.
inline std::optional<Picks> picked(const Shape& shape, const Value* given, size_t count) {
    std::vector<Value> indices;
    for (const Value* index = given; index != given + count; index++) {
        if (!index->is_bool) indices.push_back(*index);
        for (Floats& each : index->is_bool ? nonzero_in(*index) : std::vector<Floats>())
            indices.emplace_back(Shape{int(each.size())}, each);
    }
    if (indices.size() > shape.size()) return std::nullopt;
    Shape shared, axes;
    for (size_t axis = 0; axis < indices.size(); axis++) {
        if (!indices[axis].is_set()) continue;
        const Shape& own = indices[axis].shape;
        axes.push_back(int(axis));
        if (own.size() > shared.size())
            shared.insert(shared.begin(), own.size() - shared.size(), 1);
        for (size_t back = 1; back <= own.size(); back++)
            if (own[own.size() - back] != 1) shared[shared.size() - back] = own[own.size() - back];
    }
    if (axes.empty()) return Picks{shape, {0}, elements_in(shape)};
    std::vector<size_t> inner(elements_in(shared));
    for (int axis : axes) {
        const auto places = broadcast(indices[axis], shared);
        for (size_t i = 0; i < inner.size(); i++) {
            if (!places || !((*places)[i] >= -shape[axis] && (*places)[i] < shape[axis]))
                return std::nullopt;
            inner[i] += size_t((*places)[i] + ((*places)[i] < 0 ? shape[axis] : 0)) *
                        elements_in(shape, axis + 1);
        }
    }
    // The indices' axes stay where they are only if no whole axis lies between them.
    const bool are_together = axes.back() - axes[0] + 1 == int(axes.size());
    Shape whole;
    std::vector<size_t> strides;
    for (int axis = 0; axis < axes.back(); axis++)
        if (!indices[axis].is_set())
            whole.push_back(shape[axis]), strides.push_back(elements_in(shape, axis + 1));
    const std::vector<size_t> outer = offsets_of(whole, strides);
    Picks picks{are_together ? whole : shared, {}, elements_in(shape, axes.back() + 1)};
    for (const Shape& more :
         {are_together ? shared : whole, Shape(shape.begin() + axes.back() + 1, shape.end())})
        picks.shape.insert(picks.shape.end(), more.begin(), more.end());
    for (size_t first : are_together ? outer : inner)
        for (size_t second : are_together ? inner : outer) picks.starts.push_back(first + second);
    return picks;
}

}  // namespace patcher::detail

#endif
