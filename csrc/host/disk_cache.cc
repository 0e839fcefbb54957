#include "host/disk_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <utility>

namespace tpu::host {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".tpuprogram";
constexpr size_t kChecksumSize = 32;

// It covers the name too, so that an entry cannot stand in for another.
std::string checksum(std::string_view name, std::string_view contents) {
  return Hash().add(name).add(contents).hex();
}

// Entries are executable code, so only the user may be able to write them.
std::optional<std::string> prepare(const fs::path& directory) {
  std::error_code error;
  if (fs::create_directories(directory, error))
    fs::permissions(directory, fs::perms::owner_all, error);
  struct stat status{};
  if (error || stat(directory.c_str(), &status) != 0)
    return "cannot be created: " + error.message();
  if (status.st_uid != geteuid()) return "belongs to another user";
  if ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    return "can be written by others (chmod go-w it)";
  return std::nullopt;
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

}  // namespace

DiskCache::DiskCache(std::optional<fs::path> directory, int64_t most_bytes, Hash fingerprint,
                     std::function<void(std::string)> warn)
    : directory_(std::move(directory)),
      most_bytes_(most_bytes),
      fingerprint_(fingerprint),
      warn_(std::move(warn)) {
  if (!directory_) return;
  if (const auto problem = prepare(*directory_)) {
    warn_once(str(directory_->string(), " ", *problem));
    directory_.reset();
  }
}

void DiskCache::warn_once(const std::string& problem) {
  if (warned_.exchange(true)) return;
  warn_(str("compiled programs are not being saved, because ", problem,
            ". Set TORCH_TPU_CACHE_DIR to another directory, or to off"));
}

std::string DiskCache::name_of(const Hash& key) const {
  return str(Hash(fingerprint_).add(key).hex(), kSuffix);
}

std::optional<std::string> DiskCache::read(const Hash& key) const {
  if (!directory_) return std::nullopt;
  const std::string name = name_of(key);
  const fs::path path = *directory_ / name;
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  if (error || size < static_cast<int64_t>(kChecksumSize) || size > most_bytes_)
    return std::nullopt;

  std::string recorded(kChecksumSize, '\0');
  std::string contents(size - kChecksumSize, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(recorded.data(), std::ssize(recorded)).read(contents.data(), std::ssize(contents));
  if (!file || recorded != checksum(name, contents)) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // Eviction goes by the time of last use.
  return contents;
}

void DiskCache::write(const Hash& key, std::string_view contents) {
  if (!directory_) return;
  const std::string name = name_of(key);
  const fs::path path = *directory_ / name;
  // Readers see an entry whole or not at all.
  std::string temporary = path.string() + ".XXXXXX";
  const int file = mkostemp(temporary.data(), O_CLOEXEC);
  bool saved = file >= 0 && write_all(file, checksum(name, contents)) && write_all(file, contents);
  saved = file >= 0 && close(file) == 0 && saved && rename(temporary.c_str(), path.c_str()) == 0;
  if (!saved) {
    warn_once(str("writing to ", directory_->string(), " failed: ", std::strerror(errno)));
    if (file >= 0) unlink(temporary.c_str());
  }
  room_ -= std::ssize(contents) + static_cast<int64_t>(kChecksumSize);
  if (room_ < 0) evict(*directory_);
}

std::shared_ptr<void> DiskCache::try_claim(const Hash& key) const {
  struct Claim {
    std::string path;
    int file;

    ~Claim() {
      if (file < 0) return;
      unlink(path.c_str());
      // A forked child may have the file open too, so closing it would not be enough.
      flock(file, LOCK_UN);
      close(file);
    }
  };
  const std::string path = directory_ ? str((*directory_ / name_of(key)).string(), ".lock") : "";
  // Where it cannot be locked, each process works for itself.
  const int file = directory_ ? open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (file >= 0 && flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(file);
    return nullptr;
  }
  return std::shared_ptr<Claim>(new Claim{path, file});
}

void DiskCache::evict(const fs::path& directory) {
  struct Entry {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
    // The directory may hold the user's own files. Leftovers of killed writers do count.
    if (it->path().filename().string().find(kSuffix) != kChecksumSize) continue;
    std::error_code gone;
    const auto bytes = static_cast<int64_t>(it->file_size(gone));
    if (gone) continue;
    entries.push_back({it->last_write_time(gone), bytes, it->path()});
    total += bytes;
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= most_bytes_) break;
    fs::remove(entry.path, error);
    total -= entry.bytes;
  }
  // Other processes write too, so look again long before the room is gone.
  room_ = (most_bytes_ - total) / 16;
}

void EntryWriter::list(std::span<const int64_t> numbers) {
  const int64_t count = std::ssize(numbers);
  bytes_.append(reinterpret_cast<const char*>(&count), sizeof count);
  bytes_.append(reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes());
}

std::vector<int64_t> EntryReader::list() {
  uint64_t count = 0;
  TPU_REQUIRE(bytes_.size() >= sizeof count, "a cache entry ends early");
  std::memcpy(&count, bytes_.data(), sizeof count);
  bytes_.remove_prefix(sizeof count);
  TPU_REQUIRE(count <= bytes_.size() / sizeof(int64_t), "a cache entry ends early");
  std::vector<int64_t> numbers(count);
  std::copy_n(bytes_.data(), count * sizeof(int64_t), reinterpret_cast<char*>(numbers.data()));
  bytes_.remove_prefix(count * sizeof(int64_t));
  return numbers;
}

}  // namespace tpu::host
