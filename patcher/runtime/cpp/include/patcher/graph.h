// One graph in ncnn, fed and read as its ports say.
#ifndef PATCHER_GRAPH_H
#define PATCHER_GRAPH_H

#include <chrono>

#include "formula.h"
#include "random.h"
#include "shortcuts.h"
#include "tables.h"

namespace patcher::detail {

constexpr double exact_integers = 1 << 24;

struct Blob {
    const Node& node;
    const std::string &name, &blob, &role, &about;
    const std::vector<Node>& shape;
    int batch_axis, window;
    bool is_opaque;

    explicit Blob(const Node& described)
        : node(described),
          name(node["name"].text),
          blob(node["blob"].text),
          role(node["role"].text),
          about(node["about"].text),
          shape(node["shape"].items),
          batch_axis(node["batch_axis"].whole(-1)),
          window(node["window"].whole()),
          is_opaque(node["is_opaque"].is_true()) {}

    bool is_carried() const { return role == "state" || role == "cache"; }

    Shape shape_at(const Numbers& sizes) const {
        Shape found;
        for (const Node& size : shape)
            found.push_back(size.kind == Node::Number
                                ? size.whole()
                                : Value(Formula::value_of(size.text, sizes).value_or(-1)).whole());
        return found;
    }
};

inline std::string written_shape(const std::vector<Node>& shape) {
    std::string text;
    for (const Node& size : shape)
        text += (text.empty() ? "" : ", ") +
                (size.kind == Node::Number ? std::to_string(size.whole()) : size.text);
    return "[" + text + "]";
}

// Whether it has as many values as its shape says, and only such as ncnn holds exactly.
inline bool check_values(const std::string& name, const std::string& dtype, const Value& value,
                         const Node& limits, Status& status) {
    if (value.kind == Value::Kind::Text || value.values().size() != elements_in(value.shape))
        return status.fail(name + " does not have as many values as " + text_of(value.shape) +
                           " holds");
    const bool is_whole = dtype.find("float") == std::string::npos;
    double most = dtype == "bool" ? 1 : is_whole ? exact_integers - 1 : limits["largest"].number;
    double least = dtype == "bool" ? 0 : -most;
    const Node& range = limits["range"];
    if (range.is_set()) least = range.at(0).number, most = range.at(1).number;
    if (!(most || range.is_set())) return true;
    for (float each : value.values()) {
        if (is_finite(each) && each >= least && each <= most &&
            (!is_whole || each == std::floor(each)))
            continue;
        char ends[64];
        std::snprintf(ends, sizeof ends, "[%.9g, %.9g]", least, most);
        return status.fail(
            name + (is_whole ? " must be integers that lie within " : " must lie within ") + ends);
    }
    return true;
}

inline Value drawn(Random& random, const std::string& distribution, const Shape& shape) {
    Floats values(elements_in(shape));
    const bool is_normal = distribution == "normal";
    for (float& value : values) value = float(is_normal ? random.normal() : random.uniform());
    return Value(shape, std::move(values));
}

class Graph {
public:
    using Given = std::vector<const Value*>;  // for each input, or null

    const Node& ports;
    std::vector<Blob> inputs, outputs;
    ncnn::Net net;
    Blobs::Places places;
    Parts tables;              // that lie in its weights
    const Graph* head = this;  // whose weights have the tables that it reads
    double seconds = 0;        // that ncnn has computed for

    Graph(const Node& described, const Files& source, Status& shared)
        : ports(described), files(source), status(shared) {
        for (const Node& blob : ports["inputs"].items) inputs.emplace_back(blob);
        for (const Node& blob : ports["outputs"].items) outputs.emplace_back(blob);
    }

    bool is_loaded() const { return !places.empty(); }

    bool load(const ncnn::Option& options) {
        const std::string &param = ports["param"].text, &oldest = ports["oldest_ncnn"].text;
        std::string layers;
        release();
        net.opt = options;
        // With both, ncnn takes its own cache for a blob of the pool, and cuts off its spare room.
        if (options.blob_allocator) net.opt.use_local_pool_allocator = false;
        if (date_in(NCNN_VERSION_STRING) < date_in(oldest))
            return status.fail(param + " needs ncnn " + oldest +
                               " or later, not " NCNN_VERSION_STRING);
        if (!files.read(param, true, layers, status)) return false;
        const Node& widened = ports["widened"];
        if (widened.is_set()) widen_layers(layers);
        if (net.load_param_mem(layers.c_str())) return status.fail("ncnn could not load " + param);
        if (!files.load_weights(ports["bin"].text, widened, net, tables, status)) return false;
        for (size_t place = 0; place < net.blobs().size(); place++)
            places[net.blobs()[place].name] = int(place);
        return true;
    }

    void release() {
        net.clear();
        places.clear();
    }

    Numbers sizes_in(const Given& given) const {
        Numbers sizes;
        for (size_t i = 0; i < given.size(); i++) {
            const size_t rank =
                given[i] ? (std::min)(given[i]->shape.size(), inputs[i].shape.size()) : 0;
            for (size_t axis = 0; axis < rank; axis++) {
                const std::string& name = inputs[i].shape[axis].text;
                if (!name.empty() && ports["sizes"][name].is_set() && !number_named(sizes, name))
                    sizes.emplace_back(name, given[i]->shape[axis]);
            }
        }
        return sizes;
    }

