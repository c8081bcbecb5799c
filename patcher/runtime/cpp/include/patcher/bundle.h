// Loads the files of one export, and calls its methods.
#ifndef PATCHER_BUNDLE_H
#define PATCHER_BUNDLE_H

#include <random>

#include "interpreter.h"

namespace patcher {
namespace detail {

inline std::string written_choices(const std::vector<Node>& choices) {
    std::string text;
    for (const Node& choice : choices) {
        char number[32];
        std::snprintf(number, sizeof number, "%g", choice.number);
        text += (text.empty() ? "" : ", ") + (choice.kind == Node::Number ? number
                                              : choice.is_set()           ? choice.text
                                                                          : "nothing");
    }
    return text;
}

}  // namespace detail

// One graph in memory. `param` ends with a zero. `bin` is aligned to 4, and outlives the model.
struct Memory {
    const char* param = nullptr;
    const unsigned char* bin = nullptr;
    size_t bin_size = 0;
};

// Use each from one thread at a time. A call that fails returns false, and `error` says why.
class Bundle {
public:
    ncnn::Option options;  // set them before `load`; ncnn's own are right on a phone
    bool lazy = false;     // each graph of a pipeline is then loaded when needed, and freed after

    explicit Bundle(Node manifest) : own(std::make_unique<detail::Loaded>()) {
        own->manifest = std::move(manifest);
        seed(std::random_device()());
    }

    bool load(const std::string& folder = "") { return open({nullptr, folder, {}}); }

    bool load(const Assets& files) {
        return files.empty() ? own->status.fail("no files were given") : open({nullptr, "", files});
    }

    // For a bundle of one graph, or of a decoder and its encoder.
    bool load(const Memory& first, const Memory& second = {}) {
        Assets files;
        for (const auto& [ports, given] :
             {std::pair(&manifest(), &first), {&manifest()["graphs"].at(0), &second}}) {
            if (!given->param) continue;
            files[(*ports)["param"].text] = {given->param, std::strlen(given->param)};
            files[(*ports)["bin"].text] = {given->bin, given->bin_size};
        }
        return load(files);
    }

    // Inputs and outputs go by the names that they have in Python.
    bool call(const std::string& method, Values inputs, Values& outputs) {
        const Node& described = manifest()["methods"][method];
        if (!require_loaded()) return false;
        if (!described.is_set() || (method == "generate" && manifest()["generation"].is_set()))
            return own->status.fail("these files have no method `" + method + "` to call");
        const bool is_pipeline = described["arguments"].is_set();
        const detail::Graph& first = own->graph(described["steps"].at(0)["graph"].text);
        if (!(is_pipeline ? check_arguments(described["arguments"], inputs)
                          : check_inputs(first, inputs)))
            return false;
        if (!detail::Interpreter(*own, state).run(described["steps"], inputs)) return false;
        outputs.clear();
        for (const Node& name : described["outputs"].items) outputs[name.text] = inputs[name.text];
        return true;
    }

    // Puts the state back as it was before the first call.
    void reset() { state.clear(); }
    // Makes noise and sampling repeatable. Python's loader draws the same from the same seed.
    void seed(uint64_t value) { own->random = detail::Random(value); }
    const char* error() const { return own->status.reason.c_str(); }
    const Node& manifest() const { return own->manifest; }

    // For the optional parts of this library.
    detail::Loaded& loaded() { return *own; }
    bool require_loaded() {
        return !own->graphs.empty() || own->status.fail("the model is not loaded");
    }

protected:
    Values state;

private:
    std::unique_ptr<detail::Loaded> own;

    bool open(detail::Files files) {
        reset();
        own->graphs.clear();
        own->constants.clear();
        own->files = std::move(files), own->files.digests = &manifest()["digests"];
        own->options = options, own->is_lazy = lazy && !manifest()["generation"].is_set();
        if (check_manifest() && read_constants() && load_graphs()) return true;
        return own->graphs.clear(), false;
    }

