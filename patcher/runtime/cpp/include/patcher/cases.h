// Runs the cases that travel with a bundle, as `replay` does in Python.
#ifndef PATCHER_CASES_H
#define PATCHER_CASES_H

#include "generator.h"

namespace patcher {

using Arrays = std::vector<Value>;

// Each array is its rank, its sizes and its float32 values, in words of four bytes.
inline bool read_arrays(const std::string& path, Arrays& arrays) {
    std::string content;
    if (!detail::read_file(path, content) || content.size() % 4) return false;
    std::vector<uint32_t> words(content.size() / 4);
    if (!words.empty()) std::memcpy(words.data(), content.data(), content.size());
    arrays.clear();
    for (size_t at = 0; at < words.size();) {
        const size_t rank = words[at++];
        if (rank > 16 || rank > words.size() - at) return false;
        const Shape shape(words.begin() + at, words.begin() + at + rank);
        double count = 1;
        for (int size : shape) count *= size < 0 ? 1e18 : size;
        if (at += rank; count > double(words.size() - at)) return false;
        arrays.emplace_back(
            shape, detail::floats_at(reinterpret_cast<const unsigned char*>(words.data() + at),
                                     "float32", size_t(count)));
        at += size_t(count);
    }
    return true;
}

inline bool write_arrays(const std::string& path, const Arrays& arrays) {
    const detail::File file(std::fopen(path.c_str(), "wb"));
    const auto put = [&](const void* words, size_t count) {
        return !count || std::fwrite(words, 4, count, file.get()) == count;
    };
    for (const Value& array : arrays) {
        const auto rank = uint32_t(array.shape.size());
        if (!file || !put(&rank, 1) || !put(array.shape.data(), rank) ||
            !put(array.values().data(), array.values().size()))
            return false;
    }
    return file && !std::fflush(file.get());
}

namespace detail {

inline Ids ids_in(const Value& x) { return Ids(x.values().begin(), x.values().end()); }

// Every output. Unless the call is raw, any state among the arrays is ignored.
inline bool replay_call(Loaded& loaded, Values& state, const Arrays& given, bool is_raw,
                        Arrays& made) {
    const Graph& graph = *loaded.graphs[0];
    Values values, none;
    size_t next = 0;
    for (const Blob& blob : graph.inputs) {
        const bool is_state = blob.role == "state",
                   is_there = !is_state || given.size() == graph.inputs.size();
        if (is_there && next == given.size())
            return loaded.status.fail("the case lacks " + blob.name);
        if (is_there && (is_raw || !is_state)) values[blob.name] = given[next];
        next += is_there;
    }
    Interpreter interpreter(loaded, is_raw ? none : state);
    interpreter.is_raw = is_raw;
    if (!interpreter.run(loaded.manifest["methods"].at(0)["steps"], values)) return false;
    for (const Blob& blob : graph.outputs) made.push_back(values[blob.name]);
    return true;
}

// The first array has the method's number and the seed.
inline bool replay_pipeline(Bundle& bundle, const Arrays& given, Arrays& made) {
    const Ids header = given.empty() ? Ids() : ids_in(given[0]);
    const Node& method = bundle.manifest()["methods"].at(header.size() == 2 ? header[0] : -1);
    if (!method.is_set() || given.size() != 1 + method["arguments"].items.size())
        return bundle.loaded().status.fail("the case is not for these files");
    Values values;
    const Value* next = given.data();
    for (const Node& argument : method["arguments"].items) {
        const std::string& dtype = argument["dtype"].text;
        Value& value = values[argument["name"].text] = *++next;
        if (const Ids bytes = dtype == "text" ? ids_in(value) : Ids(); dtype == "text")
            value = std::string(bytes.begin(), bytes.end());
        if (dtype == "number") value = value.scalar();
        if (dtype == "choice") value = Value::of(argument["choices"].at(value.whole()));
    }
    bundle.seed(header[1]);
    if (!bundle.call(method.key, values, values)) return false;
    for (const Node& name : method["outputs"].items) made.push_back(values[name.text]);
    return true;
}

// The prompt, the rest of the text, and then the encoder's input or the pieces of each medium.
inline bool replay_text(Generator& model, const Arrays& given, Arrays& made) {
    const Node& described = model.generation();
    if (given.size() < 2u + model.has_encoder() || given[0].values().empty())
        return model.fail("the case is not for these files");
    std::vector<Attachment> attachments;
    for (size_t next = 2; !model.has_encoder() && next < given.size();) {
        const Node& medium = described["media"].at(given[next++].whole());
        Values piece;
        for (const Node& argument : model.manifest()["methods"][medium.key]["arguments"].items)
            if (next < given.size()) piece[argument["name"].text] = given[next++];
        if (!model.attach(medium, piece, attachments)) return false;
    }
    Dictated text(Prompt(ids_in(given[0]), described["positions"]), model.new_cache());
    text.rest = ids_in(given[1]);
    if (!text.prompt.attach(attachments, described["positions"], model.loaded().status) ||
        !text.run(model.loaded(), given.back()))
        return false;
    made.emplace_back(Shape{int(text.steps), int(text.logits.size() / text.steps)}, text.logits);
    return true;
}

}  // namespace detail

// Any bundle, which runs one case after another.
class Replayer : public Generator {
public:
    using Generator::Generator;

    bool replay(const Arrays& given, bool is_raw, Arrays& made) {
        made.clear();
        if (!require_loaded()) return false;
        if (generation().is_set()) return detail::replay_text(*this, given, made);
        if (manifest()["methods"].at(0)["arguments"].is_set())
            return detail::replay_pipeline(*this, given, made);
        return detail::replay_call(loaded(), state, given, is_raw, made);
    }
};

// The largest difference, as a share of the largest value that was wanted. It is at most 1e9.
inline double error_between(const Value& wanted, const Value& got) {
    const detail::Floats &a = wanted.values(), &b = got.values();
    double gap = a.size() == b.size() ? 0 : 1e9, scale = 1e-3;
    for (size_t i = 0; i < a.size() && i < b.size(); i++) {
        if (detail::is_finite(a[i]) && detail::is_finite(b[i]))
            scale = std::fmax(scale, std::fabs(a[i])), gap = std::fmax(gap, std::fabs(a[i] - b[i]));
        else if (detail::rank_of(a[i]) != detail::rank_of(b[i])) return 1e9;
    }
    return std::fmin(gap / scale, 1e9);
}

}  // namespace patcher

#endif
