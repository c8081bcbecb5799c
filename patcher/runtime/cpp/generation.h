#ifndef PNNX_PATCHER_GENERATION_2
#define PNNX_PATCHER_GENERATION_2

namespace patcher {

typedef std::vector<int> Ids;

// Named as in transformers. A length of 0 is one that is not set.
struct Settings {
    int max_new_tokens = 0, max_length = 0, min_new_tokens = 0, min_length = 0;
    bool do_sample = false;
    double temperature = 1, top_p = 1, repetition_penalty = 1;
    int top_k = 50, no_repeat_ngram_size = 0;
    Ids eos_token_id, forced_bos_token_id, forced_eos_token_id, suppress_tokens, begin_suppress_tokens;
    std::string language, task;  // Whisper's: a code such as "en", which by default is detected
};

// Gets each new id as soon as it is known, and returns whether to go on.
typedef std::function<bool(int)> OnToken;

namespace detail {

struct Generation {
    Spec decoder, encoder;  // with no inputs if there is none
    Settings settings;
    int context = 0, start = -1, no_timestamps = -1;
    bool context_is_cut = false;  // the model itself would go on past it
    std::map<std::string, int> languages, tasks;
    Ids forced;  // after Whisper's first token, unless a language or a task is set; -1 leaves one open
};

inline bool has(const Ids& ids, int id) { return std::find(ids.begin(), ids.end(), id) != ids.end(); }

inline Ids banned(const Ids& text, int fresh, const Settings& settings) {
    Ids ids = settings.suppress_tokens;
    const auto also = [&](const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); };
    const int length = int(text.size()), size = settings.no_repeat_ngram_size;
    if (fresh == int(length - fresh == 1 && !settings.forced_bos_token_id.empty())) also(settings.begin_suppress_tokens);
    if (settings.min_new_tokens ? fresh < settings.min_new_tokens : length < settings.min_length) also(settings.eos_token_id);
    for (int start = 0; size > 0 && start + size <= length; start++)
        if (std::equal(text.end() - (size - 1), text.end(), text.begin() + start)) ids.push_back(text[start + size - 1]);
    return ids;
}

inline int sampled(const std::vector<float>& scores, const Settings& settings, std::mt19937& random) {
    Ids best(scores.size());
    for (size_t id = 0; id < best.size(); id++) best[id] = int(id);
    const size_t count = settings.top_k ? (std::min)(size_t(settings.top_k), best.size()) : best.size();
    std::partial_sort(best.begin(), best.begin() + count, best.end(), [&](int a, int b) { return scores[a] > scores[b]; });
    std::vector<double> totals;
    for (size_t i = 0; i < count; i++)
        totals.push_back((i ? totals.back() : 0) + std::exp((scores[best[i]] - scores[best[0]]) / settings.temperature));
    const double kept = *std::lower_bound(totals.begin(), totals.end() - 1, settings.top_p * totals.back());
    const double drawn = kept * std::ldexp(double(random()), -32);
    return best[std::upper_bound(totals.begin(), totals.end() - 1, drawn) - totals.begin()];
}

// `text` has the prompt, and the `fresh` tokens so far.
inline int pick(std::vector<float> scores, const Ids& text, int fresh, bool is_last, const Settings& settings, std::mt19937& random) {
    const Ids& forced_end = settings.forced_eos_token_id;
    if (is_last && !forced_end.empty()) return *std::min_element(forced_end.begin(), forced_end.end());
    if (text.size() == 1 && !settings.forced_bos_token_id.empty()) return settings.forced_bos_token_id[0];
    const float penalty = float(settings.repetition_penalty);
    std::vector<bool> is_seen(scores.size());
    for (int id : text) {
        if (size_t(id) >= scores.size() || is_seen[id]) continue;
        is_seen[id] = true;
        scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
    }
    for (int id : banned(text, fresh, settings))
        if (size_t(id) < scores.size()) scores[id] = -HUGE_VALF;
    if (settings.do_sample) return sampled(scores, settings, random);
    return int(std::max_element(scores.begin(), scores.end()) - scores.begin());
}

// One text on its way through the decoder. Its cache stays in ncnn's own Mats.
class Decoding {
public:
    Floats logits;  // of the next token

