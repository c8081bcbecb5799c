// Usage: llama_timing MODEL.gguf THREADS PROMPT NEW ROUNDS
// For each round, it prints the seconds until the first token and the seconds for each later one.
#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int, char** arguments) {
    const int threads = std::atoi(arguments[2]), length = std::atoi(arguments[3]),
              fresh = std::atoi(arguments[4]), rounds = std::atoi(arguments[5]);
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = length + fresh + 1, settings.n_threads = settings.n_threads_batch = threads;
    llama_context* context = llama_init_from_model(model, settings);
    const int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    const auto next = [&](std::vector<llama_token> ids) {
        if (llama_decode(context, llama_batch_get_one(ids.data(), ids.size()))) std::exit(1);
        const float* logits = llama_get_logits_ith(context, -1);
        return llama_token(std::max_element(logits, logits + words) - logits);
    };
    std::vector<llama_token> prompt;
    for (int place = 0; place < length; place++) prompt.push_back(100 + place);
    std::printf("{\"seconds\": [");
    for (int round = 0; round < rounds; round++) {
        llama_memory_clear(llama_get_memory(context), false);
        const auto start = llama_time_us();
        llama_token token = next(prompt);
        const auto first = llama_time_us();
        for (int step = 0; step < fresh; step++) token = next({token});
        std::printf("%s[%g, %g]", round ? ", " : "", (first - start) / 1e6,
                    (llama_time_us() - first) / 1e6 / fresh);
    }
    std::puts("]}");
}
