#include "platform/tpu/flash_exporter.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "diagnostics/metrics.h"
#include "host/disk_cache.h"
#include "host/settings.h"
#include "runtime/backend.h"

namespace tpu::runtime {
namespace {

// Takes any amount of a child's output, with nobody reading meanwhile.
class MemoryFile {
 public:
  MemoryFile() : descriptor_(memfd_create("torch_tpu", MFD_CLOEXEC)) {}
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  std::string contents() const {
    std::ostringstream text;
    text << std::ifstream(str("/proc/self/fd/", descriptor_)).rdbuf();
    return text.str();
  }

 private:
  int descriptor_;
};

std::string output_of(std::vector<std::string> command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  const MemoryFile output, errors;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.descriptor(), STDERR_FILENO);
  pid_t child = 0;
  const int refusal = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  TPU_REQUIRE(refusal == 0, "cannot run ", command[0]);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  std::string text = output.contents();
  TPU_REQUIRE(status == 0 && !text.empty(), errors.contents());
  return text;
}

}  // namespace

std::shared_ptr<const ir::Foreign> export_flash_kernel(const std::vector<std::string>& arguments) {
  const Installation& installed = installation();
  if (installed.flash_command.empty()) return nullptr;
  static std::mutex mutex;
  static auto& exported = *new std::unordered_map<Hash, std::shared_ptr<const ir::Foreign>>;
  const std::scoped_lock lock(mutex);
  const Hash key = flash_fingerprint().add(join(arguments));
  if (const auto found = exported.find(key); found != exported.end()) return found->second;

  const auto id = static_cast<int64_t>(key.word() >> 1);
  DiskCache disk(settings::cache_directory(), settings::cache_bytes(), {});
  std::optional<std::string> text = disk.read(key);
  if (!text) {
    std::vector<std::string> command = installed.flash_command;
    command.push_back(ir::Foreign::symbol(id));
    command.insert(command.end(), arguments.begin(), arguments.end());
    try {
      text = output_of(std::move(command));
    } catch (const Error& error) {
      report(Report::Kind::Warning,
             str("JAX could not export the flash attention kernel, so attention "
                 "is plain StableHLO: ",
                 error.what()));
      return exported[key] = nullptr;
    }
    disk.write(key, *text);
  }
  return exported[key] = std::make_shared<ir::Foreign>(ir::Foreign{id, *text, *text});
}

}  // namespace tpu::runtime
