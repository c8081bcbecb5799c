// A WAV file as the samples that a speech model takes.
#ifndef PATCHER_SOUND_H
#define PATCHER_SOUND_H

#include "random.h"
#include "tables.h"

namespace patcher {

// One channel, from -1 to 1.
struct Sound {
    std::vector<float> samples;
    int rate = 16000;

    // By a windowed sinc.
    Sound at_rate(int wanted) const {
        if (wanted == rate) return *this;
        constexpr double lobes = 24, passed = 0.95;  // of the lower rate's band
        const double ratio = double(rate) / wanted, width = (std::max)(ratio, 1.0) / passed;
        Sound made{std::vector<float>(size_t(std::llround(samples.size() / ratio))), wanted};
        for (size_t place = 0; place < made.samples.size(); place++) {
            const double centre = place * ratio, reach = lobes * width;
            double sum = 0;
            for (auto at = size_t((std::max)(std::ceil(centre - reach), 0.0));
                 at < samples.size() && at < centre + reach; at++) {
                const double angle = detail::pi * (at - centre) / width,
                             window = (1 + std::cos(angle / lobes)) / 2;
                sum += samples[at] * (angle == 0 ? 1 : std::sin(angle) / angle) * window * window;
            }
            made.samples[place] = float(sum / width);
        }
        return made;
    }
};

// It has no samples if the file is no WAV file of integers or floats. Channels are averaged.
inline Sound read_wav(const std::string& path) {
    std::string content;
    if (!detail::read_file(path, content) || content.size() < 12 || content.compare(8, 4, "WAVE"))
        return {};
    const auto bytes = reinterpret_cast<const unsigned char*>(content.data());
    const auto number = [&](size_t at, size_t size) {
        uint32_t value = 0;
        return at + size <= content.size() && std::memcpy(&value, bytes + at, size) ? value : 0;
    };
    size_t at = 12, form = 0;
    for (; at + 8 <= content.size() && content.compare(at, 4, "data");
         at += 8 + (number(at + 4, 4) + uint64_t(1)) / 2 * 2)
        if (!content.compare(at, 4, "fmt ")) form = at + 8;
    const uint32_t kind = number(number(form, 2) == 0xFFFE ? form + 24 : form, 2),
                   rate = number(form + 4, 4);
    const size_t channels = number(form + 2, 2), size = number(form + 14, 2) / 8;
    const bool is_float = kind == 3 && (size == 4 || size == 8),
               is_whole = kind == 1 && size >= 1 && size <= 4;
    if (!form || at + 8 > content.size() || !channels || rate < 1000 || rate > 1 << 20 ||
        !(is_float || is_whole))
        return {};
    const size_t count =
        (std::min)(size_t(number(at + 4, 4)), content.size() - at - 8) / size / channels;
    Sound sound{std::vector<float>(count), int(rate)};
    const detail::Floats floats = detail::floats_at(
        bytes + at + 8, size == 4 ? "float32" : "float64", is_float * count * channels);
    for (size_t i = 0; i < count * channels; i++) {
        const uint32_t bits =
            is_float ? 0 : (number(at + 8 + i * size, size) ^ (size == 1) << 7) << (32 - 8 * size);
        sound.samples[i / channels] +=
            (is_float ? floats[i] : std::ldexp(float(int32_t(bits)), -31)) / channels;
    }
    return sound;
}

}  // namespace patcher

#endif
