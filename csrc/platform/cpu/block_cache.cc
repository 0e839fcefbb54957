#include "platform/cpu/block_cache.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <unordered_map>

namespace tpu::platform {
namespace {

constexpr size_t kPage = 4096, kHugePage = 2 << 20, kSmallestBlock = 256 << 10;
constexpr size_t kMostSpareBytes = size_t{512} << 20;
// How far the cache may raise the peak of the process.
constexpr size_t kMostAbovePeak = size_t{256} << 20;

class BlockCache {
 public:
  static BlockCache& get() {
    static auto& cache = *new BlockCache;
    return cache;
  }

  // Null if there is no memory.
  void* take(size_t bytes) {
    // Eight sizes to each doubling. Pages that are never touched cost nothing.
    const size_t step = std::min(std::bit_floor(bytes) / 8, 8 * kHugePage);
    bytes = (bytes + step - 1) / step * step;
    const std::scoped_lock lock(mutex_);
    void* block = nullptr;
    if (const auto found = by_size_.find(bytes); found != by_size_.end()) {
      block = forget(found);
    } else {
      peak_ = std::max(peak_, used_bytes_ + bytes);
      trim(peak_ + kMostAbovePeak - used_bytes_ - bytes);
      block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (block == MAP_FAILED) return nullptr;
      if (bytes >= kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
    }
    used_[block] = bytes;
    used_bytes_ += bytes;
    return block;
  }

  // False if the block is not one of ours.
  bool give(void* block) {
    const std::scoped_lock lock(mutex_);
    const auto entry = used_.extract(block);
    if (!entry) return false;
    const size_t bytes = entry.mapped();
    used_bytes_ -= bytes;
    // The newest of a size comes first, as it is the likeliest to be in the CPU's caches.
    spare_.push_back(
        {block, by_size_.emplace_hint(by_size_.lower_bound(bytes), bytes, spare_.end())});
    spare_.back().entry->second = std::prev(spare_.end());
    spare_bytes_ += bytes;
    trim(kMostSpareBytes);
    return true;
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    trim(0);
    peak_ = used_bytes_;
  }

 private:
  struct Spare;
  using BySize = std::multimap<size_t, std::list<Spare>::iterator>;
  struct Spare {
    void* block;
    BySize::iterator entry;
  };

  void* forget(BySize::iterator entry) {
    void* block = entry->second->block;
    spare_bytes_ -= entry->first;
    spare_.erase(entry->second);
    by_size_.erase(entry);
    return block;
  }

  void trim(size_t most_bytes) {
    while (spare_bytes_ > most_bytes) {
      const size_t bytes = spare_.front().entry->first;
      munmap(forget(spare_.front().entry), bytes);
    }
  }

  std::mutex mutex_;
  std::unordered_map<void*, size_t> used_;
  std::list<Spare> spare_;  // Oldest first.
  BySize by_size_;
  size_t used_bytes_ = 0, spare_bytes_ = 0, peak_ = 0;
};

int allocate(void** block, size_t alignment, size_t bytes) noexcept {
  constexpr size_t kAbsurd = size_t{1} << 60;
  if (bytes < kSmallestBlock || bytes > kAbsurd || alignment > kPage)
    return posix_memalign(block, alignment, bytes);
  *block = BlockCache::get().take(bytes);
  return *block == nullptr ? ENOMEM : 0;
}

void deallocate(void* block) noexcept {
  const bool may_be_ours = block != nullptr && reinterpret_cast<uintptr_t>(block) % kPage == 0;
  if (!may_be_ours || !BlockCache::get().give(block)) std::free(block);
}

// Rewrites the library's entries for a function in its table of imports. False unless it did.
bool redirect(const link_map& library, std::string_view function, void* replacement) {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  std::map<int64_t, uintptr_t> dynamic;
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry)
    dynamic[entry->d_tag] = entry->d_un.d_ptr;
  // Only some loaders turn these offsets into addresses.
  const auto address = [&](int64_t tag) {
    return dynamic[tag] < library.l_addr ? dynamic[tag] + library.l_addr : dynamic[tag];
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  bool found = false;
  for (const auto& [table, bytes] :
       {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const auto* first = reinterpret_cast<const ElfW(Rela)*>(address(table));
    for (const ElfW(Rela) & entry : std::span(first, dynamic[bytes] / sizeof *first)) {
      const size_t symbol = ELF64_R_SYM(entry.r_info);
      if (symbol == 0 || function != names + symbols[symbol].st_name) continue;
      const uintptr_t place = library.l_addr + entry.r_offset;
      if (mprotect(reinterpret_cast<void*>(place / page * page), page, PROT_READ | PROT_WRITE) != 0)
        return false;
      *reinterpret_cast<void**>(place) = replacement;
      found = true;
    }
  }
  // NOLINTEND(performance-no-int-to-ptr)
  return found;
}

}  // namespace

void cache_large_blocks_of(const std::string& plugin) {
  void* handle = dlopen(plugin.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const link_map* library = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&library)) != 0)
    return;
  if (redirect(*library, "free", reinterpret_cast<void*>(deallocate)))
    redirect(*library, "posix_memalign", reinterpret_cast<void*>(allocate));
}

void release_cached_blocks() { BlockCache::get().release(); }

}  // namespace tpu::platform
