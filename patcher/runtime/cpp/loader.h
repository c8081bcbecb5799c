#ifndef PNNX_PATCHER_LOADER_2
#define PNNX_PATCHER_LOADER_2

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "datareader.h"
#include "net.h"

namespace patcher {

typedef std::vector<int> Shape;

inline size_t elements_in(const Shape& shape, size_t first_axis = 0) {
    size_t count = 1;
    for (size_t axis = first_axis; axis < shape.size(); axis++) count *= size_t(shape[axis]);
    return count;
}

// A tensor as PyTorch has it: with its batch axis, and the last axis innermost.
template <class T>
struct Array {
    Shape shape;
    std::vector<T> values;

    Array() {}
    explicit Array(const Shape& sizes) : shape(sizes), values(elements_in(sizes)) {}
    Array(const Shape& sizes, std::vector<T> content) : shape(sizes), values(std::move(content)) {}
};

// A net in memory. `param` ends with a zero. `bin` is aligned to 4, and outlives the model.
struct Memory {
    const char* param;
    const unsigned char* bin;
    size_t bin_size;
};

namespace detail {

typedef Array<float> Floats;
typedef std::vector<double> Sizes;  // the dynamic ones, each 0 until an input gives it

// By its bits, as a program may be built with -ffast-math.
inline bool is_finite(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return (bits >> 23 & 255) != 255;
}

inline double floor_div(double a, double b) { return std::floor(a / b); }
inline double modulo(double a, double b) { return a - b * floor_div(a, b); }

template <class T>
std::string text_of(const std::vector<T>& items) {
    std::ostringstream text;
    text.precision(16);
    for (size_t i = 0; i < items.size(); i++) text << (i ? ", " : "") << items[i];
    return "[" + text.str() + "]";
}

enum class Role { Own, State, Noise, Guard, Count, Cache, Encoded, Length, Positions };

// The checksum of the manifest's `digests`. The bytes may come in pieces of any size.
class Digest {
public:
    Digest() {
        for (size_t i = 0; i < words; i++) keys[i] = key(i);
    }

    void add(const void* bytes, size_t count) {
        const unsigned char* next = static_cast<const unsigned char*>(bytes);
        while (count) {
            const size_t held = size % sizeof block, taken = (std::min)(count, sizeof block - held);
            if (taken < sizeof block) std::memcpy(block + held, next, taken);
            if (held + taken == sizeof block) total += share(held ? block : next);
            size += taken, next += taken, count -= taken;
        }
    }

    std::string text() {
        std::memset(block + size % sizeof block, 0, sizeof block - size % sizeof block);
        char letters[40];
        std::snprintf(letters, sizeof letters, "%llu:%016llx", static_cast<unsigned long long>(size),
                      static_cast<unsigned long long>(total + share(block)));
        return letters;
    }

private:
    enum { words = 512 };
    uint64_t keys[words], size = 0, total = 0;
    unsigned char block[8 * words];

    static uint64_t mixed(uint64_t word) {
        for (int round = 0; round < 2; round++) word = (word ^ word >> 32) * 0x9E3779B97F4A7C15u;
        return word;
    }

    static uint64_t key(uint64_t place) { return mixed(place + 1) | 1; }

    uint64_t share(const unsigned char* bytes) const {
        uint64_t sum = 0, word;
        for (size_t i = 0; i < words; i++) {
            std::memcpy(&word, bytes + 8 * i, 8);
            sum += word * keys[i];
        }
        return mixed(sum) * key(size / sizeof block);
    }
};

// Hands a file to ncnn. On the way it takes the digest, and keeps the parts that `kept` has room for.
class CheckingReader : public ncnn::DataReader {
public:
    typedef std::map<int64_t, std::vector<unsigned char>> Parts;  // by offset
    mutable Digest digest;

    CheckingReader(FILE* source, Parts& parts) : file(source), kept(parts) {}

