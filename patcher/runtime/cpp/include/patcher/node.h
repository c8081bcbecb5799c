// A manifest as a tree, and its packed form, which packing.py writes.
#ifndef PATCHER_NODE_H
#define PATCHER_NODE_H

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace patcher {

// Whatever a node lacks reads as an empty one.
struct Node {
    enum Kind : char { Null = 'n', Number = 'd', Text = 's', List = 'l', Map = 'm' };

    Kind kind = Null;
    double number = 0;  // true is 1
    std::string text, key;
    std::vector<Node> items;

    const Node& operator[](std::string_view name) const {
        for (const Node& item : items)
            if (item.key == name) return item;
        return nothing();
    }

    const Node& at(size_t place) const { return place < items.size() ? items[place] : nothing(); }
    bool is_set() const { return kind != Null; }
    bool is_true() const { return number != 0; }
    int whole(int otherwise = 0) const {
        return kind == Number ? int(std::clamp(number, -2e9, 2e9)) : otherwise;
    }

    // A number counts as a list of one.
    std::vector<int> wholes() const {
        std::vector<int> found(kind == Number, whole());
        for (const Node& item : items) found.push_back(item.whole());
        return found;
    }

    // A null node if the bytes are cut off.
    static Node unpacked(const unsigned char* bytes, size_t size) {
        std::string_view rest(reinterpret_cast<const char*>(bytes), size);
        Node node;
        return node.read(rest, 0) && rest.empty() ? node : Node();
    }

    void pack(std::string& bytes) const {
        bytes += kind;
        if (kind == Number) bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
        if (kind == Text) pack_text(text, bytes);
        if (kind == List || kind == Map) pack_count(items.size(), bytes);
        for (const Node& item : items) {
            if (kind == Map) pack_text(item.key, bytes);
            item.pack(bytes);
        }
    }

private:
    static constexpr int deepest = 100;

    static const Node& nothing() {
        static const Node none;
        return none;
    }

    static void pack_count(size_t size, std::string& bytes) {
        const auto count = uint32_t(size);
        bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
    }

    static void pack_text(const std::string& text, std::string& bytes) {
        pack_count(text.size(), bytes);
        bytes += text;
    }

    static bool take(std::string_view& rest, void* target, size_t size) {
        if (rest.size() < size) return false;
        std::memcpy(target, rest.data(), size);
        rest.remove_prefix(size);
        return true;
    }

    static bool take_text(std::string_view& rest, std::string& text) {
        uint32_t size;
        if (!take(rest, &size, sizeof size) || size > rest.size()) return false;
        text.resize(size);
        return take(rest, text.data(), size);
    }

    bool read(std::string_view& rest, int depth) {
        uint32_t count;
        if (!take(rest, &kind, 1) || depth > deepest) return false;
        if (kind == Number) return take(rest, &number, sizeof number);
        if (kind == Text) return take_text(rest, text);
        if (kind != List && kind != Map) return kind == Null;
        if (!take(rest, &count, sizeof count)) return false;
        while (count--) {
            Node& item = items.emplace_back();
            if (kind == Map && !take_text(rest, item.key)) return false;
            if (!item.read(rest, depth + 1)) return false;
        }
        return true;
    }
};

}  // namespace patcher

#endif
