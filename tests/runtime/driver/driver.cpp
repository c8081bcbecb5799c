// One program for every bundle. It reads a list of jobs as JSON, and prints a line of JSON for
// each.
#include <patcher/assistant.h>
#include <patcher/cases.h>
#include <patcher/json.h>

#include <iostream>

using namespace patcher;
using Json = nlohmann::ordered_json;

template <class Model>
static bool open(Model& model, const Node& job) {
    ncnn::Option& options = model.options;
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = false;
    static ncnn::UnlockedPoolAllocator pool;
    if (job["own_allocator"].is_true()) options.blob_allocator = &pool;
    model.lazy = job["lazy"].is_true();
    model.seed(job["seed"].whole());
    static std::map<std::string, std::string> contents;  // which outlive the model
    Assets assets;
    for (const Node& name : job["in_memory"].items) {
        std::string& content = contents[name.text];
        detail::read_file(job["folder"].text + "/" + name.text, content);
        assets[name.text] = {content.data(), content.size()};
    }
    return assets.empty() ? model.load(job["folder"].text) : model.load(assets);
}

static Json failure(const Bundle& model) { return {{"error", model.error()}}; }

static Json replay(const Node& job) {
    Replayer model(read_manifest(job["manifest"].text));
    use_tokenizers(model);
    if (!open(model, job)) return failure(model);
    for (const Node& path : job["cases"].items) {
        Arrays given, made;
        if (!read_arrays(path.text, given) || !model.replay(given, job["is_raw"].is_true(), made))
            return failure(model);
        write_arrays(path.text + ".out", made);
    }
    return Json::object();
}

static Picture picture_in(const Node& given, std::string& bytes) {
    detail::read_file(given.at(0).text, bytes);
    return {reinterpret_cast<const unsigned char*>(bytes.data()), given.at(1).whole(),
            given.at(2).whole()};
}

static Json prepare(const Node& job) {
    std::string bytes;
    return prepared(job["wanted"], picture_in(job["picture"], bytes)).values;
}

// Each turn has ids, a sound, or a text for the conversation, and perhaps settings of its own.
static Json talk(const Node& job) {
    Assistant model(read_manifest(job["manifest"].text));
    if (!open(model, job)) return failure(model);
    Chat chat = model.chat(job["system"].text);
    Json said = Json::array();
    for (const Node& turn : job["turns"].items) {
        Node described = model.generation();
        for (Node& part : described.items)
            if (part.key == "settings")
                part.items.insert(part.items.begin(), turn.items.begin(), turn.items.end());
        model.settings = Settings(described);
        model.settings.return_timestamps = turn["return_timestamps"].is_true();
        std::vector<std::string> bytes(turn["pictures"].items.size());
        std::vector<Picture> pictures;
        for (const Node& each : turn["pictures"].items)
            pictures.push_back(picture_in(each, bytes[pictures.size()]));
        std::string text;
        Ids ids;
        const bool is_done = turn["ids"].is_set() ? model.generate(turn["ids"].wholes(), ids)
                             : turn["sound"].is_set()
                                 ? model.transcribe(read_wav(turn["sound"].text), text)
                                 : chat.send(turn["text"].text, text, {}, pictures);
        Json ends = Json::array();
        for (const Segment& segment : model.segments) ends.push_back(segment.end);
        said.push_back(
            is_done ? Json{{"ids", ids}, {"text", text}, {"read", chat.tokens_read}, {"ends", ends}}
                    : failure(model));
    }
    return said;
}

int main() {
    const Node jobs = detail::node_of(Json::parse(std::cin), 0);
    for (const Node& job : jobs.items) {
        const auto work = job["turns"].is_set() ? talk : job["wanted"].is_set() ? prepare : replay;
        std::cout << work(job).dump(-1, ' ', true, Json::error_handler_t::replace) << std::endl;
    }
}
