#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "support/error.h"
#include "support/hash.h"

namespace tpu::host {

// Checksummed files in a directory that several threads and processes may share. Nothing here
// throws: the worst outcome of any fault is a miss.
class DiskCache {
 public:
  // `fingerprint` is mixed into every key. Without a directory, nothing is kept.
  DiskCache(std::optional<std::filesystem::path> directory, int64_t most_bytes, Hash fingerprint,
            std::function<void(std::string)> warn);

  bool enabled() const { return directory_.has_value(); }
  std::optional<std::string> read(const Hash& key) const;
  void write(const Hash& key, std::string_view contents);

  // Tells the other processes, for as long as the result lives, that this one is making an entry.
  // Null if another has said so first. The system lets go of the claims of a process that dies.
  std::shared_ptr<void> try_claim(const Hash& key) const;

 private:
  std::string name_of(const Hash& key) const;
  void warn_once(const std::string& problem);
  void evict(const std::filesystem::path& directory);

  std::optional<std::filesystem::path> directory_;
  int64_t most_bytes_;
  Hash fingerprint_;
  // What may still be written before the directory has to be measured again.
  std::atomic<int64_t> room_{0};
  std::function<void(std::string)> warn_;
  std::atomic<bool> warned_{false};
};

// Entries are lists of 64-bit numbers, each preceded by its length, and then any bytes.
class EntryWriter {
 public:
  void list(std::span<const int64_t> numbers);
  std::string finish(std::string_view rest = "") const { return bytes_ + std::string(rest); }

 private:
  std::string bytes_;
};

class EntryReader {
 public:
  explicit EntryReader(std::string_view bytes) : bytes_(bytes) {}
  // Throws if the entry is too short.
  std::vector<int64_t> list();
  std::string_view rest() const { return bytes_; }

 private:
  std::string_view bytes_;
};

}  // namespace tpu::host