    size_t read(void* buffer, size_t size) const override {
        unsigned char* bytes = static_cast<unsigned char*>(buffer);
        size_t count = 0;
        // Small pieces are still in the cache when the digest reads them.
        while (const size_t piece = std::fread(bytes + count, 1, (std::min)(size - count, size_t(1) << 17), file)) {
            digest.add(bytes + count, piece);
            count += piece;
        }
        for (Parts::value_type& part : kept) {
            const int64_t first = (std::max)(part.first, offset);
            const int64_t end = (std::min)(part.first + int64_t(part.second.size()), offset + int64_t(count));
            if (first < end) std::memcpy(&part.second[first - part.first], bytes + (first - offset), end - first);
        }
        offset += count;
        return count;
    }

private:
    FILE* file;
    Parts& kept;
    mutable int64_t offset = 0;
};

// Embeddings that are read from the weights of the model's head. Offsets are -1 where there is none.
struct Table {
    const char* blob;  // which takes the rows
    int64_t offset;
    int rows, width, value_bytes;
    int64_t scales;
    int block;
    int64_t row_factors, column_factors;

    size_t blocks() const { return block ? (width + block - 1) / block : 1; }
};

struct Blob {
    std::string name, blob;
    std::string written;  // its shape, for messages
    Sizes (*formula)(const Sizes&) = nullptr;
    std::vector<int> size_at;  // for each axis, the dynamic size that it is, or -1
    int batch_axis = -1;
    Role role = Role::Own;
    std::string about, initial;
    bool is_int32 = false, is_opaque = false, is_optional = false;
    double least = -HUGE_VAL, most = HUGE_VAL;
    Table table = Table();

    Shape shape(const Sizes& sizes) const {
        const Sizes found = formula(sizes);
        return Shape(found.begin(), found.end());
    }
};

struct Condition {
    const char* words;
    bool (*holds)(const Sizes&);
};

// What the manifest says of one net.
struct Spec {
    std::string param, bin, param_digest, bin_digest;
    size_t dynamic_sizes = 0;
    int oldest_ncnn = 0;  // as a date
    std::vector<Table> tables;  // that lie in this net's weights
    std::vector<Blob> inputs, outputs;
    std::vector<Condition> conditions;
};

inline Blob& add(std::vector<Blob>& blobs, const char* name, const char* blob, const char* written) {
    blobs.push_back(Blob());
    blobs.back().name = name;
    blobs.back().blob = blob;
    blobs.back().written = written;
    return blobs.back();
}

// Calls `visit(cells, place, count)` for each run that is contiguous in the Mat and in the array.
template <class Visit>
void each_run(ncnn::Mat& mat, const Shape& shape, int batch_axis, Visit visit) {
    const size_t plane = size_t(mat.w) * mat.h * mat.d;
    const size_t inner = elements_in(shape, size_t(batch_axis + 1));
    for (int item = 0; item < mat.n; item++) {
        for (size_t at = 0; at < plane * mat.c;) {
            const size_t count = (std::min)(plane - at % plane, inner - at % inner);
            float* channel = mat.batch(item).channel(int(at / plane));
            visit(channel + at % plane, (at / inner * mat.n + item) * inner + at % inner, count);
            at += count;
        }
    }
}

inline ncnn::Mat as_mat(const Floats& array, int batch_axis, bool is_int32) {
    Shape sizes = array.shape;
    const int items = batch_axis < 0 ? 1 : sizes[batch_axis];
    if (batch_axis >= 0) sizes.erase(sizes.begin() + batch_axis);
    const size_t bytes = sizeof(float);
    ncnn::Mat mat;
    switch (sizes.size()) {
        case 0: mat.create(1, bytes, 1, items); break;
        case 1: mat.create(sizes[0], bytes, 1, items); break;
        case 2: mat.create(sizes[1], sizes[0], bytes, 1, items); break;
        case 3: mat.create(sizes[2], sizes[1], sizes[0], bytes, 1, items); break;
        default: mat.create(sizes[3], sizes[2], sizes[1], sizes[0], bytes, 1, items);
    }
    if (mat.empty()) return mat;
    each_run(mat, array.shape, batch_axis, [&](float* cells, size_t place, size_t count) {
        const float* first = &array.values[place];
        if (is_int32) std::copy(first, first + count, static_cast<int32_t*>(static_cast<void*>(cells)));
        else std::copy(first, first + count, cells);
    });
    return mat;
}

// The leading corner of a padded array.
inline Floats corner_of(const Floats& padded, const Shape& shape) {
    Floats result(shape);
    for (size_t place = 0; place < result.values.size(); place++) {
        size_t source = 0, rest = place, stride = 1;
        for (size_t axis = shape.size(); axis--;) {
            source += rest % shape[axis] * stride;
            rest /= shape[axis];
            stride *= padded.shape[axis];
        }
        result.values[place] = padded.values[source];
    }
    return result;
}

// One net, fed and read as its manifest says. Each `false` leaves its reason in `error`.
class Graph {
public:
    const Spec spec;
    ncnn::Net net;

