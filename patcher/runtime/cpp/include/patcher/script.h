// The way into patcher::text. A program that never uses it need not link that part.
#ifndef PATCHER_SCRIPT_H
#define PATCHER_SCRIPT_H

#include <memory>

#include "node.h"
#include "status.h"

namespace patcher::detail {

struct Script {
    virtual ~Script() = default;
    virtual bool ask(const Node& request, Node& answer, Status& status) = 0;
};

std::unique_ptr<Script> new_script();

inline Node text_node(std::string text) { return {Node::Text, 0, std::move(text), {}, {}}; }

inline Node map_node(std::initializer_list<std::pair<const char*, Node>> items) {
    Node node{Node::Map, 0, {}, {}, {}};
    for (const auto& [key, item] : items) node.items.emplace_back(item).key = key;
    return node;
}

}  // namespace patcher::detail

#endif
