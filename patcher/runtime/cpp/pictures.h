#ifndef PNNX_PATCHER_PICTURES_1
#define PNNX_PATCHER_PICTURES_1

namespace patcher {

// How the bytes of a pixel lie.
enum class Pixels { RGB, BGR, RGBA, BGRA };

namespace detail {

struct Picture {
    Shape shape;       // of the input
    int shorter_side;  // before the centre is cut out; with 0 the picture is stretched
    bool is_bicubic, is_bgr;
    std::vector<float> mean, deviation;  // for each channel, of pixels from 0 to 1
};

// The pixels that make one of the result. Shrinking widens the filter, as the model's training did.
struct Taps {
    int first;
    std::vector<float> weights;

    Taps(int place, int before, int after, bool is_bicubic) {
        const double ratio = double(before) / after, width = (std::max)(ratio, 1.0);
        const double centre = (place + 0.5) * ratio, reach = width * (is_bicubic ? 2 : 1);
        first = (std::max)(int(centre - reach + 0.5), 0);
        double total = 0;
        for (int at = first; at < (std::min)(int(centre + reach + 0.5), before); at++) {
            const double x = std::fabs(at + 0.5 - centre) / width;
            const double cubic = x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
            weights.push_back(float(is_bicubic ? cubic : (std::max)(1 - x, 0.0)));
            total += weights.back();
        }
        for (float& weight : weights) weight = float(weight / total);
    }

    template <class T>
    float mixed(const T* line, size_t step) const {
        float sum = 0;
        for (size_t i = 0; i < weights.size(); i++) sum += weights[i] * line[(first + i) * step];
        return (std::min)((std::max)(sum, 0.f), 255.f);
    }
};

inline Floats prepare(const Picture& wanted, const unsigned char* pixels, int width, int height, Pixels order) {
    if (!pixels || width < 1 || height < 1) return Floats();
    const size_t rank = wanted.shape.size();
    const int channels = wanted.shape[rank - 3], rows = wanted.shape[rank - 2], columns = wanted.shape[rank - 1];
    const int64_t side = wanted.shorter_side, shorter = (std::min)(width, height);
    const int scaled_rows = (std::max)(rows, int(side * height / shorter));
    const int scaled_columns = (std::max)(columns, int(side * width / shorter));
    const int top = (scaled_rows - rows) / 2, left = (scaled_columns - columns) / 2;
    const size_t step = order == Pixels::RGB || order == Pixels::BGR ? 3 : 4;
    const bool is_bgr = order == Pixels::BGR || order == Pixels::BGRA;
    const float brightness[] = {0.299f, 0.587f, 0.114f};

    Floats result(wanted.shape);
    std::vector<float> narrowed(size_t(height) * columns);
    for (int colour = 0; colour < 3; colour++) {
        const unsigned char* plane = pixels + (is_bgr ? 2 - colour : colour);
        for (int x = 0; x < columns; x++) {
            const Taps taps(left + x, width, scaled_columns, wanted.is_bicubic);
            for (int y = 0; y < height; y++) narrowed[size_t(y) * columns + x] = taps.mixed(plane + step * width * y, step);
        }
        const int channel = channels == 1 ? 0 : wanted.is_bgr ? 2 - colour : colour;
        const float share = channels == 1 ? brightness[colour] : 1;
        for (int y = 0; y < rows; y++) {
            const Taps taps(top + y, height, scaled_rows, wanted.is_bicubic);
            float* line = &result.values[(size_t(channel) * rows + y) * columns];
            for (int x = 0; x < columns; x++)
                line[x] += share * (taps.mixed(&narrowed[x], columns) / 255 - wanted.mean[channel]) / wanted.deviation[channel];
        }
    }
    return result;
}

}  // namespace detail
}  // namespace patcher

#endif
