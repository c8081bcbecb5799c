// Runs a method's steps. It carries state, draws noise, checks guards and cuts off padding.
#ifndef PATCHER_INTERPRETER_H
#define PATCHER_INTERPRETER_H

#include <functional>

#include "graph.h"
#include "host.h"

namespace patcher::detail {

// A bundle in memory.
struct Loaded {
    Node manifest;
    Files files;
    Status status;
    Random random{0};
    ncnn::Option options;
    bool is_lazy = false;  // a graph is in memory only while a call still needs it
    std::vector<std::unique_ptr<Graph>> graphs;
    Values constants;
    std::function<bool(Host&)> tokenize;
    std::function<void(Graph&, const Graph::Given&)> watch;  // is told of each call of a graph

    Graph& graph(const std::string& name) {
        for (const auto& each : graphs)
            if (each->ports["name"].text == name) return *each;
        return *graphs[0];
    }
};

class Interpreter {
public:
    bool is_raw = false;  // then guards and padding are left as they come
    std::function<bool(const std::string&, Host&)> on_text;  // runs `unread` and `extend`

    // State lasts in `kept`, by the names of the inputs.
    Interpreter(Loaded& bundle, Values& kept)
        : loaded(bundle), status(bundle.status), carried(kept) {}

    bool run(const Node& steps, Values& values) {
        for (size_t place = 0; place < steps.items.size(); place++) {
            const Node& step = steps.items[place];
            steps_run++;
            const bool is_done = step["graph"].is_set()      ? call(step, values)
                                 : step["function"].is_set() ? host(step, values)
                                 : step["paths"].is_set()    ? either(step["paths"], values)
                                                             : repeat(step, values);
            if (!is_done) return false;
            if (loaded.is_lazy && !depth) release_unless_in(steps, place + 1);
        }
        return true;
    }

private:
    Loaded& loaded;
    Status& status;
    Values& carried;
    size_t steps_run = 0, depth = 0;

    // A text is the name of a value, and anything else stands for itself.
    Value value_of(const Node& operand, Values& values) const {
        if (operand.kind != Node::Text) return Value::of(operand);
        const auto constant = loaded.constants.find(operand.text);
        return constant == loaded.constants.end() ? values[operand.text] : constant->second;
    }

    static void assign(const Node& names, std::vector<Value>& made, Values& values) {
        for (size_t i = 0; i < names.items.size() && i < made.size(); i++)
            values[names.items[i].text] = std::move(made[i]);
    }

    bool call(const Node& step, Values& values) {
        Graph& graph = loaded.graph(step["graph"].text);
        const bool is_by_name = !step["takes"].is_set();
        std::vector<Value> taken, results, own;
        for (const Node& operand : step["takes"].items) taken.push_back(value_of(operand, values));
        Graph::Given given;
        size_t next = 0;
        for (const Blob& blob : graph.inputs) {
            const auto found = is_by_name ? values.find(blob.name) : values.end();
            given.push_back(found != values.end()              ? &found->second
                            : !is_by_name && blob.role.empty() ? &taken[next++]
                                                               : nullptr);
        }
        const Numbers sizes = graph.sizes_in(given);
        if (std::any_of(taken.begin(), taken.end(),
                        [](const Value& x) { return !elements_in(x.shape); })) {
            for (const Blob& blob : graph.outputs)
                if (blob.role.empty() &&
                    !own.emplace_back(Value::zeros(blob.shape_at(sizes))).values().empty())
                    return status.unmet(
                        "no graph has to make something of an empty tensor, which ncnn cannot "
                        "hold");
        } else if (!graph.check(given, sizes) || !compute(graph, given, sizes, results)) {
            return false;
        }
        for (size_t i = 0; i < results.size(); i++) {
            const Blob& blob = graph.outputs[i];
            if (is_by_name && (is_raw || !blob.is_opaque))
                values[blob.name] = std::move(results[i]);
            else if (blob.role.empty()) own.push_back(std::move(results[i]));
        }
        return assign(step["gives"], own, values), true;
    }

    bool compute(Graph& graph, Graph::Given given, const Numbers& sizes,
                 std::vector<Value>& results) {
        if (!graph.is_loaded() && !graph.load(loaded.options)) return false;
        std::vector<Value> supplied(given.size());
        for (size_t i = 0; i < given.size(); i++) {
            const Blob& blob = graph.inputs[i];
            if (given[i]) continue;
            const auto kept = carried.find(blob.name);
            given[i] = kept == carried.end() ? &supplied[i] : &kept->second;
            if (kept == carried.end() && !graph.supply(blob, sizes, loaded.random, supplied[i]))
                return false;
            if (blob.role == "state" && given[i]->shape != blob.shape_at(sizes))
                return status.fail(blob.name + " is for inputs of other sizes; call reset() first");
        }
        if (loaded.watch) loaded.watch(graph, given);
        return graph.run(given, sizes, results) && (is_raw || follow_roles(graph, results));
    }

