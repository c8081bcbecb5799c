// What passes from one step of a schedule to the next.
#ifndef PATCHER_VALUE_H
#define PATCHER_VALUE_H

#include <cmath>
#include <map>
#include <memory>
#include <type_traits>

#include "array.h"
#include "mat.h"
#include "node.h"

namespace patcher {
namespace detail {

// By its bits, as a program may be built with -ffast-math.
inline bool is_finite(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return (bits >> 23 & 255) != 255;
}

inline size_t cells_in(const ncnn::Mat& mat) {
    return size_t(mat.w) * mat.h * mat.d * mat.c * mat.n;
}

// Without the batch.
inline Shape shape_of(const ncnn::Mat& mat) {
    if (mat.dims == 4) return {mat.c, mat.d, mat.h, mat.w};
    const Shape sizes{mat.c, mat.h, mat.w};
    return Shape(sizes.end() - mat.dims, sizes.end());
}

// Copies between a Mat and an array of this shape, in runs that are contiguous in both.
inline void copy_cells(const ncnn::Mat& mat, float* array, const Shape& shape, int batch_axis,
                       bool into_mat) {
    const size_t plane = size_t(mat.w) * mat.h * mat.d, inner = elements_in(shape, batch_axis + 1);
    for (int item = 0; item < mat.n; item++) {
        for (size_t at = 0, count; at < plane * mat.c; at += count) {
            count = (std::min)(plane - at % plane, inner - at % inner);
            float* cells =
                static_cast<float*>(mat.batch(item).data) + at / plane * mat.cstep + at % plane;
            float* own = array + (at / inner * mat.n + item) * inner + at % inner;
            std::memcpy(into_mat ? cells : own, into_mat ? own : cells, count * sizeof(float));
        }
    }
}

}  // namespace detail

// A number, a text, a tensor or a list. A tensor's integers are floats, as they are in ncnn.
class Value {
public:
    enum class Kind { None, Number, Text, Tensor, List };

    Kind kind = Kind::None;
    double number = 0;
    std::string text;
    std::vector<Value> items;
    Shape shape;
    bool is_bool = false;
    bool is_complex = false;  // then the last axis of `shape` has the two parts
    ncnn::Mat mat;            // a graph's result stays here until it is read
    int batch_axis = -1;      // of `mat`

    Value() = default;
    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
    Value(T given) : kind(Kind::Number), number(double(given)), is_bool(std::is_same_v<T, bool>) {}
    Value(std::string given) : kind(Kind::Text), text(std::move(given)) {}
    Value(const char* given) : Value(std::string(given)) {}
    template <class T>
    Value(const Array<T>& array) : Value(array.shape, {array.values.begin(), array.values.end()}) {}
    Value(Shape sizes, detail::Floats given)
        : kind(Kind::Tensor),
          shape(std::move(sizes)),
          cells(std::make_shared<detail::Floats>(std::move(given))) {}

    static Value zeros(const Shape& shape) {
        return Value(shape, detail::Floats(elements_in(shape)));
    }

    static Value of(const ncnn::Mat& mat, Shape shape, int batch_axis) {
        Value value;
        value.kind = Kind::Tensor, value.mat = mat, value.shape = std::move(shape);
        value.batch_axis = batch_axis;
        return value;
    }

    static Value of(const Node& node) {
        return node.kind == Node::Number ? node.number
               : node.kind == Node::Text ? node.text
                                         : Value();
    }

    const detail::Floats& values() const {
        if (cells) return *cells;
        cells = std::make_shared<detail::Floats>(elements_in(shape), float(number));
        if (!mat.empty()) detail::copy_cells(mat, cells->data(), shape, batch_axis, false);
        return *cells;
    }

    // With `is_spent`, no other value that shares them will be read again.
    detail::Floats& writable(bool is_spent = false) {
        if (values(); cells.use_count() > 1 && !(is_spent && is_canvas))
            cells = std::make_shared<detail::Floats>(*cells);
        mat.release();
        is_canvas = true;
        return *cells;
    }

    // With this value's dtype.
    Value like(Shape sizes, detail::Floats given) const {
        Value value(std::move(sizes), std::move(given));
        value.is_bool = is_bool, value.is_complex = is_complex;
        return value;
    }

    template <class T>
    Array<T> array() const {
        return Array<T>(shape, std::vector<T>(values().begin(), values().end()));
    }

    bool is_set() const { return kind != Kind::None; }
    double scalar() const {
        return kind == Kind::Tensor && !values().empty() ? values()[0] : number;
    }
    int whole() const { return int(std::clamp(scalar(), -2e9, 2e9)); }
    int rank() const { return int(shape.size()) - is_complex; }

    // `axis` is ncnn's batch, or -1.
    ncnn::Mat as_mat(int axis) const {
        Shape sizes = shape;
        const int count = axis < 0 ? 1 : sizes[axis];
        if (axis >= 0) sizes.erase(sizes.begin() + axis);
        if (!mat.empty() && axis == batch_axis && detail::shape_of(mat) == sizes) return mat;
        const size_t bytes = sizeof(float);
        ncnn::Mat made;
        switch (sizes.size()) {
            case 0: made.create(1, bytes, 1, count); break;
            case 1: made.create(sizes[0], bytes, 1, count); break;
            case 2: made.create(sizes[1], sizes[0], bytes, 1, count); break;
            case 3: made.create(sizes[2], sizes[1], sizes[0], bytes, 1, count); break;
            default: made.create(sizes[3], sizes[2], sizes[1], sizes[0], bytes, 1, count);
        }
        if (values(); !made.empty()) detail::copy_cells(made, cells->data(), shape, axis, true);
        return made;
    }

private:
    mutable std::shared_ptr<detail::Floats> cells;
    bool is_canvas = false;  // the cells are a copy that was made to be written to
};

using Values = std::map<std::string, Value>;  // by name

}  // namespace patcher

#endif
