// From text, pictures and sound to text. Its functions need patcher::text.
#ifndef PATCHER_ASSISTANT_H
#define PATCHER_ASSISTANT_H

#include "generator.h"
#include "sound.h"
#include "tokenizer.h"
#include "views.h"

namespace patcher {

// Gets each piece of a text as it comes, in UTF-8, and returns whether to go on.
using OnPiece = std::function<bool(const std::string&)>;

struct Message {
    std::string role, content;
    std::vector<detail::Attachment> attachments = {};
    std::vector<std::string> pictures = {};  // the text that stands for each
};

class Chat;

class Assistant : public Generator {
public:
    using Generator::Generator;

    // Through the chat template, if the model has one.
    bool answer(const std::string& text, std::string& reply, const OnPiece& on_piece = {},
                const std::vector<Picture>& pictures = {}) {
        Message message{"user", text};
        detail::Prompt prompt;
        Ids ids;
        if (!show(pictures, message) || !prompt_of({message}, prompt)) return false;
        return in_pieces(reply, on_piece, [&](const OnToken& on_token) {
            if (has_encoder() || prompt.ids.empty()) return generate(prompt.ids, ids, on_token);
            const auto made = text_for(prompt, new_cache(), settings, on_token);
            return made && finish(*made, {}, ids);
        });
    }

    // Of a sound of any rate and length. `segments` then has the same words, with their times.
    bool transcribe(const Sound& sound, std::string& text, const OnPiece& on_piece = {}) {
        const Node& described = generation()["sound"];
        if (!described.is_set()) return fail("these files take no sound");
        if (sound.samples.empty() || sound.rate < 1)
            return fail("the sound has no samples, or could not be read");
        std::vector<float> samples = sound.at_rate(described["rate"].whole()).samples;
        samples.resize((std::max)(samples.size(), size_t(described["window"].number)));
        Values made;
        Ids ids;
        const auto listen = [&](const OnToken& on_token) {
            return generate(made["features"].array<float>(), ids, on_token);
        };
        return call("log_mel", {{"samples", Value({1, int(samples.size())}, samples)}}, made) &&
               in_pieces(text, on_piece, listen) &&
               std::all_of(segments.begin(), segments.end(), [&](Segment& each) {
                   return tokenizer().decode(each.tokens, each.text);
               });
    }

    // It must not outlive the model, nor be used after another `load`.
    Chat chat(const std::string& system = "");

private:
    friend class Chat;
    std::unique_ptr<detail::Tokenizer> opened;

    detail::Tokenizer& tokenizer() {
        if (!opened) opened = std::make_unique<detail::Tokenizer>(loaded(), "tokenizer");
        return *opened;
    }

    bool has_template() const { return generation()["chat"]["template"].is_set(); }

    template <class Run>
    bool in_pieces(std::string& whole, const OnPiece& on_piece, Run run) {
        Node state;
        bool is_sound = true, goes_on = true;
        const auto add = [&](int id) {
            std::string piece;
            is_sound = tokenizer().next_piece(id, state, piece);
            whole += piece;
            return goes_on = is_sound && (piece.empty() || !on_piece || on_piece(piece));
        };
        whole.clear();
        if (!run(add)) return false;
        if (goes_on) add(-1);
        return is_sound;
    }

    bool show(const std::vector<Picture>& pictures, Message& message) {
        const Node& medium = generation()["media"]["picture"];
        for (const Picture& picture : pictures) {
            if (!medium["views"].is_set() || !has_template())
                return fail("these files take no pictures");
            if (picture.is_empty()) return fail("a picture has no pixels");
            const detail::Views views(medium, picture);
            if (views.pieces.empty())
                return fail("one side of a picture can be at most 200 times the other");
            size_t rows = 0, runs = 0;
            for (const Value& piece : views.pieces) {
                Values inputs{{medium["data"].text, piece}};
                for (const Node& mask : medium["masks"].items) {
                    Shape shape;
                    for (int axis : mask.wholes()) shape.push_back(piece.shape[axis]);
                    inputs[mask.key] = Value(shape, detail::Floats(elements_in(shape), 1));
                }
                if (!attach(medium, inputs, message.attachments)) return false;
                rows += message.attachments.back().features.shape[0];
            }
            const std::string &token = medium["spelling"].text,
                              &wording = medium["views"]["wording"][views.key].text;
            std::string& text = message.pictures.emplace_back();
            for (size_t at = 0; (at = wording.find(token, at)) != wording.npos; at += token.size())
                runs++;
            for (size_t at = 0; at < wording.size(); text += wording[at++])
                for (size_t count = 1;
                     !wording.compare(at, token.size(), token) && count < rows / runs; count++)
                    text += token;
        }
        return true;
    }

