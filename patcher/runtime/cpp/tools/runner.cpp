// Runs a bundle on a device for the proof, as devices/child.py does on the exporting machine.
// It reads the file `job` in the current folder, and leaves its results in the folder `out`.
#include <patcher/cases.h>
#include <patcher/tokenizer.h>
#include <sys/resource.h>

using namespace patcher;
using namespace patcher::detail;
using Clock = std::chrono::steady_clock;

namespace {

float seconds_since(Clock::time_point start) {
    return std::chrono::duration<float>(Clock::now() - start).count();
}
Value row_of(const Floats& values) { return Value({int(values.size())}, values); }

struct Runner {
    explicit Runner(const Node& asked) : job(asked), model(job["manifest"]) {}

    const Node& job;
    Replayer model;
    Status& status = model.loaded().status;
    std::map<Graph*, Arrays> last;  // the inputs of each graph's last call

    bool write(const std::string& name, const Arrays& arrays) {
        return write_arrays("out/" + name, arrays) ||
               status.fail("cannot write the results: No space left on device");
    }

    // Without `options`, ncnn keeps its own.
    bool load() {
        ncnn::Option& options = model.options;
        const auto is_on = [&](const char* name, bool otherwise) {
            return job["options"].is_set() ? job["options"][name].is_true() : otherwise;
        };
        options.use_fp16_packed = is_on("fp16_packed", options.use_fp16_packed);
        options.use_fp16_storage = is_on("fp16_storage", options.use_fp16_storage);
        options.use_fp16_arithmetic = is_on("fp16_arithmetic", options.use_fp16_arithmetic);
        options.use_bf16_storage = is_on("bf16_storage", options.use_bf16_storage);
        options.use_vulkan_compute = job["has_vulkan"].is_true();
        options.num_threads = job["threads"].whole(options.num_threads);
#if NCNN_VULKAN
        if (options.use_vulkan_compute && !ncnn::get_gpu_count())
            return status.fail("ncnn finds no Vulkan device there");
#endif
#if HAS_TEXT
        use_tokenizers(model);
#endif
        model.seed(0);
        return model.load();
    }

    // The outputs of each case. `times` gets the seconds of each, and those that ncnn computed for.
    bool results(Arrays& times) {
        Floats whole, inside;
        if (job["is_timed"].is_true())
            model.loaded().watch = [&](Graph& graph, const Graph::Given& given) {
                last[&graph].clear();
                for (const Value* value : given) last[&graph].push_back(*value);
            };
        for (const Node& name : job["cases"].items) {
            Arrays given, made;
            if (!read_arrays(name.text, given)) return status.fail("cannot read " + name.text);
            const auto start = Clock::now();
            if (!model.replay(given, job["is_raw"].is_true(), made)) return false;
            whole.push_back(seconds_since(start)), inside.push_back(0);
            for (const auto& graph : model.loaded().graphs)
                inside.back() += float(std::exchange(graph->seconds, 0));
            if (!write(std::to_string(whole.size() - 1), made)) return false;
        }
        times = {row_of(whole), row_of(inside)};
        return true;
    }

    static Graph::Given pointers_to(const Arrays& arrays) {
        Graph::Given given;
        for (const Value& value : arrays) given.push_back(&value);
        return given;
    }

    // ncnn computes only what an extraction lacks, so each one times a single layer.
    Value layer_seconds(Graph& graph, const Node& blobs) {
        Floats least(blobs.items.size(), 1e9);
        const auto begin = Clock::now();
        for (int run = 0; last.count(&graph) && (run < 3 || (run < 20 && seconds_since(begin) < 1));
             run++) {
            Blobs fed(graph.net, graph.places);
            graph.feed(fed, pointers_to(last[&graph]));
            for (size_t i = 0; i < least.size(); i++) {
                const auto& shortcuts = graph.ports["shortcuts"].items;
                const auto shortcut = std::find_if(
                    shortcuts.begin(), shortcuts.end(),
                    [&](const Node& each) { return each["gives"].text == blobs.at(i).text; });
                ncnn::Mat mat;
                const auto start = Clock::now();
                shortcut == shortcuts.end() ? fed.extract(blobs.at(i).text, mat, true)
                                            : take_shortcut(fed, *shortcut);
                least[i] = (std::min)(least[i], seconds_since(start));
            }
        }
        return row_of(last.count(&graph) ? least : Floats());
    }

    // These blobs of the first graph, in turn. Each is named before it runs, in case that crashes.
    bool blobs() {
        Graph& graph = *model.loaded().graphs[0];
        Arrays given;
        Blobs fed(graph.net, graph.places);
        if (!read_arrays(job["cases"].at(0).text, given) || given.size() != graph.inputs.size())
            return status.fail("the case is not for these files");
        if (!graph.feed(fed, pointers_to(given))) return false;
        fed.extractor.set_light_mode(false);
        size_t number = 0;
        for (const Node& blob : job["blobs"].items) {
            Value value;
            std::fprintf(stderr, "computing %s\n", blob.text.c_str());
            if (!write(std::to_string(number++),
                       {fed.extract(blob.text, value) ? value : row_of({})}))
                return false;
        }
        return true;
    }

    bool run() {
        const auto start = Clock::now();
        if (!load()) return false;
        const float loading = seconds_since(start);
        Arrays times;
        if (job["blobs"].is_set()) return blobs();
        if (!results(times)) return false;
        rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        times.push_back(
            row_of({loading, float(usage.ru_maxrss) * 1024, float(model.options.num_threads)}));
        for (size_t i = 0; i < job["timed_blobs"].items.size(); i++)
            times.push_back(layer_seconds(*model.loaded().graphs[i], job["timed_blobs"].at(i)));
        return write("times", times);
    }
};

}  // namespace

int main() {
    std::string bytes;
    read_file("job", bytes);
    const Node job =
        Node::unpacked(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    Runner runner(job);
    return runner.run() ? 0 : (std::fprintf(stderr, "%s\n", runner.model.error()), 1);
}
