// The checksum of the manifest's `digests`, as digests.py has it.
#ifndef PATCHER_DIGEST_H
#define PATCHER_DIGEST_H

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

namespace patcher::detail {

// The bytes may come in pieces of any size.
class Digest {
public:
    Digest() {
        for (size_t i = 0; i < words; i++) keys[i] = key(i);
    }

    Digest& add(const void* bytes, size_t count) {
        auto next = static_cast<const unsigned char*>(bytes);
        while (count) {
            const size_t held = size % sizeof block, taken = (std::min)(count, sizeof block - held);
            if (taken < sizeof block) std::memcpy(block + held, next, taken);
            if (held + taken == sizeof block) total += share(held ? block : next);
            size += taken, next += taken, count -= taken;
        }
        return *this;
    }

    std::string text() {
        std::memset(block + size % sizeof block, 0, sizeof block - size % sizeof block);
        const unsigned long long length = size, sum = total + share(block);
        char letters[40];
        std::snprintf(letters, sizeof letters, "%llu:%016llx", length, sum);
        return letters;
    }

private:
    static constexpr size_t words = 1024;
    uint64_t keys[words], size = 0, total = 0;
    unsigned char block[4 * words];

    static uint64_t mixed(uint64_t word) {
        for (int round = 0; round < 2; round++) word = (word ^ word >> 32) * 0x9E3779B97F4A7C15u;
        return word;
    }

    static uint64_t key(uint64_t place) { return mixed(place + 1) | 1; }

    uint64_t share(const unsigned char* bytes) const {
        uint64_t sum = 0;
        for (size_t i = 0; i < words; i++) {
            uint32_t word;
            std::memcpy(&word, bytes + 4 * i, 4);
            sum += word * keys[i];
        }
        return mixed(sum) * key(size / sizeof block);
    }
};

}  // namespace patcher::detail

#endif
