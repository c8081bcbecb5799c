// The formulas of a manifest, which are Python's arithmetic.
#ifndef PATCHER_FORMULA_H
#define PATCHER_FORMULA_H

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace patcher::detail {

using Numbers = std::vector<std::pair<std::string_view, double>>;  // by name

inline const double* number_named(const Numbers& numbers, std::string_view name) {
    for (const auto& [key, number] : numbers)
        if (key == name) return &number;
    return nullptr;
}

// It works the value out as it reads, with a function for each level of precedence.
class Formula {
public:
    // Nothing if the text is no formula of these numbers, or divides by zero.
    static std::optional<double> value_of(std::string_view text, const Numbers& numbers) {
        Formula formula(text, numbers);
        const double value = formula.either();
        return formula.is_valid && formula.rest.empty() ? std::optional(value) : std::nullopt;
    }

private:
    std::string_view rest;
    const Numbers& numbers;
    bool is_valid = true;

    Formula(std::string_view text, const Numbers& given) : rest(text), numbers(given) {}

    bool takes(std::string_view word) {
        while (!rest.empty() && rest[0] == ' ') rest.remove_prefix(1);
        if (rest.substr(0, word.size()) != word) return false;
        rest.remove_prefix(word.size());
        return true;
    }

    bool is_at(char least, char most) const {
        return !rest.empty() && least <= rest[0] && rest[0] <= most;
    }

    double either() {
        double value = both();
        while (takes("or ")) value = (both() != 0) | (value != 0);
        return value;
    }

    double both() {
        double value = comparison();
        while (takes("and ")) value = (comparison() != 0) & (value != 0);
        return value;
    }

    double comparison() {
        if (takes("not ")) return comparison() == 0;
        const double left = sum();
        if (takes("==")) return left == sum();
        if (takes("!=")) return left != sum();
        if (takes("<=")) return left <= sum();
        if (takes(">=")) return left >= sum();
        if (takes("<")) return left < sum();
        return takes(">") ? left > sum() : left;
    }

    double sum() {
        for (double value = product();;) {
            if (takes("+")) value += product();
            else if (takes("-")) value -= product();
            else return value;
        }
    }

    double product() {
        for (double value = power();;) {
            if (takes("*")) {
                value *= power();
            } else if (takes("//")) {
                value = std::floor(value / divisor());
            } else if (takes("/")) {
                value /= divisor();
            } else if (takes("%")) {
                const double by = divisor();
                value -= by * std::floor(value / by);
            } else {
                return value;
            }
        }
    }

    double divisor() {
        const double value = power();
        is_valid &= value != 0;
        return value != 0 ? value : 1;
    }

    double power() {
        if (takes("-")) return -power();
        const double base = atom();
        return takes("**") ? std::pow(base, power()) : base;
    }

    double atom() {
        if (takes("(")) return closed(either());
        if (is_at('0', '9')) return literal();
        const std::string_view name = rest.substr(0, rest.find_first_of(" ()+-*/%<>=!,"));
        rest.remove_prefix(name.size());
        if (!name.empty() && takes("(")) return closed(call(name));
        if (name == "True" || name == "False") return name == "True";
        const double* number = number_named(numbers, name);
        is_valid &= number != nullptr;
        return number ? *number : 0;
    }

    double closed(double value) {
        is_valid &= takes(")");
        return value;
    }

    // `strtod` would follow the program's locale.
    double literal() {
        double digits = 0, exponent = 0;
        for (bool is_fraction = false; is_at('0', '9') || is_at('.', '.'); rest.remove_prefix(1)) {
            if (rest[0] == '.') is_fraction = true;
            else digits = 10 * digits + (rest[0] - '0'), exponent -= is_fraction;
        }
        if (takes("e-")) exponent -= literal();
        else if (takes("e+") || takes("e")) exponent += literal();
        return exponent < 0 ? digits / std::pow(10, -exponent) : digits * std::pow(10, exponent);
    }

    double call(std::string_view name) {
        double value = either();
        if (name == "max" || name == "min") {
            while (takes(","))
                value = name == "max" ? (std::max)(value, either()) : (std::min)(value, either());
            return value;
        }
        if (name == "abs") return std::fabs(value);
        if (name == "round") return std::nearbyint(value);
        if (name == "math.ceil") return std::ceil(value);
        if (name == "math.floor") return std::floor(value);
        if (name == "math.sqrt") return std::sqrt(value);
        if (name == "math.trunc") return std::trunc(value);
        is_valid &= name == "float";
        return value;
    }
};

}  // namespace patcher::detail

#endif
