// The tensors that a program gives and gets.
#ifndef PATCHER_ARRAY_H
#define PATCHER_ARRAY_H

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace patcher {

using Shape = std::vector<int>;
using Ids = std::vector<int>;

inline size_t elements_in(const Shape& shape, size_t first_axis = 0, size_t end = SIZE_MAX) {
    size_t count = 1;
    for (size_t axis = first_axis; axis < end && axis < shape.size(); axis++) count *= shape[axis];
    return count;
}

// As PyTorch has it: with its batch axis, and the last axis innermost.
template <class T>
struct Array {
    Shape shape;
    std::vector<T> values;

    Array() = default;
    explicit Array(const Shape& sizes) : shape(sizes), values(elements_in(sizes)) {}
    Array(const Shape& sizes, std::vector<T> content) : shape(sizes), values(std::move(content)) {}
};

namespace detail {

using Floats = std::vector<float>;

inline std::string text_of(const Shape& shape) {
    std::string text;
    for (int size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "[" + text + "]";
}

}  // namespace detail
}  // namespace patcher

#endif
