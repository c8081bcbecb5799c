// How a picture becomes the inputs of a vision-language model, as views.py has it.
#ifndef PATCHER_VIEWS_H
#define PATCHER_VIEWS_H

#include "picture.h"
#include "value.h"

namespace patcher::detail {

// RGB bytes. It is resized with Pillow's own integer arithmetic.
struct Image {
    int height, width;
    std::vector<unsigned char> bytes;

    static Image of(const Picture& picture) {
        Image image{picture.height, picture.width, {}};
        image.bytes.resize(size_t(3) * image.height * image.width);
        for (size_t at = 0; at < image.bytes.size(); at++)
            image.bytes[at] = picture.plane(at % 3)[at / 3 * picture.step()];
        return image;
    }

    Image resized(int rows, int columns, const std::string& filter) const {
        const Image narrowed{height, columns, along(height, width, 3, columns, filter)};
        return {rows, columns, narrowed.along(1, height, size_t(3) * columns, rows, filter)};
    }

private:
    std::vector<unsigned char> along(size_t outer, int before, size_t inner, int after,
                                     const std::string& filter) const {
        constexpr int bits = 22;
        std::vector<unsigned char> made(outer * after * inner);
        for (int place = 0; place < after; place++) {
            const Taps taps(place, before, after, filter);
            Ids weights;
            for (double weight : taps.weights)
                weights.push_back(int(std::lround(std::ldexp(weight, bits))));
            for (size_t line = 0; line < outer * inner; line++) {
                const unsigned char* first = &bytes[line / inner * before * inner + line % inner];
                int sum = 1 << (bits - 1);
                for (size_t i = 0; i < weights.size(); i++)
                    sum += weights[i] * first[taps.sources[i] * inner];
                made[(line / inner * after + place) * inner + line % inner] =
                    std::clamp(sum >> bits, 0, 255);
            }
        }
        return made;
    }
};

// The pieces of one picture, each as the method `picture` takes it.
class Views {
public:
    std::vector<Value> pieces;  // there are none if the picture is too narrow
    std::string key = "0x0";    // of its wording

    Views(const Node& medium, const Picture& picture)
        : views(medium["views"]), filter(views["interpolation"].text) {
        const size_t rank = 3 + medium["leading"].whole();
        if (views["patches"].is_set()) add_patches(Image::of(picture), views["patches"]);
        else if (views["tiles"].is_set()) add_tiles(Image::of(picture), views["tiles"], rank);
        else pieces.emplace_back(prepared(views["fixed"], picture, rank));
    }

private:
    const Node& views;
    const std::string& filter;

    void add_square(const Image& image, int top, int left, int side, int frames,
                    Floats& values) const {
        for (int plane = 0; plane < 3 * frames; plane++) {
            const int colour = plane / frames;
            const double mean = views["mean"].at(colour).number,
                         deviation = views["std"].at(colour).number;
            for (size_t y = top; y < size_t(top + side); y++)
                for (int x = left; x < left + side; x++)
                    values.push_back(
                        float((image.bytes[(y * image.width + x) * 3 + colour] / 255.f - mean) /
                              deviation));
        }
    }

    void add_patches(const Image& whole, const Node& form) {
        const int side = form["side"].whole(), merge = form["merge"].whole(), block = side * merge;
        const double height = whole.height, width = whole.width, area = height * width;
        if (height > 200 * width || width > 200 * height) return;
        const double kept =
            std::nearbyint(height / block) * std::nearbyint(width / block) * block * block;
        const double least = form["least_pixels"].number, most = form["most_pixels"].number;
        const auto blocks = [&](double size) {
            if (kept > most) return (std::max)(int(size / std::sqrt(area / most) / block), 1);
            return int(kept < least ? std::ceil(size * std::sqrt(least / area) / block)
                                    : std::nearbyint(size / block));
        };
        const int rows = blocks(height), columns = blocks(width);
        const Image image = whole.resized(rows * block, columns * block, filter);
        Floats values;
        for (int at = 0; at < rows * columns; at++)
            for (int part = 0; part < merge * merge; part++)
                add_square(image, at / columns * block + part / merge * side,
                           at % columns * block + part % merge * side, side, form["frames"].whole(),
                           values);
        pieces.emplace_back(Shape{rows, columns, int(values.size() / rows / columns)}, values);
    }

    // Row by row, and then the whole picture.
    void add_tiles(Image image, const Node& form, size_t rank) {
        const int side = form["side"].whole(), longest = form["longest"].whole();
        const auto shorter = [&](int longer) {
            const double ratio = double(image.width) / image.height;
            return int(ratio >= 1 ? longer / ratio : longer * ratio);
        };
        const auto resize = [&](int longer, int other) {
            image = image.width >= image.height ? image.resized(other, longer, filter)
                                                : image.resized(longer, other, filter);
        };
        const auto add = [&](const Image& source, int top, int left) {
            Shape shape{3, side, side};
            Floats values;
            shape.insert(shape.begin(), rank - 3, 1);
            add_square(source, top, left, side, 1, values);
            pieces.emplace_back(shape, std::move(values));
        };
        resize(longest, (std::max)(shorter(longest) + shorter(longest) % 2, 1));
        const int whole = (longest + side - 1) / side * side;
        resize(whole, (std::max)((shorter(whole) + side - 1) / side, 1) * side);
        const int rows = image.height / side, columns = image.width / side;
        for (int at = 0; at < rows * columns; at++)
            add(image, at / columns * side, at % columns * side);
        if (rows * columns == 1) return;
        add(image.resized(side, side, filter), 0, 0);
        key = std::to_string(rows) + "x" + std::to_string(columns);
    }
};

}  // namespace patcher::detail

#endif
