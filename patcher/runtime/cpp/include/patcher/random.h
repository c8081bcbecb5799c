// Noise and samples. A seed gives the same ones as in noise.py.
#ifndef PATCHER_RANDOM_H
#define PATCHER_RANDOM_H

#include <cmath>
#include <cstdint>

namespace patcher::detail {

constexpr double pi = 3.141592653589793;

// SplitMix64.
class Random {
public:
    explicit Random(uint64_t seed) : state(mixed(seed)) {}

    double uniform() { return std::ldexp(double(next() >> 40), -24); }

    double normal() {
        const uint64_t word = next();
        const double size = std::ldexp(double(word >> 32) + 0.5, -32);
        const double turn = std::ldexp(double(word & 0xFFFFFFFF), -32);
        return std::sqrt(-2 * std::log(size)) * std::cos(2 * pi * turn);
    }

private:
    uint64_t state;

    uint64_t next() { return mixed(state += 0x9E3779B97F4A7C15u); }

    static uint64_t mixed(uint64_t word) {
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9u;
        word = (word ^ word >> 27) * 0x94D049BB133111EBu;
        return word ^ word >> 31;
    }
};

}  // namespace patcher::detail

#endif