    bool follow_roles(const Graph& graph, std::vector<Value>& results) {
        std::map<std::string_view, Value*> by_name, by_blob;
        for (size_t i = 0; i < results.size(); i++) {
            const Blob& blob = graph.outputs[i];
            by_name[blob.name] = &results[i];
            if (blob.role.empty()) by_blob[blob.blob] = &results[i];
            if (blob.role != "guard") continue;
            for (float value : results[i].values())
                if (value != 0 || !is_finite(value)) return status.unmet(blob.about);
        }
        for (const Blob& blob : graph.inputs)
            if (blob.is_carried()) carried[blob.name] = *by_name[blob.about];
        for (size_t i = 0; i < results.size(); i++) {
            if (graph.outputs[i].role != "count") continue;
            Value& padded = *by_blob[graph.outputs[i].about];
            for (size_t axis = 0; axis < results[i].values().size(); axis++) {
                const Value bounds[] = {0, std::nearbyint(results[i].values()[axis])};
                if (bounds[1].whole() < padded.shape[axis])
                    padded = along(padded.shape, int(axis), slice_of(padded.shape[axis], bounds, 2))
                                 .from(padded);
            }
        }
        return true;
    }

    bool host(const Node& step, Values& values) {
        const std::string& name = step["function"].text;
        Host call(status);
        for (const Node& operand : step["takes"].items)
            call.given.push_back(value_of(operand, values));
        for (const Node& constant : step["constants"].items)
            call.given.push_back(Value::of(constant));
        if (name == "draw") {
            call.made.push_back(drawn(loaded.random, call.given.back().text, call.shape_from(0)));
        } else if (name == "tokenize") {
            if (!loaded.tokenize)
                return status.fail(
                    "this pipeline takes a text; call patcher::use_tokenizers first");
            if (!loaded.tokenize(call)) return false;
        } else if (!(on_text && (name == "unread" || name == "extend") ? on_text(name, call)
                                                                       : call.run(name))) {
            return false;
        }
        return assign(step["gives"], call.made, values), true;
    }

    bool repeat(const Node& loop, Values& values) {
        const std::string &until = loop["until"].text, &index = loop["index"].text;
        const auto carry = [&](size_t which) {
            std::vector<Value> next;
            for (const Node& pair : loop["carried"].items)
                next.push_back(value_of(pair.at(which), values));
            for (size_t i = 0; i < next.size(); i++)
                values[loop["carried"].items[i].key] = std::move(next[i]);
        };
        carry(0);
        for (const Node& list : loop["gathered"].items)
            (values[list.key] = Value()).kind = Value::Kind::List;
        const int times = until.empty() ? value_of(loop["times"], values).whole() : INT32_MAX;
        bool is_done = true;
        depth++;
        for (int number = 0; number < times; number++) {
            for (const Node& column : loop["table"].items) {
                const Value rows = value_of(column, values);
                values[column.key] = along(rows.shape, 0, {number}, false).from(rows);
            }
            if (!index.empty()) values[index] = number;
            if (!(is_done = run(loop["steps"], values))) break;
            for (const Node& list : loop["gathered"].items)
                for (const Node& item : list.items)
                    values[list.key].items.push_back(value_of(item, values));
            carry(1);
            if (!until.empty() && values[until].number) break;
        }
        depth--;
        return is_done;
    }

    // If no path holds, the error is that of the one that got the farthest.
    bool either(const Node& paths, Values& values) {
        const Random noise = loaded.random;
        Status best;
        size_t farthest = 0;
        for (const Node& path : paths.items) {
            Values own = values;
            const size_t start = steps_run;
            loaded.random = noise;
            if (run(path, own)) return values.swap(own), true;
            if (!status.is_unmet) return false;
            if (steps_run - start > farthest) farthest = steps_run - start, best = status;
        }
        return status = best, false;
    }

    static bool names(const Node& node, const std::string& graph) {
        if (node.key == "graph") return node.text == graph;
        return std::any_of(node.items.begin(), node.items.end(),
                           [&](const Node& item) { return names(item, graph); });
    }

    void release_unless_in(const Node& steps, size_t first) {
        for (const auto& graph : loaded.graphs) {
            const auto needs = [&](const Node& step) {
                return names(step, graph->ports["name"].text);
            };
            if (graph->is_loaded() &&
                std::none_of(steps.items.begin() + first, steps.items.end(), needs))
                graph->release();
        }
    }
};

}  // namespace patcher::detail

#endif
