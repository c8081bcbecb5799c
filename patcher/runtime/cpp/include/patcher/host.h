// The functions that a schedule may run between graphs, as host.py has them.
#ifndef PATCHER_HOST_H
#define PATCHER_HOST_H

#include "formula.h"
#include "indexing.h"
#include "ordering.h"
#include "status.h"

namespace patcher::detail {

// One call. A function that returns false without a reason has been given values that do not fit.
class Host {
public:
    std::vector<Value> given, made;

    explicit Host(Status& shared) : status(shared) {}

    bool run(const std::string& name) {
        static const std::pair<const char*, bool (Host::*)()> functions[] = {
            {"same", &Host::same},       {"formula", &Host::formula},
            {"require", &Host::require}, {"size", &Host::size},
            {"length", &Host::length},   {"count", &Host::count},
            {"read", &Host::read},       {"full", &Host::full},
            {"take", &Host::take},       {"put", &Host::put},
            {"index", &Host::index},     {"scatter", &Host::scatter},
            {"concat", &Host::concat},   {"stack", &Host::stack},
            {"repeat", &Host::repeat},   {"pairs", &Host::pairs},
            {"complex", &Host::complex}, {"nonzero", &Host::nonzero},
            {"sort", &Host::sort},       {"search", &Host::search},
            {"unique", &Host::unique},   {"histogram", &Host::histogram},
            {"nms", &Host::nms},
        };
        for (const auto& [key, function] : functions)
            if (name == key)
                return (this->*function)() ||
                       (is_explained ? false
                                     : status.fail("these inputs fail at a step `" + name + "`"));
        return status.fail("this runtime has no function `" + name +
                           "`; use the one that the export wrote");
    }

    // Of those from `first` on, without the last.
    Shape shape_from(size_t first) const {
        Shape shape;
        for (size_t i = first; i + 1 < given.size(); i++)
            shape.push_back((std::max)(given[i].whole(), 0));
        return shape;
    }

private:
    Status& status;
    bool is_explained = false;

    bool gives(Value value) { return made.push_back(std::move(value)), true; }
    bool gives(const Ids& ids) {
        return gives(Value({int(ids.size())}, Floats(ids.begin(), ids.end())));
    }

    static Value as_dtype(Value x, const std::string& dtype) {
        x.is_bool = dtype == "bool";
        if (x.is_bool || dtype.find("int") != std::string::npos)
            for (float& value : x.writable()) value = x.is_bool ? value != 0 : std::trunc(value);
        return x;
    }

    bool same() { return made = given, true; }

    bool formula() {
        Numbers numbers;
        for (size_t i = 0; i + 1 < given.size() && i < 26; i++)
            numbers.emplace_back(std::string_view(&"abcdefghijklmnopqrstuvwxyz"[i], 1),
                                 given[i].scalar());
        const auto value = Formula::value_of(given.back().text, numbers);
        return value && gives(*value);
    }

    bool require() {
        const std::string claim = given.back().text;
        given.pop_back();
        if (!formula()) return false;
        is_explained = true;
        const bool holds = made[0].number != 0;
        made.clear();
        return holds || status.unmet(claim);
    }

    bool size() { return gives(given[0].shape[axis_in(given[0].rank(), given[1])]); }
    bool length() { return gives(slice_of(given[0].whole(), &given[1], given.size() - 1).size()); }

    bool count() {
        const Floats& values = given[0].values();
        return gives(values.size() - std::count(values.begin(), values.end(), 0.f));
    }

    bool read() { return made.assign(given[0].values().begin(), given[0].values().end()), true; }

    bool full() {
        const Shape shape = shape_from(1);
        return gives(as_dtype(Value(shape, Floats(elements_in(shape), float(given[0].scalar()))),
                              given.back().text));
    }

    // An axis, and then one index or the bounds of a slice.
    std::optional<Picks> place_at(size_t first, size_t end) const {
        const Shape& shape = given[0].shape;
        const int axis = axis_in(given[0].rank(), given[first]), index = given[first + 1].whole();
        if (end - first > 2)
            return along(shape, axis, slice_of(shape[axis], &given[first + 1], end - first - 1));
        if (index < -shape[axis] || index >= shape[axis]) return std::nullopt;
        return along(shape, axis, {index < 0 ? index + shape[axis] : index}, false);
    }

    bool written(const std::optional<Picks>& picks, bool adds, bool is_spent) {
        const auto values = picks ? broadcast(given[1], picks->shape) : std::nullopt;
        if (!values) return false;
        float* cells = given[0].writable(is_spent).data();
        const float* next = values->data();
        for (size_t start : picks->starts)
            for (size_t i = start; i < start + picks->run; i++)
                cells[i] = adds ? cells[i] + *next++ : *next++;
        return gives(given[0]);
    }

    bool taken(const std::optional<Picks>& picks) { return picks && gives(picks->from(given[0])); }
    bool take() { return taken(place_at(1, given.size())); }
    bool put() { return written(place_at(2, given.size() - 1), false, given.back().number); }
    bool index() { return taken(picked(given[0].shape, given.data() + 1, given.size() - 1)); }
    bool scatter() {
        return written(picked(given[0].shape, given.data() + 3, given.size() - 3), given[2].number,
                       false);
    }

    static void flatten(const Value& part, std::vector<Value>& parts) {
        if (part.kind != Value::Kind::List) parts.push_back(part);
        for (const Value& item : part.items) flatten(item, parts);
    }

