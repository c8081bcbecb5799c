// How a picture becomes a model's input, as pictures.py has it.
#ifndef PATCHER_PICTURE_H
#define PATCHER_PICTURE_H

#include <cmath>

#include "array.h"
#include "node.h"
#include "random.h"

namespace patcher {

// How the bytes of a pixel lie.
enum class Pixels { RGB, BGR, RGBA, BGRA };

// It is upright, and its rows follow one another with no gap.
struct Picture {
    const unsigned char* pixels = nullptr;
    int width = 0, height = 0;
    Pixels order = Pixels::RGB;

    bool is_empty() const { return !pixels || width < 1 || height < 1; }
    size_t step() const { return order == Pixels::RGB || order == Pixels::BGR ? 3 : 4; }

    // Red is 0.
    const unsigned char* plane(int colour) const {
        return pixels + (order == Pixels::BGR || order == Pixels::BGRA ? 2 - colour : colour);
    }
};

namespace detail {

inline double weight_at(double x, const std::string& filter) {
    const double a = filter == "bicubic" ? -0.5 : -0.75, angle = x * pi;
    if (filter == "lanczos")
        return x == 0 ? 1 : x < 3 ? 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle) : 0;
    if (filter.back() != 'c') return (std::max)(1 - x, 0.0);
    return x < 1 ? ((a + 2) * x - a - 3) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

// The pixels that make one of the result. In the padding there are none.
struct Taps {
    Ids sources;
    std::vector<double> weights;

    Taps(int place, int before, int after, const std::string& filter) {
        if (place < 0 || place >= after) return;
        const double ratio = double(before) / after;
        const double centre = (place + (filter == "nearest_floor" ? 0 : 0.5)) * ratio;
        if (filter[0] == 'n') {
            sources = {(std::min)(int(centre), before - 1)}, weights = {1};
            return;
        }
        const bool is_plain = filter[0] == 'p';  // which shrinking does not widen
        const double width = is_plain ? 1 : (std::max)(ratio, 1.0), reach = 3 * width;
        double total = 0;
        for (int at = int(std::floor(centre - reach)); at < centre + reach; at++) {
            const int source = std::clamp(at, 0, before - 1);
            const double weight = weight_at(std::fabs(at + 0.5 - centre) / width, filter);
            if (weight == 0 || (source != at && !is_plain)) continue;
            sources.push_back(source), weights.push_back(weight);
            total += weight;
        }
        for (double& weight : weights) weight /= total;
    }

    template <class T>
    float mixed(const T* line, size_t step) const {
        double sum = 0;
        for (size_t i = 0; i < weights.size(); i++) sum += weights[i] * line[sources[i] * step];
        return float(std::clamp(sum, 0.0, 255.0));
    }
};

// The height and the width that the picture gets before it is cropped or padded.
inline Shape scaled_size(const Node& wanted, int height, int width) {
    const std::string& rounding = wanted["rounding"].text;
    const int shorter = wanted["resize"].whole();
    const std::string scaling = shorter ? "cover" : wanted["scaling"].text;
    const Shape box =
        shorter ? Shape(2, shorter) : wanted[wanted["box"].is_set() ? "box" : "size"].wholes();
    if (scaling != "cover" && scaling != "fit") return box;
    const auto rounded = [&](double side) {
        side = rounding == "nearest" ? std::nearbyint(side)
               : rounding == "up"    ? std::ceil(side)
                                     : std::floor(side);
        return int(std::clamp(side, 1.0, 1e9));
    };
    if ((int64_t(box[0]) * width > int64_t(box[1]) * height) == (scaling == "cover"))
        return {box[0], rounded(double(box[0]) * width / height)};
    return {rounded(double(box[1]) * height / width), box[1]};
}

inline std::vector<Taps> taps_along(const Node& wanted, int before, int after, int size) {
    const std::string& placement = wanted["placement"].text;
    const int room = size - after;  // which is negative where the picture is cropped
    int offset = placement == "corner" ? 0 : room / 2;
    if (placement == "centre_even" && room < 0) offset = int(std::nearbyint(room / 2.0));
    if (placement == "centre_up" && room > 0) offset = (room + 1) / 2;
    std::vector<Taps> taps;
    for (int place = 0; place < size; place++)
        taps.emplace_back(place - offset, before, after, wanted["interpolation"].text);
    return taps;
}

}  // namespace detail

// `wanted` is a manifest's `picture`. The result is empty if the picture is.
inline Array<float> prepared(const Node& wanted, const Picture& picture, size_t rank = 4) {
    if (picture.is_empty() || !wanted.is_set()) return {};
    const int channels = int(wanted["mean"].items.size());
    const int rows = wanted["size"].at(0).whole(), columns = wanted["size"].at(1).whole();
    const Shape scaled = detail::scaled_size(wanted, picture.height, picture.width);
    const auto down = detail::taps_along(wanted, picture.height, scaled[0], rows);
    const auto across = detail::taps_along(wanted, picture.width, scaled[1], columns);
    const double brightness[] = {0.299, 0.587, 0.114};

    Array<float> result({channels, rows, columns});
    result.shape.insert(result.shape.begin(), rank - 3, 1);
    std::vector<float> narrowed(size_t(picture.height) * columns);
    for (int colour = 0; colour < 3; colour++) {
        for (size_t at = 0; at < narrowed.size(); at++)
            narrowed[at] = across[at % columns].mixed(
                picture.plane(colour) + at / columns * picture.step() * picture.width,
                picture.step());
        const int channel = channels == 1                    ? 0
                            : wanted["colors"].text == "BGR" ? 2 - colour
                                                             : colour;
        const double share = channels == 1 ? brightness[colour] : 1,
                     fill = wanted["fill"].at(channel).number;
        const double mean = wanted["mean"].at(channel).number,
                     deviation = wanted["std"].at(channel).number;
        float* cell = &result.values[size_t(channel) * rows * columns];
        for (const detail::Taps& row : down) {
            for (int x = 0; x < columns; x++) {
                const bool is_padding = row.weights.empty() || across[x].weights.empty();
                *cell++ +=
                    float(share * (is_padding ? fill
                                              : (row.mixed(&narrowed[x], columns) / 255 - mean) /
                                                    deviation));
            }
        }
    }
    return result;
}

}  // namespace patcher

#endif
