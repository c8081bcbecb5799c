// Usage: ncnn_timing STEM.patcher.json THREADS PROMPT NEW ROUNDS
// For each round, it prints the seconds until the first token and the seconds for each later one.
#include <patcher/generator.h>
#include <patcher/json.h>

#include <numeric>

int main(int, char** arguments) {
    const std::string path = arguments[1];
    const int fresh = std::atoi(arguments[4]), rounds = std::atoi(arguments[5]);
    patcher::Generator model(patcher::read_manifest(path));
    model.options.num_threads = std::atoi(arguments[2]);
    model.settings.max_new_tokens = fresh + 1, model.settings.eos_token_id.clear();
    if (!model.load(path.substr(0, path.rfind('/')))) return 1;
    patcher::Ids prompt(std::atoi(arguments[3])), ids;
    std::iota(prompt.begin(), prompt.end(), 100);
    std::printf("{\"seconds\": [");
    for (int round = 0; round < rounds; round++) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<double> moments;
        const auto note = [&](int) {
            const std::chrono::duration<double> since = std::chrono::steady_clock::now() - start;
            return moments.push_back(since.count()), true;
        };
        if (!model.generate(prompt, ids, note)) return 1;
        std::printf("%s[%g, %g]", round ? ", " : "", moments[0],
                    (moments.back() - moments[0]) / fresh);
    }
    std::puts("]}");
}
