// A prompt's ids, with the pictures and sounds that some of them stand for, as prompts.py has it.
#ifndef PATCHER_PROMPT_H
#define PATCHER_PROMPT_H

#include <atomic>

#include "status.h"
#include "value.h"

namespace patcher::detail {

// What the model makes of a picture, a tile of one, or a sound.
struct Attachment {
    int token;  // which stands in the prompt once for each row
    Value features;
    int columns;          // if its tokens form a grid
    int key = new_key();  // which no id and no other one has

    static int new_key() {
        static std::atomic<int> last{0};
        return --last;
    }
};

struct Prompt {
    Ids ids, keys;  // two texts with the same keys have the same cache
    std::map<int, Floats> rows;
    std::vector<Ids> steps;  // for each axis, from each position to the next

    explicit Prompt(const Ids& given = {}, const Node& axes = {})
        : ids(given),
          keys(given),
          steps((std::max)(axes.items.size(), size_t(1)), Ids(given.size(), 1)) {}

    bool attach(const std::vector<Attachment>& attachments, const Node& axes, Status& status) {
        const char* problem =
            "the prompt does not have a picture's or a sound's token once for each of its rows";
        for (const Attachment& each : attachments) {
            const int count = each.features.shape[0], width = each.features.shape[1],
                      columns = each.columns;
            for (int row = 0, place = 0; row < count; row++) {
                place = int(std::find(keys.begin() + place, keys.end(), each.token) - keys.begin());
                if (place == int(keys.size())) return status.fail(problem);
                const float* first = &each.features.values()[size_t(row) * width];
                keys[place] = each.key, rows[place].assign(first, first + width);
                for (size_t axis = 0; columns && axis < axes.items.size(); axis++) {
                    const std::string& kind = axes.items[axis].text;
                    const auto at = [&](int n) {
                        return n == count            ? (std::max)(count / columns, columns)
                               : kind == "by_row"    ? n / columns
                               : kind == "by_column" ? n % columns
                                                     : 0;
                    };
                    if (kind != "in_turn") steps[axis][place] = at(row + 1) - at(row);
                }
            }
        }
        const auto is_left = [&](const Attachment& each) {
            return std::count(keys.begin(), keys.end(), each.token);
        };
        return std::none_of(attachments.begin(), attachments.end(), is_left) ||
               status.fail(problem);
    }

    // Along each axis. They go on past the prompt's end.
    Value positions(int start, int end) const {
        Floats found;
        for (const Ids& axis : steps)
            for (int place = 0, position = 0; place < end;
                 position += size_t(place) < axis.size() ? axis[place] : 1, place++)
                if (place >= start) found.push_back(float(position));
        return Value({int(steps.size()), end - start}, std::move(found));
    }
};

}  // namespace patcher::detail

#endif
