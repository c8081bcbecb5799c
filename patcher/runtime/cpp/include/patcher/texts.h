// A text on its way through a decoder. Each kind has its own way to choose the next token.
#ifndef PATCHER_TEXTS_H
#define PATCHER_TEXTS_H

#include "cache.h"
#include "interpreter.h"
#include "prompt.h"
#include "sampling.h"

namespace patcher {

// Gets each new id as soon as it is certain, and returns whether to go on.
using OnToken = std::function<bool(int)>;

namespace detail {

// It goes on from `cache`, which has read the start of the prompt, or none of it.
class Text {
public:
    Prompt prompt;
    Ids ids;
    Cache cache;
    std::vector<Cache> earlier;  // the first cache, and those of the prompt's last pieces

    Text(Prompt given, Cache start)
        : prompt(std::move(given)), ids(prompt.ids), cache(std::move(start)), earlier{cache} {}
    virtual ~Text() = default;

    // `source` is the encoder's input, if there is one.
    bool run(Loaded& loaded, const Value& source) {
        const Node& method = loaded.manifest["methods"]["generate"];
        Values values{{method["inputs"].at(1).text, source}};
        Interpreter interpreter(loaded, cache.values);
        interpreter.on_text = [&](const std::string& name, Host& call) {
            settle();
            if (name == "unread") unread(call.given[1].whole(), call.made);
            else call.made.emplace_back(go_on(call.given[1].values()));
            return true;
        };
        return interpreter.run(method["steps"], values);
    }

protected:
    // Adds what follows the ids so far. Returns whether the text is over.
    virtual bool go_on(const Floats& logits) = 0;

private:
    static constexpr size_t ways_back = 4;
    static constexpr int packed_rows = 16;  // ncnn's products are fastest on a multiple of so many
    int reading_to = 0;

    void settle() {
        if (!reading_to) return;
        cache.length = std::exchange(reading_to, 0);
        if (cache.length > int(prompt.ids.size())) return;
        if (earlier.size() == ways_back) earlier.erase(earlier.begin());
        earlier.push_back(cache);
    }

    // The next call's inputs, and whether that call reads the last id.
    void unread(int most, std::vector<Value>& made) {
        if (most) cache.keep_within_windows();
        else cache.length = 0;
        int end = most ? (std::min)(cache.length + most, int(ids.size())) : int(ids.size());
        if (most && end - cache.length > packed_rows) end -= (end - cache.length) % packed_rows;
        for (const Blob& blob : cache.decoder->inputs)  // a picture's tokens see one another
            while (blob.role == "marks" && prompt.rows.count(end - 1) && prompt.rows.count(end))
                end++;
        for (const Blob& blob : cache.decoder->inputs)
            if (Value value = input(blob, cache.length, end); value.is_set())
                made.push_back(std::move(value));
        made.emplace_back(end == int(ids.size()));
        reading_to = end;
    }

    Value input(const Blob& blob, int start, int end) const {
        const bool is_row = blob.role == "attached";
        if (blob.role == "positions") return prompt.positions(start, end);
        if (blob.role == "length")
            return Value::zeros({1, start - cache.dropped_in(blob.window) + 1});
        if (!(is_row || blob.role.empty() || blob.role == "is_attached" || blob.role == "marks"))
            return {};
        Value value = Value::zeros(is_row ? Shape{1, end - start, blob.shape.back().whole()}
                                          : Shape{1, end - start});
        Floats& cells = value.writable();
        for (int place = start; place < end; place++) {
            const auto row = prompt.rows.find(place);
            const bool is_attached = row != prompt.rows.end();
            // An attachment's token may lie past the embeddings.
            const bool is_past =
                is_attached && ids[place] > blob.node["range"].at(1).whole(INT32_MAX);
            if (!is_row)
                cells[place - start] =
                    blob.role.empty() ? float(is_past ? 0 : ids[place]) : is_attached;
            else if (is_attached)
                std::copy(row->second.begin(), row->second.end(),
                          &cells[(place - start) * row->second.size()]);
        }
        return value;
    }
};

// Its tokens are given, and it keeps the logits that came before each.
class Dictated : public Text {
public:
    Ids rest;
    Floats logits;
    size_t steps = 0;

    using Text::Text;

protected:
    bool go_on(const Floats& next) override {
        logits.insert(logits.end(), next.begin(), next.end());
        if (steps < rest.size()) ids.push_back(rest[steps]);
        return ++steps > rest.size();
    }
};

// `end` and `room` are lengths: where the settings stop a text, and where the context is full.
struct Request {
    Ids start;  // the prompt, in which -1 stands for the likeliest of `languages`
    int end = 0, room = 0;
    Settings settings;
    Random* random = nullptr;
    Ids source, languages;
    std::function<void(Floats&, const Ids&)> adjust;  // scores, after these new tokens
    OnToken on_token;
};

// It takes the likeliest token, or draws one. `fresh` has the tokens that are certain so far.
class Sampled : public Text {
public:
    Request request;
    Ids fresh;
    bool is_stopped = false;  // by `on_token`

    Sampled(Prompt given, Cache start, Request asked)
        : Text(std::move(given), std::move(start)), request(std::move(asked)) {}

    bool has_ended() const { return !fresh.empty() && request.settings.is_end(fresh.back()); }

    // Whether the context ended it, before its settings did.
    bool is_full() const {
        const int length = int(request.start.size() + fresh.size());
        return !has_ended() && request.room < length && length < request.end;
    }

protected:
    bool is_over_at(const Ids& tokens) const {
        const int length = int(request.start.size() + tokens.size());
        return request.settings.is_end(tokens.back()) || length >= request.end ||
               length > request.room;
    }

    Floats scores_after(Floats scores, const Ids& tokens) const {
        Ids whole = request.start;
        whole.insert(whole.end(), tokens.begin(), tokens.end());
        adjust(scores, whole, int(tokens.size()), int(whole.size()) == request.end - 1,
               request.settings, request.source);
        if (request.adjust) request.adjust(scores, tokens);
        if (request.settings.renormalize_logits) to_log_chances(scores);
        return scores;
    }

    void add(int token) {
        fresh.push_back(token);
        is_stopped = is_stopped || (request.on_token && !request.on_token(token));
    }

    virtual bool choose(const Floats& logits) {
        ids.push_back(pick(scores_after(logits, fresh), request.settings, *request.random));
        add(ids.back());
        return is_stopped || is_over_at(fresh);
    }

    bool go_on(const Floats& logits) override {
        Ids &start = request.start, &known = request.languages;
        if (ids.size() >= start.size()) return choose(logits);
        start[ids.size()] = *std::max_element(known.begin(), known.end(),
                                              [&](int a, int b) { return logits[a] < logits[b]; });
        prompt = Prompt(ids = start);
        return false;
    }
};

}  // namespace detail
}  // namespace patcher

#endif