    Decoding(Graph& graph, std::mt19937& source) : decoder(graph), random(source), known(graph.spec.dynamic_sizes) {}

    bool encode(const Graph& encoder, const Floats& source) {
        Sizes sizes;
        if (!encoder.check({&source}, sizes)) return false;
        ncnn::Extractor extractor = encoder.net.create_extractor();
        if (!encoder.feed(extractor, encoder.spec.inputs[0], source, decoder)) return false;
        for (const Blob& output : encoder.spec.outputs) {
            if (!keep(encoder, extractor, output, sizes)) return false;
            for (const Blob& input : decoder.spec.inputs)
                if (input.role == Role::Encoded && input.name == output.name) Graph::note_sizes(input, output.shape(sizes), known);
        }
        return true;
    }

    // `text` starts with all that was fed before.
    bool feed(const Ids& text) {
        bool has_cache = false;
        for (const Blob& blob : decoder.spec.inputs) has_cache |= blob.role == Role::Cache || blob.role == Role::State;
        if (!has_cache) return call(text, 0, text.size());
        const size_t most = decoder.spec.inputs[0].size_at.back() < 0 ? 1 : 128;  // which bounds attention's memory
        while (fed < text.size()) {
            const size_t count = (std::min)(most, text.size() - fed);
            if (!call(text, fed, count)) return false;
            fed += count;
        }
        return true;
    }

private:
    Graph& decoder;
    std::mt19937& random;
    Sizes known;
    std::map<std::string, ncnn::Mat> mats;  // the last outputs, by name
    size_t fed = 0;

    bool keep(const Graph& graph, ncnn::Extractor& extractor, const Blob& blob, const Sizes& sizes) {
        Floats guard;
        return blob.role == Role::Guard ? graph.extract(extractor, blob, sizes, guard) : graph.extract(extractor, blob, mats[blob.name]);
    }

    bool carry(ncnn::Extractor& extractor, const Blob& blob, const Sizes& sizes) {
        if (mats.count(blob.about)) return decoder.feed(extractor, blob.blob, mats[blob.about]);
        Floats first;  // ncnn's own cache starts as no input at all
        return blob.is_opaque || (decoder.supply(blob, sizes, random, first) && decoder.feed(extractor, blob, first, decoder));
    }

    bool call(const Ids& text, size_t earlier, size_t count) {
        Floats ids(Shape{1, int(count)}), positions(ids), length(Shape{1, int(earlier) + 1});
        for (size_t i = 0; i < count; i++) {
            ids.values[i] = float(text[earlier + i]);
            positions.values[i] = float(earlier + i);
        }
        const Spec& spec = decoder.spec;
        std::vector<const Floats*> given;
        for (const Blob& blob : spec.inputs)
            given.push_back(blob.role == Role::Own ? &ids : blob.role == Role::Positions ? &positions : blob.role == Role::Length ? &length : nullptr);
        Sizes sizes = known;
        if (!decoder.check(given, sizes)) return false;
        ncnn::Extractor extractor = decoder.net.create_extractor();
        for (size_t i = 0; i < given.size(); i++)
            if (!(given[i] ? decoder.feed(extractor, spec.inputs[i], *given[i], decoder) : carry(extractor, spec.inputs[i], sizes))) return false;
        for (size_t i = 1; i < spec.outputs.size(); i++)
            if (!keep(decoder, extractor, spec.outputs[i], sizes)) return false;
        return decoder.extract(extractor, spec.outputs[0], sizes, logits);
    }
};

// Each call is a text of its own. `answer` gets the new ids, with the end token if there is one.
class Generator : public Loader {
public:
    Settings settings;  // at first, those of the model's generation config

    bool load(const std::string& folder = "") {
        return graph.load(folder, options) && (!has_encoder() || encoder.load(folder, options));
    }

    bool load(const Memory& decoder, const Memory& its_encoder = Memory()) {
        return graph.load(decoder, options) && (!has_encoder() || encoder.load(its_encoder, options));
    }

