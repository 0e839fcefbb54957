#include "host/subprocess.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "support/error.h"

namespace tpu::host {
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

}  // namespace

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

}  // namespace tpu::host
