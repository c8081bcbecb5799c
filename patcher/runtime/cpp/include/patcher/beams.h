// Beam search, as beams.py has it. The beams take turns in the decoder.
#ifndef PATCHER_BEAMS_H
#define PATCHER_BEAMS_H

#include "texts.h"

namespace patcher::detail {

class Searched : public Sampled {
public:
    using Sampled::Sampled;

private:
    struct Beam {
        Ids tokens;
        double score;
        Cache cache;
    };

    std::vector<Beam> beams{{{}, 0, cache}}, finished;
    Floats totals;  // for each beam that has had its turn, by token
    const Settings& settings = request.settings;
    const size_t width = settings.num_beams,
                 spare = (std::max)(size_t(2), 1 + settings.eos_token_id.size());

    bool choose(const Floats& logits) override {
        Beam& beam = beams[totals.size() / logits.size()];
        Floats chances = logits;
        to_log_chances(chances);
        beam.cache = cache;
        for (float score : narrowed(scores_after(chances, beam.tokens)))
            totals.push_back(score + float(beam.score));
        if (totals.size() == beams.size() * logits.size()) advance(logits.size());
        if (totals.empty() && is_settled()) {
            for (int token : finished.empty() ? Ids() : finished[0].tokens) add(token);
            cache = earlier.back(), ids = prompt.ids;
            return true;
        }
        const Beam& next = beams[totals.size() / logits.size()];
        cache = next.cache, ids = prompt.ids;
        ids.insert(ids.end(), next.tokens.begin(), next.tokens.end());
        return false;
    }

    Floats narrowed(const Floats& scores) const {
        if (!settings.do_sample) return scores;
        Floats kept(scores.size(), never);
        for (int id : Candidates(scores, settings, spare).tokens)
            if (scores[id] > never / 2) kept[id] = float(scores[id] / settings.temperature);
        return kept;
    }

    Ids best_places() const {
        Floats keys = totals, own;
        if (settings.do_sample)  // the largest of these are a draw without replacement
            for (float& key : keys)
                key -= float(std::log(-std::log(request.random->uniform() + 0x1p-25)));
        Ids places =
                order_of(keys.data(), keys.size(), (std::min)(spare * width, keys.size()), true),
            best;
        for (int place : places) own.push_back(totals[place]);
        for (int at : order_of(own.data(), own.size(), own.size(), true))
            if (own[at] > never / 2) best.push_back(places[at]);
        return best;
    }

    void advance(size_t tokens) {
        std::vector<Beam> running;
        Ids children(beams.size());
        size_t rank = 0;
        for (int place : best_places()) {
            const Beam& parent = beams[place / tokens];
            Beam beam{parent.tokens, totals[place], Cache{cache.decoder}};
            beam.tokens.push_back(int(place % tokens));
            if (const bool is_best = rank++ < width; is_over_at(beam.tokens)) {
                beam.score /= std::pow(double(beam.tokens.size()), settings.length_penalty);
                const auto is_worse = [&](const Beam& other) { return other.score < beam.score; };
                if (is_best)
                    finished.insert(std::find_if(finished.begin(), finished.end(), is_worse), beam);
                if (finished.size() > width) finished.pop_back();
            } else if (running.size() < width) {
                beam.cache = children[place / tokens]++ ? parent.cache.copy() : parent.cache;
                running.push_back(std::move(beam));
            }
        }
        beams.swap(running);
        totals.clear();
    }

    bool is_settled() const {
        if (beams.empty() || finished.size() < width) return beams.empty();
        const bool may_grow =
            settings.early_stopping == EarlyStopping::Never && settings.length_penalty > 0;
        const double length =
            may_grow ? request.end - request.start.size() : beams[0].tokens.size();
        return settings.early_stopping == EarlyStopping::True ||
               beams[0].score / std::pow(length, settings.length_penalty) <= finished.back().score;
    }
};

}  // namespace patcher::detail

#endif
