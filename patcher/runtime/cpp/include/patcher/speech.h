// Whisper's prompt and its timestamps, as speech.py has them.
#ifndef PATCHER_SPEECH_H
#define PATCHER_SPEECH_H

#include "sampling.h"
#include "status.h"

namespace patcher {

struct Segment {
    double start, end;  // in seconds
    Ids tokens;
    std::string text = {};
};

namespace detail {

// `described` is the manifest's `speech`.
struct Speech {
    static constexpr double seconds_a_stamp = 0.02;
    static constexpr int frames_a_stamp = 2;

    const Node& described;
    bool has_stamps;
    int first = described["no_timestamps_token_id"].whole() + 1;  // of the timestamps

    // Adds what follows the first token. -1 stands for a language that is still to be found.
    bool add_prompt(const Settings& settings, Ids& prompt, Status& status) const {
        const Node &languages = described["lang_to_id"],
                   &name = described["codes"][settings.language];
        const bool is_asked = !(settings.language.empty() && settings.task.empty());
        const Node& task =
            described["task_to_id"][settings.task.empty() ? "transcribe" : settings.task];
        const std::string code = name.is_set() ? name.text : settings.language;
        const Node& language = languages[code.rfind("<|", 0) ? "<|" + code + "|>" : code];
        if (is_asked && (!task.is_set() || (!code.empty() && !language.is_set())))
            return status.fail("the model has no language or task \"" +
                               (task.is_set() ? code : settings.task) + '"');
        Ids own{language.whole(-1), task.whole()};
        if (!is_asked) own.clear();
        for (const Node& token : is_asked ? Node().items : described["forced"].items)
            own.push_back(token.whole(-1));
        if (!languages.items.empty() && (own.empty() || own[0] < 0)) prompt.push_back(-1);
        for (int token : own)
            if (token >= 0 && token != first - 1) prompt.push_back(token);
        if (!has_stamps) prompt.push_back(first - 1);
        return true;
    }

    bool ends_in_stamps(const Ids& tokens, size_t count, size_t end) const {
        return end >= count &&
               *std::min_element(&tokens[end - count], &tokens[end - 1] + 1) >= first;
    }

    // They open and close each segment, and never fall. `end` is the token that ends a text.
    void keep_stamps_in_order(int end, Floats& scores, const Ids& tokens) const {
        const auto ban = [&](size_t from, size_t to) {
            std::fill(scores.begin() + (std::min)(from, scores.size()),
                      scores.begin() + (std::min)(to, scores.size()), never);
        };
        const bool is_after_one = ends_in_stamps(tokens, 1, tokens.size());
        const bool is_closed =
            is_after_one && tokens.size() > 1 && !ends_in_stamps(tokens, 2, tokens.size());
        const int latest = tokens.empty() ? 0 : *std::max_element(tokens.begin(), tokens.end());
        ban(first - 1, latest >= first ? latest + !is_closed : first);
        if (is_after_one) is_closed ? ban(0, end) : ban(first, SIZE_MAX);
        if (tokens.empty())
            ban(0, first),
                ban(first + described["max_initial_timestamp_index"].whole(1 << 24) + 1, SIZE_MAX);
        const float best = *std::max_element(scores.begin(), scores.begin() + first);
        double stamps = 0;
        for (size_t id = first; id < scores.size(); id++)
            stamps += std::exp((std::min)(scores[id] - best, 1.f));
        if (stamps > 1) ban(0, first);
    }

    // Adds those of one window, and returns the number of frames that they cover.
    int add_segments(const Ids& tokens, int seek, int frames,
                     std::vector<Segment>& segments) const {
        const auto seconds = [&](int stamp) {
            return (double(seek) / frames_a_stamp + stamp - first) * seconds_a_stamp;
        };
        const size_t size = tokens.size();
        const bool is_whole = ends_in_stamps(tokens, 1, size) && !ends_in_stamps(tokens, 2, size);
        size_t start = 0;
        for (size_t end = 1; end <= size; end++) {
            if (!(end < size ? ends_in_stamps(tokens, 2, end + 1) : is_whole && start)) continue;
            segments.push_back({seconds(tokens[start]), seconds(tokens[end - 1]),
                                Ids(tokens.begin() + start, tokens.begin() + end)});
            start = end;
        }
        if (!start) {
            const int last = size ? *std::max_element(tokens.begin(), tokens.end()) : 0;
            segments.push_back({seconds(first),
                                seconds(last > first ? last : first + frames / frames_a_stamp),
                                tokens});
        }
        if (!start || is_whole) return frames;
        segments.back().tokens.push_back(tokens[start]);
        return tokens[start - 1] > first ? (tokens[start - 1] - first) * frames_a_stamp : frames;
    }
};

}  // namespace detail
}  // namespace patcher

#endif
