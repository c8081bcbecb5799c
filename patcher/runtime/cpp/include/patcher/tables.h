// Numbers that lie in a file: a pipeline's constants, and embeddings that are tied to a head.
#ifndef PATCHER_TABLES_H
#define PATCHER_TABLES_H

#include "files.h"
#include "value.h"

namespace patcher::detail {

// A dtype's name ends with its bits.
inline size_t bytes_of(const std::string& dtype) {
    const size_t digits = dtype.find_first_of("123456789");
    return digits == std::string::npos ? 1 : size_t(std::atoi(&dtype[digits]) / 8);
}

template <class T>
void convert_cells(const unsigned char* bytes, Floats& values) {
    for (size_t i = 0; i < values.size(); i++) {
        T value;
        std::memcpy(&value, bytes + i * sizeof value, sizeof value);
        if constexpr (std::is_same_v<T, uint16_t>) values[i] = ncnn::float16_to_float32(value);
        else values[i] = float(value);
    }
}

inline Floats floats_at(const unsigned char* bytes, const std::string& dtype, size_t count) {
    Floats values(count);
    if (dtype == "float32" || dtype == "complex64") convert_cells<float>(bytes, values);
    else if (dtype == "float64" || dtype == "complex128") convert_cells<double>(bytes, values);
    else if (dtype == "float16") convert_cells<uint16_t>(bytes, values);
    else if (dtype == "int64") convert_cells<int64_t>(bytes, values);
    else if (dtype == "int32") convert_cells<int32_t>(bytes, values);
    else if (dtype == "int16") convert_cells<int16_t>(bytes, values);
    else if (dtype == "int8") convert_cells<int8_t>(bytes, values);
    else convert_cells<uint8_t>(bytes, values);
    return values;
}

inline Value constant_in(const std::string& content, const Node& place) {
    const std::string& dtype = place["dtype"].text;
    const bool is_complex = dtype[0] == 'c';
    Shape shape = place["shape"].wholes();
    if (is_complex) shape.push_back(2);
    auto bytes = reinterpret_cast<const unsigned char*>(content.data());
    Value value(shape,
                floats_at(bytes + size_t(place["offset"].number), dtype, elements_in(shape)));
    value.is_bool = dtype == "bool", value.is_complex = is_complex;
    return value;
}

// A blob's `table`. Of a file it keeps a copy, so that a later export to it changes nothing.
class Table {
public:
    explicit Table(const Node& described)
        : node(described),
          rows(node["rows"].whole()),
          width(node["width"].whole()),
          block(node["block"].whole(int(width))),
          blocks((width + block - 1) / block) {}

    void make_room(Parts& parts) const {
        const auto reserve = [&](const char* key, size_t bytes) {
            if (node[key].is_set()) parts[int64_t(node[key].number)].resize(bytes);
        };
        reserve("offset", rows * width * bytes_of(node["dtype"].text));
        reserve("scales", 4 * (node["block"].is_set() ? rows * blocks : 1));
        reserve("row_factors", 4 * rows);
        reserve("column_factors", 4 * width);
    }

    Value rows_of(const Value& ids, const Parts& parts, Bytes memory) const {
        const auto stored = [&](const char* key, const std::string& dtype, size_t first,
                                size_t count) {
            if (!node[key].is_set()) return Floats(count, 1);
            const auto offset = int64_t(node[key].number);
            const unsigned char* start =
                memory.data ? static_cast<const unsigned char*>(memory.data) + offset
                            : parts.find(offset)->second.data();
            return floats_at(start + first * bytes_of(dtype), dtype, count);
        };
        const Floats columns = stored("column_factors", "float32", 0, width);
        Floats found;
        for (float value : ids.values()) {
            const auto id = size_t(value);
            const Floats row = stored("offset", node["dtype"].text, id * width, width);
            const Floats scales =
                stored("scales", "float32", node["block"].is_set() * id * blocks, blocks);
            const float factor = stored("row_factors", "float32", id, 1)[0];
            for (size_t i = 0; i < width; i++)
                found.push_back(row[i] / scales[i / block] * factor * columns[i]);
        }
        Shape shape = ids.shape;
        shape.push_back(int(width));
        return Value(shape, std::move(found));
    }

private:
    const Node& node;
    size_t rows, width, block, blocks;
};

}  // namespace patcher::detail

#endif
