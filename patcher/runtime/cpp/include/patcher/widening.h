// Widens 4-bit matrices to 8 bits as they load. ncnn has fast kernels only for the wider form.
#ifndef PATCHER_WIDENING_H
#define PATCHER_WIDENING_H

#include "datareader.h"
#include "node.h"

namespace patcher::detail {

inline void widen_layers(std::string& param) {
    constexpr std::string_view four_bits = " 18=400";
    for (size_t at = 0; (at = param.find(four_bits, at)) != param.npos; at += four_bits.size())
        if (!param.compare(param.rfind('\n', at) + 1, 5, "Gemm ")) param[at + 4] = '8';
}

// ncnn asks for each matrix in one piece. Each has its offset in the file, its rows and its width.
class WideningReader : public ncnn::DataReader {
public:
    mutable size_t offset = 0;  // in the file

    WideningReader(const ncnn::DataReader& file, const Node& widened)
        : source(file), matrices(widened) {}

    size_t read(void* buffer, size_t size) const override {
        const Node& matrix = matrices.at(done);
        if (!matrix.is_set() || double(offset) != matrix.at(0).number) return take(buffer, size);
        const size_t rows = matrix.at(1).whole(), width = matrix.at(2).whole();
        if (size != aligned(rows * width)) return 0;
        const size_t row_bytes = (width + 1) / 2;
        std::vector<unsigned char> pairs(aligned(rows * row_bytes));
        if (take(pairs.data(), pairs.size()) != pairs.size()) return 0;
        auto whole = static_cast<signed char*>(buffer);
        for (size_t row = 0; row < rows; row++)
            for (size_t k = 0; k < width; k++)
                *whole++ = ((pairs[row * row_bytes + k / 2] >> k % 2 * 4 & 15) ^ 8) - 8;
        done++;
        return size;
    }

private:
    const ncnn::DataReader& source;
    const Node& matrices;
    mutable size_t done = 0;

    static size_t aligned(size_t size) { return (size + 3) / 4 * 4; }

    size_t take(void* buffer, size_t size) const {
        const size_t count = source.read(buffer, size);
        offset += count;
        return count;
    }
};

}  // namespace patcher::detail

#endif
