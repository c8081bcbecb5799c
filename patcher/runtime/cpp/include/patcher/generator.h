// Generates ids with the files of a language, vision-language or speech model.
#ifndef PATCHER_GENERATOR_H
#define PATCHER_GENERATOR_H

#include "beams.h"
#include "bundle.h"
#include "speech.h"

namespace patcher {

// Each call is a text of its own. `answer` gets the new ids, with the end token if there is one.
class Generator : public Bundle {
public:
    Settings settings;              // at first, those of the model's generation config
    bool was_cut = false;           // whether the last text met its length before its end token
    std::vector<Segment> segments;  // of the last sound

    explicit Generator(Node described) : Bundle(std::move(described)), settings(generation()) {}

    bool generate(const Ids& prompt, Ids& answer, const OnToken& on_token = {}) {
        if (!require_loaded()) return false;
        if (prompt.empty()) return fail("the prompt is empty");
        if (has_encoder())
            return decode(Array<int>({1, int(prompt.size())}, prompt), prompt, answer, on_token);
        const auto text = text_for(detail::Prompt(prompt, generation()["positions"]), new_cache(),
                                   settings, on_token);
        return text && finish(*text, {}, answer);
    }

    // From the encoder's input, such as Whisper's log-mel features of any length.
    bool generate(const Array<float>& features, Ids& answer, const OnToken& on_token = {}) {
        if (!require_loaded()) return false;
        if (!has_encoder()) return fail("this model takes ids");
        return generation()["speech"].is_set() ? listen(features, answer, on_token)
                                               : decode(features, {}, answer, on_token);
    }

    // The rest is for the other parts of this library.
    const Node& generation() const { return manifest()["generation"]; }
    bool has_encoder() const { return generation()["start"].is_set(); }
    bool fail(std::string reason) { return loaded().status.fail(std::move(reason)); }
    detail::Cache new_cache() { return {loaded().graphs[0].get()}; }

    // `medium` is one of the manifest's `media`.
    bool attach(const Node& medium, Values piece, std::vector<detail::Attachment>& attachments) {
        Values made;
        if (!call(medium.key, piece, made)) return false;
        const int columns = medium["is_packed"].is_true() ? piece[medium["data"].text].shape[1] : 0;
        return attachments.push_back({medium["token"].whole(), made.begin()->second, columns}),
               true;
    }

    // Null if it fails. Where the prompt has -1, a language is still to be found.
    std::unique_ptr<detail::Sampled> text_for(detail::Prompt prompt, detail::Cache cache,
                                              const Settings& s, const OnToken& on_token) {
        const int length = int(prompt.ids.size()), room = generation()["context"].whole(INT32_MAX),
                  usual_new_tokens = 20;
        int end =
            length + (s.max_new_tokens ? (std::min)(s.max_new_tokens, 1 << 30) : usual_new_tokens);
        if (s.max_length && !s.max_new_tokens)  // Whisper's does not count the prompt
            end = generation()["speech"].is_set() ? (std::min)(length + s.max_length, room)
                                                  : s.max_length;
        const char* problem = !s.is_valid()   ? "max_new_tokens, num_beams, top_k, top_p, "
                                                "temperature or repetition_penalty is out of range"
                              : length > room ? "the prompt is longer than the model's context"
                              : end <= length
                                  ? "the prompt is as long as max_length; set max_new_tokens"
                                  : nullptr;
        if (problem) return fail(problem), nullptr;
        detail::Request request{prompt.ids, end, room, s,       &loaded().random,
                                prompt.ids, {},  {},   on_token};
        if (generation()["speech"].is_set())
            prompt.ids.erase(std::find(prompt.ids.begin(), prompt.ids.end(), -1), prompt.ids.end());
        if (s.num_beams > 1)
            return std::make_unique<detail::Searched>(std::move(prompt), std::move(cache),
                                                      std::move(request));
        return std::make_unique<detail::Sampled>(std::move(prompt), std::move(cache),
                                                 std::move(request));
    }

    bool finish(detail::Sampled& text, const Value& source, Ids& answer) {
        const bool is_done = text.run(loaded(), source);
        answer = text.fresh, was_cut = !text.has_ended();
        const bool is_cut_short = text.is_full() && generation()["context_is_cut"].is_true();
        return is_done &&
               (!is_cut_short || fail("the text outgrows the context that the files take"));
    }

private:
    bool decode(const Value& source, const Ids& source_ids, Ids& answer, const OnToken& on_token) {
        const auto text = text_for(detail::Prompt({generation()["start"].whole()}), new_cache(),
                                   settings, on_token);
        return text && (text->request.source = source_ids, finish(*text, source, answer));
    }

    // What follows a window's last whole segment is read again, at the start of the next.
    bool listen(const Array<float>& features, Ids& answer, const OnToken& on_token) {
        const Shape window = loaded().graph("encoder").inputs[0].shape_at({});
        if (features.shape.size() != window.size() ||
            features.values.size() != elements_in(features.shape) ||
            elements_in(features.shape, 0, 2) != elements_in(window, 0, 2))
            return fail("the features must be " + detail::text_of(window) +
                        ", or longer along their last axis");
        const int total = features.shape.back(), frames = window.back();
        const detail::Speech speech{generation()["speech"],
                                    settings.return_timestamps || total > frames};
        Ids start{generation()["start"].whole()}, tokens, heard;
        if (!speech.add_prompt(settings, start, loaded().status)) return false;
        bool goes_on = true, is_any_cut = false;
        size_t given = 0;
        const auto give = [&](const Ids& ids) {
            for (; given < ids.size() && goes_on; given++)
                answer.push_back(ids[given]), goes_on = !on_token || on_token(ids[given]);
            return goes_on;
        };
        const auto note = [&](int id) {
            if (!settings.is_end(id)) heard.push_back(id);
            const bool is_plain = std::all_of(heard.begin(), heard.end(),
                                              [&](int each) { return each < speech.first; });
            return !(is_plain || speech.ends_in_stamps(heard, 2, heard.size())) || give(heard);
        };
        answer.clear(), segments.clear();
        for (int seek = 0; seek < total && goes_on; heard.clear(), given = 0) {
            const int count = (std::min)(frames, total - seek);
            Value part = Value::zeros(window);
            for (int row = 0; row < window[1]; row++)
                std::copy_n(&features.values[size_t(row) * total + seek], count,
                            &part.writable()[size_t(row) * frames]);
            const auto text = text_for(detail::Prompt(start), new_cache(), settings, note);
            if (!text) return false;
            for (const Node& language : speech.described["lang_to_id"].items)
                text->request.languages.push_back(language.whole());
            if (speech.has_stamps)
                text->request.adjust = [&](detail::Floats& scores, const Ids& so_far) {
                    speech.keep_stamps_in_order(
                        settings.eos_token_id.empty() ? 0 : settings.eos_token_id[0], scores,
                        so_far);
                };
            if (!finish(*text, part, tokens)) return false;
            start = text->request.start, was_cut = is_any_cut |= was_cut;
            const size_t known = segments.size();
            seek += speech.add_segments(heard, seek, count, segments);
            heard.clear();
            for (size_t i = known; i < segments.size(); i++)
                heard.insert(heard.end(), segments[i].tokens.begin(), segments[i].tokens.end());
            if (seek >= total && text->has_ended()) heard.push_back(tokens.back());
            give(heard);
        }
        return true;
    }
};

}  // namespace patcher

#endif
