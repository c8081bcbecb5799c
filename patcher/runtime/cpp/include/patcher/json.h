// Reads STEM.patcher.json while a program runs. It is optional, and needs nlohmann/json.
#ifndef PATCHER_JSON_H
#define PATCHER_JSON_H

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "files.h"
#include "node.h"

namespace patcher {
namespace detail {

inline Node node_of(const nlohmann::ordered_json& json, int depth) {
    Node node;
    if (json.is_boolean() || json.is_number()) {
        node.kind = Node::Number;
        node.number = json.is_boolean() ? json.get<bool>() : json.get<double>();
    } else if (json.is_string()) {
        node.kind = Node::Text;
        node.text = json.get<std::string>();
    } else if (json.is_structured() && depth < 100) {
        node.kind = json.is_object() ? Node::Map : Node::List;
        for (const auto& item : json.items())
            node.items.emplace_back(node_of(item.value(), depth + 1)).key =
                json.is_object() ? item.key() : "";
    }
    if (const Node& word = node["$float"]; word.is_set())  // JSON has no infinity
        return Node{Node::Number, std::atof(word.text.c_str()), {}, {}, {}};
    return node;
}

}  // namespace detail

// A null node if the file cannot be read, which `load` then refuses.
inline Node read_manifest(const std::string& path) {
    std::string text;
    if (!detail::read_file(path, text)) return Node();
    return detail::node_of(nlohmann::ordered_json::parse(text, nullptr, false), 0);
}

}  // namespace patcher

#endif
