// Runs text.js in QuickJS, which has no access to files, to the network or to the program.
#include <patcher/script.h>

#include <chrono>

#include "quickjs.h"

namespace patcher::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr unsigned char source[] = {
#include "script.inc"
    0};
constexpr size_t most_memory = size_t(1) << 30;
constexpr std::chrono::minutes most_time(2);  // for one request, so that no template runs for ever

JSValue value_of(JSContext* js, const Node& node) {
    if (node.kind == Node::Null) return JS_NULL;
    if (node.kind == Node::Number) return JS_NewNumber(js, node.number);
    if (node.kind == Node::Text) return JS_NewStringLen(js, node.text.data(), node.text.size());
    const JSValue whole = node.kind == Node::Map ? JS_NewObject(js) : JS_NewArray(js);
    uint32_t place = 0;
    for (const Node& item : node.items) {
        if (node.kind == Node::Map)
            JS_SetPropertyStr(js, whole, item.key.c_str(), value_of(js, item));
        else JS_SetPropertyUint32(js, whole, place++, value_of(js, item));
    }
    return whole;
}

// It frees the value.
Node node_of(JSContext* js, JSValue value) {
    Node node;
    JSPropertyEnum* keys = nullptr;
    uint32_t count = 0;
    size_t size = 0;
    if (JS_IsNumber(value)) {
        node.kind = Node::Number;
        JS_ToFloat64(js, &node.number, value);
    } else if (const char* text =
                   JS_IsString(value) ? JS_ToCStringLen(js, &size, value) : nullptr) {
        node.kind = Node::Text;
        node.text.assign(text, size);
        JS_FreeCString(js, text);
    } else if (JS_IsObject(value) &&
               !JS_GetOwnPropertyNames(js, &keys, &count, value,
                                       JS_GPN_STRING_MASK | JS_GPN_ENUM_ONLY)) {
        node.kind = JS_IsArray(value) ? Node::List : Node::Map;
        for (uint32_t i = 0; i < count; i++)
            node.items.emplace_back(node_of(js, JS_GetProperty(js, value, keys[i].atom))).key =
                node_of(js, JS_AtomToString(js, keys[i].atom)).text;
        JS_FreePropertyEnum(js, keys, count);
    }
    JS_FreeValue(js, value);
    return node;
}

class QuickJs : public Script {
public:
    QuickJs() : runtime(JS_NewRuntime()), js(JS_NewContext(runtime)) {
        JS_SetMemoryLimit(runtime, most_memory);
        JS_SetInterruptHandler(
            runtime,
            [](JSRuntime*, void* end) {
                return int(Clock::now() > *static_cast<Clock::time_point*>(end));
            },
            &deadline);
        jobs = JS_Eval(js, reinterpret_cast<const char*>(source), sizeof source - 1, "text.js",
                       JS_EVAL_TYPE_GLOBAL);
    }

    ~QuickJs() override {
        JS_FreeValue(js, jobs);
        JS_FreeContext(js);
        JS_FreeRuntime(runtime);
    }

    bool ask(const Node& request, Node& answer, Status& status) override {
        JS_UpdateStackTop(runtime);  // this may be another thread than the last call's
        deadline = Clock::now() + most_time;
        JSValue given = value_of(js, request);
        const JSValue made =
            JS_IsException(jobs) ? jobs : JS_Call(js, jobs, JS_UNDEFINED, 1, &given);
        JS_FreeValue(js, given);
        if (!JS_IsException(made)) return answer = node_of(js, made), true;
        const JSValue error = JS_GetException(js);
        const Node message =
            JS_IsObject(error) ? node_of(js, JS_GetPropertyStr(js, error, "message")) : Node();
        JS_FreeValue(js, error);
        return status.fail(message.is_set() ? message.text : "the tokenizer ran out of memory");
    }

private:
    JSRuntime* runtime;
    JSContext* js;
    JSValue jobs;
    Clock::time_point deadline = Clock::now() + most_time;
};

}  // namespace

std::unique_ptr<Script> new_script() { return std::make_unique<QuickJs>(); }

}  // namespace patcher::detail