    // ncnn itself would take any shape, and answer a wrong one with garbage.
    bool check(const Given& given, const Numbers& sizes) const {
        for (size_t i = 0; i < given.size(); i++) {
            const Blob& blob = inputs[i];
            if (!given[i]) continue;
            if (given[i]->shape != blob.shape_at(sizes))
                return status.fail(blob.name + " must be " + written_shape(blob.shape) + "; got " +
                                   text_of(given[i]->shape));
            const bool is_checked = given[i]->mat.empty() || blob.node["range"].is_set();
            if (is_checked && !check_values(blob.name, blob.node["model_dtype"].text, *given[i],
                                            blob.node, status))
                return false;
        }
        for (const auto& [name, size] : sizes) {
            const int least = ports["sizes"][name]["min"].whole(1),
                      most = ports["sizes"][name]["max"].whole();
            if (size < least) return needs(std::string(name) + " >= " + std::to_string(least));
            if (most && size > most)
                return needs(std::string(name) + " <= " + std::to_string(most));
        }
        for (const Node& condition : ports["conditions"].items)
            if (!Formula::value_of(condition.text, sizes).value_or(0)) return needs(condition.text);
        return true;
    }

    // Noise, or the first value of a state. ncnn's own cache starts as no input at all.
    bool supply(const Blob& blob, const Numbers& sizes, Random& random, Value& value) const {
        if (blob.is_opaque) return true;
        const Shape shape = blob.shape_at(sizes);
        value = blob.role == "noise" ? drawn(random, blob.about, shape) : Value::zeros(shape);
        if (!blob.node["initial"].is_set()) return true;
        ncnn::Mat first;
        const bool is_found = Blobs(net, places).extract(blob.node["initial"].text, first);
        value = Value::of(first, shape, -1);
        return (is_found && cells_in(first) == elements_in(shape)) ||
               status.fail("ncnn could not compute " + blob.name);
    }

    bool feed(Blobs& blobs, const Given& given) const {
        for (size_t i = 0; i < given.size(); i++) {
            const Blob& blob = inputs[i];
            const bool is_left_out =
                !given[i]->is_set() || (!blob.is_opaque && !elements_in(given[i]->shape));
            if (!is_left_out && !feed(blobs, blob, *given[i]))
                return status.fail("ncnn could not take " + blob.name);
        }
        for (size_t i = 0; i < given.size(); i++) {
            if (inputs[i].is_opaque || elements_in(given[i]->shape)) continue;
            for (const Node& other : inputs[i].node["if_empty"].items)
                if (ncnn::Mat mat; !blobs.extract(other.text, mat) || !blobs.feed(other.key, mat))
                    return status.fail("ncnn could not do without " + inputs[i].name);
        }
        return true;
    }

    bool run(const Given& given, const Numbers& sizes, std::vector<Value>& results) {
        Blobs blobs(net, places);
        if (!feed(blobs, given)) return false;
        std::vector<ncnn::Mat> mats(outputs.size());
        const auto start = std::chrono::steady_clock::now();
        for (const Node& shortcut : ports["shortcuts"].items)
            if (!take_shortcut(blobs, shortcut))
                return status.fail("ncnn could not compute the blob " + shortcut["gives"].text);
        for (size_t i = 0; i < outputs.size(); i++)
            if (!blobs.extract(outputs[i].blob, mats[i], outputs[i].is_opaque))
                return status.fail("ncnn could not compute " + outputs[i].name);
        seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        results.clear();
        for (const Blob& blob : outputs) {
            const ncnn::Mat& mat = mats[results.size()];
            const Shape shape = blob.is_opaque ? Shape() : blob.shape_at(sizes);
            const int count = blob.batch_axis < 0 || blob.is_opaque ? 1 : shape[blob.batch_axis];
            if (!blob.is_opaque && (mat.n != count || cells_in(mat) != elements_in(shape)))
                return status.fail("ncnn did not give " + blob.name + " the shape " +
                                   text_of(shape));
            results.emplace_back(Value::of(mat, shape, blob.batch_axis)).is_bool =
                blob.node["model_dtype"].text == "bool";
        }
        return true;
    }

private:
    const Files& files;
    Status& status;

    static int date_in(const std::string& version) {
        return std::atoi(version.c_str() + (version.rfind('.') + 1));
    }

    bool needs(const std::string& condition) const {
        const Node& words = ports["wording"][condition];
        return status.fail("the files need that " + (words.is_set() ? words.text : condition));
    }

    bool feed(Blobs& blobs, const Blob& blob, const Value& value) const {
        if (blob.is_opaque) return blobs.feed(blob.blob, value.mat);
        if (const Node& table = blob.node["table"]; table.is_set()) {
            const Value rows =
                Table(table).rows_of(value, head->tables, files.bytes_of(table["bin"].text));
            if (!blobs.feed(table["blob"].text, rows.as_mat(blob.batch_axis))) return false;
        }
        if (blob.node["dtype"].text != "int32")
            return blobs.feed(blob.blob, value.as_mat(blob.batch_axis));
        Floats bits = value.values();
        for (float& each : bits) {
            const auto integer = int32_t(each);
            std::memcpy(&each, &integer, sizeof integer);
        }
        return blobs.feed(blob.blob, Value(value.shape, std::move(bits)).as_mat(blob.batch_axis));
    }
};

}  // namespace patcher::detail

#endif
