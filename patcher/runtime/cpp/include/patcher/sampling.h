// Picks each next token, by transformers' settings and in its order, as sampling.py does.
#ifndef PATCHER_SAMPLING_H
#define PATCHER_SAMPLING_H

#include "ordering.h"
#include "random.h"

namespace patcher {

enum class EarlyStopping { False, True, Never };

// Named as in transformers. A length of 0 is one that is not set.
struct Settings {
    int max_new_tokens = 0, max_length = 0, min_new_tokens = 0, min_length = 0;
    bool do_sample = false, renormalize_logits = false;
    double temperature = 1, top_p = 1, repetition_penalty = 1, length_penalty = 1;
    int top_k = 50, no_repeat_ngram_size = 0, encoder_no_repeat_ngram_size = 0, num_beams = 1;
    EarlyStopping early_stopping = EarlyStopping::False;
    Ids eos_token_id, forced_bos_token_id, forced_eos_token_id, suppress_tokens,
        begin_suppress_tokens;
    std::vector<Ids> bad_words_ids;
    std::string language, task;  // Whisper's: a code such as "en", which by default is detected
    bool return_timestamps = false;

    Settings() = default;

    // `described` is a manifest's `generation`.
    explicit Settings(const Node& described) {
        const Node &given = described["settings"], &speech = described["speech"];
#define PATCHER_NUMBER(name) \
    if (given[#name].is_set()) name = decltype(name)(given[#name].number)
#define PATCHER_IDS(name) name = given[#name].wholes()
        PATCHER_NUMBER(max_new_tokens);
        PATCHER_NUMBER(max_length);
        PATCHER_NUMBER(min_new_tokens);
        PATCHER_NUMBER(min_length);
        PATCHER_NUMBER(do_sample);
        PATCHER_NUMBER(renormalize_logits);
        PATCHER_NUMBER(temperature);
        PATCHER_NUMBER(top_p);
        PATCHER_NUMBER(repetition_penalty);
        PATCHER_NUMBER(length_penalty);
        PATCHER_NUMBER(top_k);
        PATCHER_NUMBER(no_repeat_ngram_size);
        PATCHER_NUMBER(encoder_no_repeat_ngram_size);
        PATCHER_NUMBER(num_beams);
        PATCHER_IDS(eos_token_id);
        PATCHER_IDS(forced_bos_token_id);
        PATCHER_IDS(forced_eos_token_id);
        PATCHER_IDS(suppress_tokens);
        PATCHER_IDS(begin_suppress_tokens);
#undef PATCHER_NUMBER
#undef PATCHER_IDS
        for (const Node& word : given["bad_words_ids"].items)
            bad_words_ids.push_back(word.wholes());
        if (given["early_stopping"].is_true()) early_stopping = EarlyStopping::True;
        if (given["early_stopping"].text == "never") early_stopping = EarlyStopping::Never;
        language = speech["language"].text, task = speech["task"].text;
        return_timestamps = speech["return_timestamps"].is_true();
    }

    bool is_valid() const {
        const bool can_sample =
            top_k >= 0 && top_p >= 0 && top_p <= 1 && (!do_sample || temperature > 0);
        return can_sample && max_new_tokens >= 0 && repetition_penalty > 0 && num_beams >= 1;
    }

    bool is_end(int id) const { return std::count(eos_token_id.begin(), eos_token_id.end(), id); }
};

namespace detail {

constexpr float never = -1e30f;  // stands for minus infinity, which -ffast-math does not keep

inline void to_log_chances(Floats& scores) {
    const float most = *std::max_element(scores.begin(), scores.end());
    double total = 0;
    for (float score : scores) total += std::exp(score - most);
    const float shift = most + float(std::log(total));
    for (float& score : scores) score -= shift;
}

// Adds the tokens with which the text would end in so many that `earlier` has in a row.
inline void add_repeating(const Ids& text, const Ids& earlier, int size, Ids& banned) {
    for (int start = 0;
         size > 0 && size <= int(text.size()) + 1 && start + size <= int(earlier.size()); start++)
        if (std::equal(text.end() - (size - 1), text.end(), earlier.begin() + start))
            banned.push_back(earlier[start + size - 1]);
}

inline Ids banned_after(const Ids& text, int fresh, const Settings& settings, const Ids& source) {
    Ids ids = settings.suppress_tokens;
    const auto also = [&](const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); };
    const int length = int(text.size());
    if (fresh == int(length - fresh == 1 && !settings.forced_bos_token_id.empty()))
        also(settings.begin_suppress_tokens);
    if (settings.min_new_tokens ? fresh < settings.min_new_tokens : length < settings.min_length)
        also(settings.eos_token_id);
    for (const Ids& word : settings.bad_words_ids)
        if (word.size() <= text.size() && !(word.size() == 1 && settings.is_end(word[0])))
            add_repeating(text, word, int(word.size()), ids);
    add_repeating(text, text, settings.no_repeat_ngram_size, ids);
    add_repeating(text, source, settings.encoder_no_repeat_ngram_size, ids);
    return ids;
}

// `text` has the prompt, and the `fresh` tokens so far.
inline void adjust(Floats& scores, const Ids& text, int fresh, bool is_last,
                   const Settings& settings, const Ids& source) {
    const bool is_closed = is_last && !settings.forced_eos_token_id.empty();
    const Ids forced = is_closed          ? settings.forced_eos_token_id
                       : text.size() == 1 ? settings.forced_bos_token_id
                                          : Ids();
    if (!forced.empty()) std::fill(scores.begin(), scores.end(), never);
    for (int id : forced.empty() ? Ids() : forced)
        if (size_t(id) < scores.size()) scores[id] = 0;
    if (!forced.empty()) return;
    if (const auto penalty = float(settings.repetition_penalty); penalty != 1) {
        const Floats plain = scores;
        for (int id : text)
            if (size_t(id) < scores.size())
                scores[id] = plain[id] < 0 ? plain[id] * penalty : plain[id] / penalty;
    }
    for (int id : banned_after(text, fresh, settings, source))
        if (size_t(id) < scores.size()) scores[id] = never;
}

// The tokens that a sample is drawn from, with the running sum of their chances.
struct Candidates {
    Ids tokens;
    std::vector<double> totals;

    Candidates(const Floats& scores, const Settings& settings, size_t fewest = 1) {
        const size_t count =
            (std::min)((std::max)(settings.top_k ? size_t(settings.top_k) : scores.size(), fewest),
                       scores.size());
        tokens = order_of(scores.data(), scores.size(), count, true);
        double total = 0;
        for (int id : tokens)
            totals.push_back(total +=
                             std::exp((scores[id] - scores[tokens[0]]) / settings.temperature));
        const size_t enough =
            1 + (std::lower_bound(totals.begin(), totals.end() - 1, settings.top_p * total) -
                 totals.begin());
        tokens.resize((std::min)((std::max)(enough, fewest), count));
        totals.resize(tokens.size());
    }
};

inline int pick(const Floats& scores, const Settings& settings, Random& random) {
    if (!settings.do_sample)
        return int(std::max_element(scores.begin(), scores.end()) - scores.begin());
    const Candidates found(scores, settings);
    const double drawn = random.uniform() * found.totals.back();
    return found.tokens[std::upper_bound(found.totals.begin(), found.totals.end() - 1, drawn) -
                        found.totals.begin()];
}

}  // namespace detail
}  // namespace patcher

#endif