    Graph(const Spec& described, std::string& reason) : spec(described), error(reason) {}

    bool fail(const std::string& reason) const {
        error = reason;
        return false;
    }

    bool load(const std::string& folder, const ncnn::Option& options) {
        const std::string prefix = folder.empty() ? folder : folder + "/";
        const File weights(std::fopen((prefix + spec.bin).c_str(), "rb")), layers(std::fopen((prefix + spec.param).c_str(), "rb"));
        is_loaded = false;
        if (!weights || !layers) return fail("cannot read " + prefix + (weights ? spec.param : spec.bin));
        std::string text;
        char buffer[4096];
        while (const size_t count = std::fread(buffer, 1, sizeof buffer, layers.get())) text.append(buffer, count);
        if (!start(text, options)) return false;
        for (const Table& table : spec.tables) {
            kept[table.offset].resize(size_t(table.rows) * table.width * table.value_bytes);
            if (table.scales >= 0) kept[table.scales].resize(4 * (table.block ? table.rows * table.blocks() : 1));
            if (table.row_factors >= 0) kept[table.row_factors].resize(4 * size_t(table.rows));
            if (table.column_factors >= 0) kept[table.column_factors].resize(4 * size_t(table.width));
        }
        const CheckingReader reader(weights.get(), kept);
        const int status = net.load_model(reader);
        while (reader.read(buffer, sizeof buffer)) {}
        if (!matches(spec.bin, reader.digest, spec.bin_digest)) return false;
        return (is_loaded = !status) || fail("ncnn could not load " + prefix + spec.bin);
    }

    bool load(const Memory& given, const ncnn::Option& options) {
        is_loaded = false;
        if (!given.param || !given.bin || reinterpret_cast<uintptr_t>(given.bin) % 4)
            return fail(spec.param + " needs its text, and weights that are aligned to 4 bytes");
        Digest digest;
        digest.add(given.bin, given.bin_size);
        if (!matches(spec.bin, digest, spec.bin_digest) || !start(given.param, options)) return false;
        memory = given.bin;
        return (is_loaded = net.load_model(memory) == given.bin_size) || fail("ncnn could not load " + spec.bin);
    }

    static void note_sizes(const Blob& blob, const Shape& shape, Sizes& sizes) {
        for (size_t axis = 0; axis < (std::min)(shape.size(), blob.size_at.size()); axis++)
            if (blob.size_at[axis] >= 0 && !sizes[blob.size_at[axis]])
                sizes[blob.size_at[axis]] = shape[axis];
    }

    // `given` has an array for each input of the net, or null. ncnn itself would take any shape,
    // and answer a wrong one with garbage.
    bool check(const std::vector<const Floats*>& given, Sizes& sizes) const {
        if (!is_loaded) return fail("the model is not loaded");
        sizes.resize(spec.dynamic_sizes);
        for (size_t i = 0; i < given.size(); i++)
            if (given[i]) note_sizes(spec.inputs[i], given[i]->shape, sizes);
        for (size_t i = 0; i < given.size(); i++)
            if (given[i] && !check(spec.inputs[i], *given[i], sizes)) return false;
        for (const Condition& condition : spec.conditions)
            if (!condition.holds(sizes))
                return fail(std::string("the files need that ") + condition.words);
        return true;
    }

    // `head` is the graph whose weights have any tied table.
    bool feed(ncnn::Extractor& extractor, const Blob& blob, const Floats& array, Graph& head) const {
        if (!feed(extractor, blob.blob, as_mat(array, blob.batch_axis, blob.is_int32))) return false;
        return !blob.table.blob || feed(extractor, blob.table.blob, as_mat(head.rows_of(blob.table, array), blob.batch_axis, false));
    }

    bool feed(ncnn::Extractor& extractor, const std::string& blob, const ncnn::Mat& mat) const {
        return (!mat.empty() && !extractor.input(blob.c_str(), mat)) || fail("ncnn could not take " + blob);
    }