    // All other code takes the manifest to be as the export wrote it.
    bool check_manifest() {
        if (manifest().kind != Node::Map) return own->status.fail("the manifest cannot be read");
        if (manifest()["format"].whole() != 3)
            return own->status.fail(
                "this runtime reads manifests of format 3; export the model again");
        std::string bytes;
        for (const Node& key : manifest()["checked"].items) manifest()[key.text].pack(bytes);
        return detail::Digest().add(bytes.data(), bytes.size()).text() ==
                   manifest()["digest"].text ||
               own->status.fail("the manifest is damaged or edited");
    }

    bool read_constants() {
        const Node& places = manifest()["constants"];
        std::string content;
        if (places.is_set() &&
            !own->files.read(manifest()["assets"]["constants"].text, false, content, own->status))
            return false;
        for (const Node& place : places.items)
            own->constants[place.key] = detail::constant_in(content, place);
        return true;
    }

    // The first graph's ports are the manifest's own keys, and its weights have every tied table.
    bool load_graphs() {
        auto& graphs = own->graphs;
        graphs.push_back(std::make_unique<detail::Graph>(manifest(), own->files, own->status));
        for (const Node& ports : manifest()["graphs"].items)
            graphs.push_back(std::make_unique<detail::Graph>(ports, own->files, own->status));
        for (const auto& graph : graphs) {
            graph->head = graphs[0].get();
            for (const detail::Blob& blob : graph->inputs)
                if (blob.node["table"].is_set() && own->files.assets.empty())
                    detail::Table(blob.node["table"]).make_room(graphs[0]->tables);
        }
        return own->is_lazy || std::all_of(graphs.begin(), graphs.end(),
                                           [&](auto& graph) { return graph->load(options); });
    }

    bool check_inputs(const detail::Graph& graph, Values& inputs) {
        Values taken;
        for (const detail::Blob& blob : graph.inputs) {
            if (!blob.role.empty()) continue;
            Value& value = taken[blob.name] = inputs[blob.name];
            inputs.erase(blob.name);
            if (blob.node["is_optional"].is_true() && value.shape.empty())
                value = Value::zeros(taken[graph.inputs[0].name].shape);
            if (!value.is_set()) return own->status.fail(blob.name + " is missing");
        }
        inputs.swap(taken);
        return taken.empty() || own->status.fail("the model has no input " + taken.begin()->first);
    }

    bool check_arguments(const Node& arguments, Values& inputs) {
        for (const Node& argument : arguments.items)
            if (!check_argument(argument, inputs[argument["name"].text])) return false;
        return inputs.size() == arguments.items.size() ||
               own->status.fail("the pipeline was given an argument that it does not have");
    }

    // A choice becomes its place among those that there are.
    bool check_argument(const Node& argument, Value& value) {
        using Kind = Value::Kind;
        const std::string &name = argument["name"].text, &dtype = argument["dtype"].text;
        const std::vector<Node>& shape = argument["shape"].items;
        if (!value.is_set()) value = Value::of(argument["default"].at(0));
        if (argument["shape"].is_set()) {
            bool fits = value.is_set() && value.shape.size() == shape.size();
            for (size_t axis = 0; fits && axis < shape.size(); axis++)
                fits = value.shape[axis] == shape[axis].whole(value.shape[axis]);
            value.is_bool = dtype == "bool";
            return fits ? detail::check_values(name, dtype, value, Node(), own->status)
                        : own->status.fail(name + " must be " + detail::written_shape(shape) +
                                           "; got " + detail::text_of(value.shape));
        }
        if (dtype == "text")
            return value.kind == Kind::Text || own->status.fail(name + " must be a text");
        if (dtype == "number")
            return (value.kind == Kind::Number && detail::is_finite(float(value.number))) ||
                   own->status.fail(name + " must be a finite number");
        const std::vector<Node>& choices = argument["choices"].items;
        for (size_t place = 0; place < choices.size(); place++) {
            const Value choice = Value::of(choices[place]);
            if (choice.kind == value.kind && float(choice.number) == float(value.number) &&
                choice.text == value.text)
                return value = place, true;
        }
        return own->status.fail(name + " must be one of " + detail::written_choices(choices) +
                                ", as the export was shown");
    }
};

}  // namespace patcher

#endif
