#include "ir/node_memory.h"

#include <mutex>
#include <new>
#include <vector>

#include "ir/node.h"

namespace tpu::ir {

#ifdef __SANITIZE_ADDRESS__

void* take_node_memory() { return ::operator new(sizeof(Node)); }
void give_node_memory(void* memory) noexcept { ::operator delete(memory); }

#else

namespace {

constexpr size_t kChunkBytes = 32 << 10, kMostSpareChunks = 256;

// Its nodes follow it. A node finds it by rounding its own address down.
struct alignas(64) Chunk {
  static constexpr int64_t kNodes = (kChunkBytes - 64) / sizeof(Node);
  // Those that are alive, and those that are yet to be made.
  std::atomic<int64_t> nodes{kNodes};
};

struct Spares {
  std::mutex mutex;
  std::vector<void*> chunks;
};

Spares& spares() {
  static auto& all = *new Spares;
  return all;
}

Chunk* new_chunk() {
  // Only trying the lock keeps a forked child from waiting for a thread that it does not have.
  const std::unique_lock lock(spares().mutex, std::try_to_lock);
  std::vector<void*>& chunks = spares().chunks;
  if (lock) chunks.reserve(kMostSpareChunks);
  if (!lock || chunks.empty())
    return new (::operator new(kChunkBytes, std::align_val_t{kChunkBytes})) Chunk;
  auto* chunk = new (chunks.back()) Chunk;
  chunks.pop_back();
  return chunk;
}

void release(Chunk* chunk, int64_t nodes) noexcept {
  if (chunk->nodes.fetch_sub(nodes, std::memory_order_acq_rel) != nodes) return;
  const std::unique_lock lock(spares().mutex, std::try_to_lock);
  std::vector<void*>& chunks = spares().chunks;
  if (lock && chunks.size() < chunks.capacity()) return chunks.push_back(chunk);
  ::operator delete(chunk, std::align_val_t{kChunkBytes});
}

struct Cursor {
  Chunk* chunk;
  int64_t left;
};
thread_local constinit Cursor cursor{};

struct ReleaseAtThreadExit {
  ~ReleaseAtThreadExit() {
    if (cursor.left > 0) release(cursor.chunk, std::exchange(cursor.left, 0));
  }
};

}  // namespace

void* take_node_memory() {
  Cursor& own = cursor;
  if (own.left == 0) {
    thread_local const ReleaseAtThreadExit guard;
    own = {new_chunk(), Chunk::kNodes};
  }
  auto* memory =
      reinterpret_cast<std::byte*>(own.chunk + 1) + (Chunk::kNodes - own.left--) * sizeof(Node);
  for (size_t line = 0; line < sizeof(Node); line += 64)
    __builtin_prefetch(memory + 2 * sizeof(Node) + line, 1);
  return memory;
}

void give_node_memory(void* memory) noexcept {
  const size_t offset = reinterpret_cast<uintptr_t>(memory) % kChunkBytes;
  release(reinterpret_cast<Chunk*>(static_cast<std::byte*>(memory) - offset), 1);
}

#endif

}  // namespace tpu::ir
