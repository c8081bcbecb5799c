// Text to ids and back. It needs patcher::text.
#ifndef PATCHER_TOKENIZER_H
#define PATCHER_TOKENIZER_H

#include "bundle.h"
#include "script.h"

namespace patcher {
namespace detail {

class Tokenizer {
public:
    Tokenizer(Loaded& bundle, std::string name) : loaded(bundle), asset(std::move(name)) {}

    // The first call reads the file, and compares the library with Python's on the export's probes.
    bool ask(const char* job, Node request, Node& answer) {
        if (!script && !open()) return script.reset(), false;
        request.items.emplace_back(text_node(job)).key = "job";
        return script->ask(request, answer, loaded.status);
    }

    bool encode(const std::string& text, Node& ids) {
        return ask("encode", map_node({{"text", text_node(text)}}), ids);
    }

    bool encode(const Node& messages, Node& ids) {
        const Node& described = loaded.manifest["generation"];
        const Node& placeholder = described["media"]["picture"]["placeholder"];
        return ask("chat",
                   map_node({{"messages", messages},
                             {"chat", described["chat"]},
                             {"placeholder", placeholder}}),
                   ids);
    }

    // Gives the text that this id makes certain, or with an id of -1 the rest. `state` starts
    // empty.
    bool next_piece(int id, Node& state, std::string& text) {
        const Node& habits = loaded.manifest["generation"]["text"];
        const std::vector<Node>& hidden = habits["hidden"].items;
        Node answer;
        text.clear();
        if (std::any_of(hidden.begin(), hidden.end(),
                        [&](const Node& x) { return x.whole() == id; }))
            return true;
        const Node number{id < 0 ? Node::Null : Node::Number, double(id), {}, {}, {}};
        if (!ask("piece",
                 map_node({{"id", number}, {"cleans_up", habits["cleans_up"]}, {"state", state}}),
                 answer))
            return false;
        state = answer["state"], text = answer["text"].text;
        return true;
    }

    bool decode(Ids ids, std::string& text) {
        Node state;
        std::string piece;
        text.clear();
        ids.push_back(-1);
        return std::all_of(ids.begin(), ids.end(), [&](int id) {
            return next_piece(id, state, piece) && (text += piece, true);
        });
    }

private:
    Loaded& loaded;
    std::string asset;
    std::unique_ptr<Script> script;

    bool open() {
        const Node& file = loaded.manifest["assets"][asset];
        std::string json, text;
        Node ids;
        if (!file.is_set())
            return loaded.status.fail("these files have no tokenizer, and take only ids");
        if (!loaded.files.read(file.text, true, json, loaded.status)) return false;
        script = new_script();
        if (!ask("open", map_node({{"json", text_node(json)}}), ids)) return false;
        for (const Node& probe : loaded.manifest["probes"][asset].items) {
            if (!(probe["messages"].is_set() ? encode(probe["messages"], ids)
                                             : encode(probe["text"].text, ids)))
                return false;
            const bool is_read = probe["decoded"].is_set();
            if (is_read && !decode(probe["ids"].wholes(), text)) return false;
            if (ids.wholes() != probe["ids"].wholes() || (is_read && text != probe["decoded"].text))
                return loaded.status.fail(
                    "the C++ tokenizer differs from Hugging Face's on " +
                    (probe["text"].is_set() ? '"' + probe["text"].text + '"' : "a conversation") +
                    "; give ids instead");
        }
        return true;
    }
};

}  // namespace detail

// Lets a pipeline take texts.
inline void use_tokenizers(Bundle& bundle) {
    using namespace detail;
    const auto opened = std::make_shared<std::map<std::string, Tokenizer>>();
    bundle.loaded().tokenize = [opened, &loaded = bundle.loaded()](Host& call) {
        Tokenizer& tokenizer =
            opened->try_emplace(call.given[1].text, loaded, call.given[1].text).first->second;
        const Node request = map_node(
            {{"text", text_node(call.given[0].text)}, {"settings", text_node(call.given[2].text)}});
        Node rows;
        if (!tokenizer.ask("batch", request, rows)) return false;
        for (const Node& row : rows.items)
            call.made.emplace_back(Array<int>({1, int(row.items.size())}, row.wholes()));
        return true;
    };
}

}  // namespace patcher

#endif
