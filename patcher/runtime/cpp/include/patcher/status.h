// How a call fails without an exception.
#ifndef PATCHER_STATUS_H
#define PATCHER_STATUS_H

#include <string>
#include <utility>

namespace patcher::detail {

// Each function that returns false has left its reason here.
struct Status {
    std::string reason;
    bool is_unmet = false;  // then another path of the schedule may serve

    bool fail(std::string why) {
        reason = std::move(why), is_unmet = false;
        return false;
    }

    bool unmet(const std::string& claim) {
        fail("the files assume that " + claim + "\nThese inputs break that.");
        is_unmet = true;
        return false;
    }
};

}  // namespace patcher::detail

#endif