    bool prompt_of(const std::vector<Message>& messages, detail::Prompt& prompt) {
        using namespace detail;
        Node listed{Node::List, 0, {}, {}, {}}, ids;
        std::vector<Attachment> attachments;
        for (const Message& each : messages) {
            Node pictures{Node::List, 0, {}, {}, {}};
            for (const std::string& text : each.pictures) pictures.items.push_back(text_node(text));
            listed.items.push_back(map_node({{"role", text_node(each.role)},
                                             {"content", text_node(each.content)},
                                             {"pictures", pictures}}));
            attachments.insert(attachments.end(), each.attachments.begin(), each.attachments.end());
        }
        if (!require_loaded() || !(has_template() ? tokenizer().encode(listed, ids)
                                                  : tokenizer().encode(messages[0].content, ids)))
            return false;
        prompt = Prompt(ids.wholes(), generation()["positions"]);
        return prompt.attach(attachments, generation()["positions"], loaded().status);
    }
};

// A conversation, whose cache lasts from one turn to the next. Its errors are the model's.
class Chat {
public:
    std::vector<Message> messages;  // a turn joins them only once its reply is whole
    int tokens_read = 0;            // of the last turn's prompt, which is all that the cache lacked

    explicit Chat(Assistant& assistant) : model(&assistant) {}

    // If `on_piece` stops the reply, the turn is dropped.
    bool send(const std::string& text, std::string& reply, const OnPiece& on_piece = {},
              const std::vector<Picture>& pictures = {}) {
        const char* full =
            "this turn does not fit in the model's context, and was dropped; send less, or remove "
            "earlier messages";
        if (model->has_encoder() || !model->has_template())
            return model->fail("this model has no chat template, so it cannot hold a conversation");
        std::vector<Message> history = messages;
        detail::Prompt prompt;
        if (!model->show(pictures, history.emplace_back(Message{"user", text})) ||
            !model->prompt_of(history, prompt))
            return false;
        if (prompt.ids.empty()) return model->fail("the prompt is empty");
        if (int(prompt.ids.size()) > model->generation()["context"].whole(INT32_MAX))
            return model->fail(full);
        Settings settings = model->settings;
        if (!settings.max_new_tokens) settings.max_new_tokens = longest_reply;
        const auto turn = model->text_for(prompt, longest_cache_for(prompt), settings, {});
        if (!turn) return false;
        tokens_read = int(prompt.ids.size()) - turn->cache.length;
        bool is_run = false;
        const bool is_done = model->in_pieces(reply, on_piece, [&](const OnToken& on_token) {
            return turn->request.on_token = on_token, is_run = turn->run(model->loaded(), {});
        });
        keys = prompt.keys, caches = turn->earlier;
        keys.insert(keys.end(), turn->fresh.begin(), turn->fresh.end());
        if (is_run) caches.push_back(turn->cache);
        model->was_cut = !turn->has_ended();
        if (!is_done || turn->is_stopped) return is_done;
        if (turn->is_full()) return model->fail(full);
        messages = std::move(history);
        return messages.push_back({"assistant", reply}), true;
    }

private:
    static constexpr int longest_reply = 1024;
    Assistant* model;
    Ids keys;
    std::vector<detail::Cache> caches;  // each has read some of the keys

    // The prompt's last token is always read, for its logits.
    detail::Cache longest_cache_for(const detail::Prompt& prompt) const {
        const auto shared =
            std::mismatch(keys.begin(), keys.end(), prompt.keys.begin(), prompt.keys.end() - 1)
                .first -
            keys.begin();
        for (size_t i = caches.size(); i--;)
            if (const auto cache = caches[i].cut_to(int(shared))) return *cache;
        return model->new_cache();
    }
};

inline Chat Assistant::chat(const std::string& system) {
    Chat conversation(*this);
    if (!system.empty()) conversation.messages.push_back({"system", system});
    return conversation;
}

}  // namespace patcher

#endif
