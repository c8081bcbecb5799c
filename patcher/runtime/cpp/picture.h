#ifndef PNNX_PATCHER_PICTURE_2
#define PNNX_PATCHER_PICTURE_2

namespace patcher {

// How the bytes of a pixel lie.
enum class Pixels { RGB, BGR, RGBA, BGRA };

namespace detail {

enum class Filter { bilinear, bicubic, lanczos, plain_bilinear, plain_bicubic, nearest, nearest_floor };
enum class Scaling { stretch, cover, fit };
enum class Rounding { down, nearest, up };
enum class Placement { centre, centre_even, centre_up, corner };

// The manifest's `picture`.
struct Picture {
    Shape shape, box;  // of the input; the height and width that the picture is scaled to
    Scaling scaling;
    Rounding rounding;
    Placement placement;
    Filter filter;
    bool is_bgr;
    std::vector<float> mean, deviation, fill;  // for each channel

    Shape scaled(int height, int width) const {
        if (scaling == Scaling::stretch) return box;
        const auto rounded = [&](double side) {
            side = rounding == Rounding::down ? std::floor(side) : rounding == Rounding::up ? std::ceil(side) : std::nearbyint(side);
            return (std::max)(int(side), 1);
        };
        if ((int64_t(box[0]) * width > int64_t(box[1]) * height) == (scaling == Scaling::cover))
            return Shape{box[0], rounded(double(box[0]) * width / height)};
        return Shape{rounded(double(box[1]) * height / width), box[1]};
    }

    // `room` is what is left over, which is negative where the picture is cropped.
    int offset(int room) const {
        if (placement == Placement::centre_even && room < 0) return int(std::nearbyint(room / 2.0));
        if (placement == Placement::centre_up && room > 0) return (room + 1) / 2;
        return placement == Placement::corner ? 0 : room / 2;
    }
};

inline double weight_at(double x, Filter filter) {
    if (filter == Filter::bilinear || filter == Filter::plain_bilinear) return (std::max)(1 - x, 0.0);
    const double a = filter == Filter::bicubic ? -0.5 : -0.75, angle = x * 3.141592653589793;
    if (filter == Filter::lanczos) return x == 0 ? 1 : x < 3 ? 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle) : 0;
    return x < 1 ? ((a + 2) * x - a - 3) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

// The pixels that make one of the result. In the padding there are none.
struct Taps {
    std::vector<int> sources;
    std::vector<float> weights;

    Taps(int place, int before, int after, Filter filter) {
        if (place < 0 || place >= after) return;
        const double ratio = double(before) / after, centre = (place + (filter == Filter::nearest_floor ? 0 : 0.5)) * ratio;
        if (filter == Filter::nearest || filter == Filter::nearest_floor) {
            sources.push_back((std::min)(int(centre), before - 1));
            weights.push_back(1);
            return;
        }
        const bool is_plain = filter == Filter::plain_bilinear || filter == Filter::plain_bicubic;
        const double width = is_plain ? 1 : (std::max)(ratio, 1.0), reach = 3 * width;
        double total = 0;
        for (int at = int(std::floor(centre - reach)); at < centre + reach; at++) {
            const int source = (std::min)((std::max)(at, 0), before - 1);
            const double weight = weight_at(std::fabs(at + 0.5 - centre) / width, filter);
            if (weight == 0 || (source != at && !is_plain)) continue;
            sources.push_back(source);
            weights.push_back(float(weight));
            total += weight;
        }
        for (float& weight : weights) weight = float(weight / total);
    }

    template <class T>
    float mixed(const T* line, size_t step) const {
        float sum = 0;
        for (size_t i = 0; i < weights.size(); i++) sum += weights[i] * line[sources[i] * step];
        return (std::min)((std::max)(sum, 0.f), 255.f);
    }
};

inline Floats prepare(const Picture& wanted, const unsigned char* pixels, int width, int height, Pixels order) {
    if (!pixels || width < 1 || height < 1) return Floats();
    const size_t rank = wanted.shape.size();
    const int channels = wanted.shape[rank - 3], rows = wanted.shape[rank - 2], columns = wanted.shape[rank - 1];
    const Shape scaled = wanted.scaled(height, width);
    std::vector<Taps> down, across;
    for (int y = 0; y < rows; y++) down.emplace_back(y - wanted.offset(rows - scaled[0]), height, scaled[0], wanted.filter);
    for (int x = 0; x < columns; x++) across.emplace_back(x - wanted.offset(columns - scaled[1]), width, scaled[1], wanted.filter);
    const size_t step = order == Pixels::RGB || order == Pixels::BGR ? 3 : 4;
    const bool is_bgr = order == Pixels::BGR || order == Pixels::BGRA;
    const float brightness[] = {0.299f, 0.587f, 0.114f};

    Floats result(wanted.shape);
    std::vector<float> narrowed(size_t(height) * columns);
    for (int colour = 0; colour < 3; colour++) {
        const unsigned char* plane = pixels + (is_bgr ? 2 - colour : colour);
        for (int y = 0; y < height; y++)
            for (int x = 0; x < columns; x++) narrowed[size_t(y) * columns + x] = across[x].mixed(plane + step * width * y, step);
        const int channel = channels == 1 ? 0 : wanted.is_bgr ? 2 - colour : colour;
        const float share = channels == 1 ? brightness[colour] : 1;
        for (int y = 0; y < rows; y++) {
            float* line = &result.values[(size_t(channel) * rows + y) * columns];
            for (int x = 0; x < columns; x++) {
                const float value = (down[y].mixed(&narrowed[x], columns) / 255 - wanted.mean[channel]) / wanted.deviation[channel];
                line[x] += share * (down[y].weights.empty() || across[x].weights.empty() ? wanted.fill[channel] : value);
            }
        }
    }
    return result;
}

}  // namespace detail
}  // namespace patcher

#endif