    // Noise, or the first value of a state.
    bool supply(const Blob& blob, const Sizes& sizes, std::mt19937& random, Floats& array) const {
        array = Floats(blob.shape(sizes));
        std::normal_distribution<float> normal;
        const bool is_normal = blob.about == "normal";
        if (blob.role == Role::Noise)
            for (float& value : array.values)
                value = is_normal ? normal(random) : std::ldexp(float(random() >> 8), -24);
        if (blob.initial.empty()) return true;
        Blob stored = blob;
        stored.blob = blob.initial;
        stored.batch_axis = -1;
        ncnn::Extractor extractor = net.create_extractor();
        return extract(extractor, stored, sizes, array);
    }

    bool extract(ncnn::Extractor& extractor, const Blob& blob, ncnn::Mat& mat) const {
        const int status = extractor.extract(blob.blob.c_str(), mat, blob.is_opaque);
        return (!status && !mat.empty()) || fail("ncnn could not compute " + blob.name);
    }

    // It also checks a guard.
    bool extract(ncnn::Extractor& extractor, const Blob& blob, const Sizes& sizes, Floats& array) const {
        ncnn::Mat mat;
        if (!extract(extractor, blob, mat)) return false;
        array = Floats(blob.shape(sizes));
        const int items = blob.batch_axis < 0 ? 1 : array.shape[blob.batch_axis];
        if (mat.n != items || size_t(mat.w) * mat.h * mat.d * mat.c * items != array.values.size())
            return fail("ncnn did not give " + blob.name + " the shape " + text_of(array.shape));
        each_run(mat, array.shape, blob.batch_axis, [&](float* cells, size_t place, size_t count) {
            std::copy(cells, cells + count, &array.values[place]);
        });
        if (blob.role == Role::Guard)
            for (float value : array.values)
                if (value != 0) return fail("the files assume that " + blob.about + "\nThese inputs break that.");
        return true;
    }

private:
    struct Closer {
        void operator()(FILE* open) const { std::fclose(open); }
    };

    typedef std::unique_ptr<FILE, Closer> File;

    std::string& error;
    CheckingReader::Parts kept;  // of a file, so that a later export to it changes nothing here
    const unsigned char* memory = nullptr;
    bool is_loaded = false;

    bool start(std::string layers, const ncnn::Option& options) {
        net.clear();
        net.opt = options;
        kept.clear();
        memory = nullptr;
        if (ncnn_date() < spec.oldest_ncnn)
            return fail(spec.param + " needs ncnn " + std::to_string(spec.oldest_ncnn) + " or later, not " NCNN_VERSION_STRING);
        // Git and editors may change a text's line endings, or put a byte order mark before it.
        if (!layers.compare(0, 3, "\xEF\xBB\xBF")) layers.erase(0, 3);
        layers.erase(std::remove(layers.begin(), layers.end(), '\r'), layers.end());
        Digest digest;
        digest.add(layers.data(), layers.size());
        if (!matches(spec.param, digest, spec.param_digest)) return false;
        return !net.load_param_mem(layers.c_str()) || fail("ncnn could not load " + spec.param);
    }

    static int ncnn_date() {
        const std::string version = NCNN_VERSION_STRING;
        return std::atoi(version.substr(version.rfind('.') + 1).c_str());
    }

    bool matches(const std::string& name, Digest& found, const std::string& wanted) const {
        return found.text() == wanted || fail(name + " is cut off, damaged, or from another export than this header");
    }

    bool check(const Blob& blob, const Floats& array, const Sizes& sizes) const {
        if (array.shape != blob.shape(sizes))
            return fail(blob.name + " must be " + blob.written + "; got " + text_of(array.shape));
        if (array.values.size() != elements_in(array.shape))
            return fail(blob.name + " does not have as many values as " + text_of(array.shape) + " holds");
        if (blob.most != HUGE_VAL)
            for (float value : array.values)
                if (!is_finite(value) || value < blob.least || value > blob.most)
                    return fail(blob.name + " must lie within " + text_of(Sizes{blob.least, blob.most}));
        return true;
    }

    // Values of 1, 2 or 4 bytes, from the `first` after `offset`. An offset of -1 gives ones.
    void stored(int64_t offset, size_t first, int bytes, std::vector<float>& values) const {
        std::fill(values.begin(), values.end(), 1.f);
        if (offset < 0) return;
        const unsigned char* raw = (memory ? memory + offset : kept.at(offset).data()) + first * bytes;
        for (size_t i = 0; i < values.size(); i++) {
            if (bytes == 1) values[i] = static_cast<signed char>(raw[i]);
            else if (bytes == 2) values[i] = ncnn::float16_to_float32(uint16_t(raw[2 * i] | raw[2 * i + 1] << 8));
            else std::memcpy(&values[i], &raw[4 * i], 4);
        }
    }

