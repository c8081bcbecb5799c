// Finds the files that a manifest names, and refuses any that the export did not write.
#ifndef PATCHER_FILES_H
#define PATCHER_FILES_H

#include <map>
#include <memory>
#include <vector>

#include "datareader.h"
#include "digest.h"
#include "net.h"
#include "node.h"
#include "status.h"
#include "widening.h"

namespace patcher {

// A file in memory, such as an Android asset. Weights are aligned to 4, and outlive the model.
struct Bytes {
    const void* data = nullptr;
    size_t size = 0;
};

using Assets = std::map<std::string, Bytes>;  // by the names that the export gave the files

namespace detail {

struct Closer {
    void operator()(FILE* file) const { std::fclose(file); }
};

using File = std::unique_ptr<FILE, Closer>;

inline bool read_file(const std::string& path, std::string& content) {
    const File file(std::fopen(path.c_str(), "rb"));
    char buffer[4096];
    content.clear();
    while (const size_t count = file ? std::fread(buffer, 1, sizeof buffer, file.get()) : 0)
        content.append(buffer, count);
    return file && !std::ferror(file.get());
}

using Parts = std::map<int64_t, std::vector<unsigned char>>;  // of a file, by their offsets

// Hands a file to ncnn. On the way it takes the digest, and fills the parts that are to be kept.
class CheckingReader : public ncnn::DataReader {
public:
    mutable Digest digest;

    CheckingReader(FILE* source, Parts& parts) : file(source), kept(parts) {}

    size_t read(void* buffer, size_t size) const override {
        constexpr size_t most = 1 << 17;  // so that it is still in the cache for the digest
        auto bytes = static_cast<unsigned char*>(buffer);
        size_t count = 0;
        while (const size_t piece =
                   std::fread(bytes + count, 1, (std::min)(size - count, most), file)) {
            digest.add(bytes + count, piece);
            count += piece;
        }
        for (auto& [start, part] : kept) {
            const int64_t first = (std::max)(start, offset);
            const int64_t end = (std::min)(start + int64_t(part.size()), offset + int64_t(count));
            if (first < end)
                std::memcpy(&part[first - start], bytes + (first - offset), end - first);
        }
        offset += count;
        return count;
    }

private:
    FILE* file;
    Parts& kept;
    mutable int64_t offset = 0;
};

// A folder, or else memory.
struct Files {
    const Node* digests = nullptr;
    std::string folder;
    Assets assets;

    std::string path_of(const std::string& name) const {
        return folder.empty() ? name : folder + "/" + name;
    }

    bool read(const std::string& name, bool is_text, std::string& content, Status& status) const {
        const Bytes given = bytes_of(name);
        if (given.data) content.assign(static_cast<const char*>(given.data), given.size);
        else if (!assets.empty() || !read_file(path_of(name), content)) return lacks(name, status);
        // Git and editors may change a text's line endings, or put a byte order mark before it.
        if (is_text && !content.compare(0, 3, "\xEF\xBB\xBF")) content.erase(0, 3);
        if (is_text)
            content.erase(std::remove(content.begin(), content.end(), '\r'), content.end());
        return matches(name, Digest().add(content.data(), content.size()), status);
    }

    // In memory the parts are not copied, so `parts` stays as it is.
    bool load_weights(const std::string& name, const Node& widened, ncnn::Net& net, Parts& parts,
                      Status& status) const {
        if (const Bytes given = bytes_of(name); given.data) {
            if (reinterpret_cast<uintptr_t>(given.data) % 4)
                return status.fail(name + " must be aligned to 4 bytes");
            return matches(name, Digest().add(given.data, given.size), status) &&
                   (load_from_memory(given, widened, net) ||
                    status.fail("ncnn could not load " + name));
        }
        const File file(assets.empty() ? std::fopen(path_of(name).c_str(), "rb") : nullptr);
        if (!file) return lacks(name, status);
        const CheckingReader reader(file.get(), parts);
        const int failure = net.load_model(WideningReader(reader, widened));
        for (char rest[4096]; reader.read(rest, sizeof rest);) {
        }
        return matches(name, reader.digest, status) &&
               (!failure || status.fail("ncnn could not load " + name));
    }

    Bytes bytes_of(const std::string& name) const {
        const auto found = assets.find(name);
        return found == assets.end() ? Bytes() : found->second;
    }

private:
    static bool load_from_memory(Bytes given, const Node& widened, ncnn::Net& net) {
        auto next = static_cast<const unsigned char*>(given.data);
        if (!widened.is_set()) return net.load_model(next) == given.size;
        const ncnn::DataReaderFromMemory memory(next);
        const WideningReader reader(memory, widened);
        return !net.load_model(reader) && reader.offset == given.size;
    }

    bool lacks(const std::string& name, Status& status) const {
        return status.fail(assets.empty() ? "cannot read " + path_of(name)
                                          : name + " was not given");
    }

    bool matches(const std::string& name, Digest& found, Status& status) const {
        return found.text() == (*digests)[name].text ||
               status.fail(name + " is cut off, damaged, or from another export than its manifest");
    }
};

}  // namespace detail
}  // namespace patcher

#endif