    bool generate(const Ids& prompt, Ids& answer, const OnToken& on_token = OnToken()) {
        if (prompt.empty()) return graph.fail("the prompt is empty");
        if (has_encoder())
            return generate(Floats(Shape{1, int(prompt.size())}, std::vector<float>(prompt.begin(), prompt.end())), answer, on_token);
        Decoding decoding(graph, random);
        return go_on(decoding, prompt, answer, on_token);
    }

    // From the encoder's input, such as Whisper's log-mel features.
    bool generate(const Array<float>& features, Ids& answer, const OnToken& on_token = OnToken()) {
        if (!has_encoder()) return graph.fail("this model takes ids");
        Decoding decoding(graph, random);
        Ids prompt(1, described.start);
        return decoding.encode(encoder, features) && (described.no_timestamps < 0 || add_speech_prompt(decoding, prompt)) &&
               go_on(decoding, prompt, answer, on_token);
    }

protected:
    explicit Generator(const Generation& model) : Loader(model.decoder), settings(model.settings), described(model), encoder(model.encoder, reason) {}

private:
    const Generation described;
    Graph encoder;

    bool has_encoder() const { return !encoder.spec.inputs.empty(); }

    bool add_named(const std::map<std::string, int>& ids, const std::string& name, Ids& prompt) {
        if (!ids.count(name)) return graph.fail("the model has no language or task \"" + name + "\"");
        prompt.push_back(ids.at(name));
        return true;
    }

    bool add_speech_prompt(Decoding& decoding, Ids& prompt) {
        std::string language = settings.language;
        if (!decoding.feed(prompt)) return false;
        const std::vector<float>& logits = decoding.logits.values;
        for (const auto& each : described.languages)
            if (settings.language.empty() && (language.empty() || logits[each.second] > logits[described.languages.at(language)])) language = each.first;
        const bool is_asked = !language.empty() && !(settings.language.empty() && settings.task.empty());
        const bool has_language = !is_asked && !described.forced.empty() && described.forced[0] >= 0;
        if (!language.empty() && !has_language && !add_named(described.languages, language, prompt)) return false;
        if (is_asked && !add_named(described.tasks, settings.task.empty() ? "transcribe" : settings.task, prompt)) return false;
        for (int token : is_asked ? Ids() : described.forced)
            if (token >= 0 && token != described.no_timestamps) prompt.push_back(token);
        prompt.push_back(described.no_timestamps);
        return true;
    }

    bool go_on(Decoding& decoding, Ids text, Ids& answer, const OnToken& on_token) {
        const Settings& s = settings;
        const int length = int(text.size()), context = described.context, usual_new_tokens = 20;
        if (s.max_new_tokens < 0 || s.top_k < 0 || !(s.top_p >= 0 && s.top_p <= 1 && s.repetition_penalty > 0) || (s.do_sample && !(s.temperature > 0)))
            return graph.fail("max_new_tokens, top_k, top_p, temperature or repetition_penalty is out of range");
        if (context && length > context) return graph.fail("the prompt is longer than the model's context");
        int end = s.max_new_tokens ? length + (std::min)(s.max_new_tokens, 1 << 30) : s.max_length ? s.max_length : length + usual_new_tokens;
        if (described.no_timestamps >= 0 && s.max_length && !s.max_new_tokens) end = (std::min)(length + s.max_length, context);
        if (end <= length) return graph.fail("the prompt is as long as max_length; set max_new_tokens");
        answer.clear();
        while (int(text.size()) < end) {
            if (context && int(text.size()) > context)
                return !described.context_is_cut || graph.fail("the text outgrows the context that the files take");
            if (!decoding.feed(text)) return false;
            const int id = pick(decoding.logits.values, text, int(answer.size()), int(text.size()) == end - 1, s, random);
            text.push_back(id);
            answer.push_back(id);
            if ((on_token && !on_token(id)) || has(s.eos_token_id, id)) break;
        }
        return true;
    }
};

}  // namespace detail
}  // namespace patcher

#endif