    Floats rows_of(const Table& table, const Floats& ids) const {
        const int block = table.block ? table.block : table.width;
        std::vector<float> row(table.width), columns(row), scales(table.blocks()), factor(1);
        Floats rows;
        rows.shape = ids.shape;
        rows.shape.push_back(table.width);
        stored(table.column_factors, 0, 4, columns);
        for (float value : ids.values) {
            const size_t id = size_t(value);
            stored(table.offset, id * table.width, table.value_bytes, row);
            stored(table.scales, table.block ? id * scales.size() : 0, 4, scales);
            stored(table.row_factors, id, 4, factor);
            for (int i = 0; i < table.width; i++)
                rows.values.push_back(row[i] / scales[i / block] * factor[0] * columns[i]);
        }
        return rows;
    }
};

class Loader {
public:
    ncnn::Option options;  // set them before `load`; ncnn's own are right on a phone

    // Why the last call returned false.
    const char* error() const { return reason.c_str(); }
    // Makes noise and sampling repeatable.
    void seed(unsigned value) { random.seed(value); }

protected:
    std::string reason;
    std::mt19937 random;
    Graph graph;

    explicit Loader(const Spec& spec) : random(std::random_device()()), graph(spec, reason) {}
};

// A model that is one call of one net.
class Caller : public Loader {
public:
    bool load(const std::string& folder = "") { return reset(), graph.load(folder, options); }
    bool load(const Memory& net) { return reset(), graph.load(net, options); }
    // Puts the state back as it was before the first call.
    void reset() { state.clear(); }

protected:
    explicit Caller(const Spec& spec) : Loader(spec) {}

    template <class T>
    static Floats floats(const Array<T>& array) {
        return Floats(array.shape, std::vector<float>(array.values.begin(), array.values.end()));
    }

    template <class T>
    static void assign(Array<T>& target, const Floats& array) {
        target.shape = array.shape;
        target.values.assign(array.values.begin(), array.values.end());
    }

    // From the model's own inputs to its own outputs.
    bool call(const std::vector<const Floats*>& own, std::vector<Floats>& results) {
        std::vector<const Floats*> given;
        size_t next = 0;
        for (const Blob& blob : graph.spec.inputs) given.push_back(blob.role == Role::Own ? own[next++] : nullptr);
        Floats zeros;
        for (size_t i = 0; i < given.size(); i++)
            if (graph.spec.inputs[i].is_optional && given[i]->shape.empty()) given[i] = &(zeros = Floats(own[0]->shape));
        Sizes sizes;
        if (!graph.check(given, sizes)) return false;

        ncnn::Extractor extractor = graph.net.create_extractor();
        for (size_t i = 0; i < given.size(); i++) {
            const Blob& blob = graph.spec.inputs[i];
            Floats hidden;
            if (!given[i] && !supply(blob, sizes, hidden)) return false;
            if (!graph.feed(extractor, blob, given[i] ? *given[i] : hidden, graph)) return false;
        }
        std::map<std::string, Floats> found;  // by blob
        for (const Blob& blob : graph.spec.outputs)
            if (!graph.extract(extractor, blob, sizes, found[blob.blob])) return false;
        for (const Blob& blob : graph.spec.outputs) {
            const std::vector<float>& values = found[blob.blob].values;
            if (blob.role == Role::State) state[blob.name] = found[blob.blob];
            if (blob.role == Role::Count)
                found[blob.about] = corner_of(found[blob.about], Shape(values.begin(), values.end()));
        }
        for (const Blob& blob : graph.spec.outputs)
            if (blob.role == Role::Own) results.push_back(std::move(found[blob.blob]));
        return true;
    }

private:
    std::map<std::string, Floats> state;  // the last call's outputs, by name

    bool supply(const Blob& blob, const Sizes& sizes, Floats& array) {
        if (blob.role != Role::State || !state.count(blob.about)) return graph.supply(blob, sizes, random, array);
        array = state[blob.about];
        return array.shape == blob.shape(sizes) ||
               graph.fail(blob.name + " is for inputs of other sizes; call reset() first");
    }
};

}  // namespace detail
}  // namespace patcher

#endif