    bool concat() { return joined(false); }
    bool stack() { return joined(true); }

    bool joined(bool has_new_axis) {
        std::vector<Value> all, parts;
        for (size_t i = 1; i + 1 < given.size(); i++) flatten(given[i], all);
        for (const Value& part : all)  // as in PyTorch, an empty vector goes with any shape
            if (has_new_axis || part.shape != Shape{0}) parts.push_back(part);
        if (parts.empty()) return !all.empty() && gives(all[0]);
        const int axis = axis_in(parts[0].rank() + has_new_axis, given[0]);
        Shape shape;
        for (Value& part : parts) {
            part = part.like(part.shape, part.values());
            if (part.rank() + has_new_axis <= axis) return false;
            if (has_new_axis) part.shape.insert(part.shape.begin() + axis, 1);
            Shape own = part.shape;
            const int before = shape.empty() ? 0 : shape[axis];
            if (own[axis] = before; !shape.empty() && own != shape) return false;
            shape = own, shape[axis] += part.shape[axis];
        }
        Floats values;
        for (size_t outer = 0; outer < elements_in(shape, 0, axis); outer++) {
            for (const Value& part : parts) {
                const size_t run = elements_in(part.shape, axis);
                values.insert(values.end(), part.values().begin() + outer * run,
                              part.values().begin() + (outer + 1) * run);
            }
        }
        return gives(as_dtype(parts[0].like(shape, std::move(values)), given.back().text));
    }

    bool repeat() {
        Value x = given[0].like(given[0].shape, given[0].values());
        if (!given[2].is_set() || x.shape.empty()) x.shape = {int(x.values().size())};
        const int axis = axis_in(x.rank(), given[2]);
        const auto times = broadcast(given[1], {x.shape[axis]});
        Ids places;
        for (int place = 0; place < x.shape[axis]; place++) {
            if (!times || !((*times)[place] >= 0)) return false;
            places.insert(places.end(), size_t((*times)[place]), place);
        }
        return gives(along(x.shape, axis, places).from(x));
    }

    bool pairs() { return given[0].is_complex = false, gives(given[0]); }
    bool complex() { return given[0].is_complex = true, gives(given[0]); }

    bool nonzero() {
        const std::vector<Floats> columns = nonzero_in(given[0]);
        const size_t count = columns.empty() ? given[0].scalar() != 0 : columns[0].size();
        Floats rows;
        for (size_t row = 0; row < count; row++)
            for (const Floats& column : columns) rows.push_back(column[row]);
        return gives(Value({int(count), int(columns.size())}, std::move(rows)));
    }

    bool sort() {
        const Value& x = given[0];
        const int axis = axis_in(x.rank(), given[1]), size = x.shape[axis];
        Shape shape = x.shape;
        const int count = shape[axis] = given[3].is_set() ? given[3].whole() : size;
        if (count > size || count < 0) return false;
        const size_t inner = elements_in(shape, axis + 1);
        Floats values(elements_in(shape)), places(values);
        for (size_t line = 0; count && line < values.size() / count; line++) {
            const float* first = &x.values()[line / inner * size * inner + line % inner];
            size_t at = line / inner * count * inner + line % inner;
            for (int place : order_of(first, size, count, given[2].number, inner))
                values[at] = first[place * inner], places[at] = float(place), at += inner;
        }
        return gives(x.like(shape, std::move(values))) && gives(Value(shape, std::move(places)));
    }

    bool search() {
        const Floats& edges = given[0].values();
        Floats found;
        for (float x : given[1].values())
            found.push_back(
                float((given[2].number ? std::upper_bound(edges.begin(), edges.end(), x)
                                       : std::lower_bound(edges.begin(), edges.end(), x)) -
                      edges.begin()));
        return gives(Value(given[1].shape, std::move(found)));
    }

    // The distinct values, each element's place among them, and how often each occurs.
    bool unique() {
        const Floats& x = given[0].values();
        Ids order(x.size()), counts;
        std::iota(order.begin(), order.end(), 0);
        Floats values, places(x.size());
        for (int at : given[1].number ? order_of(x.data(), x.size(), x.size(), false) : order) {
            if (values.empty() || values.back() != x[at])
                values.push_back(x[at]), counts.push_back(0);
            places[at] = float(values.size() - 1), counts.back()++;
        }
        return gives(given[0].like({int(values.size())}, values)) &&
               gives(Value(given[0].shape, places)) && gives(counts);
    }

    bool histogram() {
        std::vector<double> sums(given[2].whole());
        for (size_t i = 0; i < given[0].values().size(); i++) {
            const float bin = given[0].values()[i];
            if (!(bin >= 0 && bin < 1 << 24)) return false;
            sums.resize((std::max)(sums.size(), size_t(bin) + 1));
            sums[size_t(bin)] += given[1].is_set() ? given[1].values()[i] : 1;
        }
        return gives(Value({int(sums.size())}, Floats(sums.begin(), sums.end())));
    }

    bool nms() {
        const Floats &boxes = given[0].values(), &scores = given[1].values();
        const auto overlap = [&](int better, int other) {
            const float *a = &boxes[4 * better], *b = &boxes[4 * other], shared = shared_area(a, b);
            const float whole =
                (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared;
            return shared > 0 && shared / whole > float(given[2].number);
        };
        return gives(
            survivors(order_of(scores.data(), scores.size(), scores.size(), true), overlap));
    }
};

}  // namespace patcher::detail

#endif
