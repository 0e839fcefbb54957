#include "platform/tpu/pallas.h"

#include "host/disk_cache.h"
#include "host/machine.h"
#include "host/settings.h"
#include "host/subprocess.h"
#include "ir/build/builder.h"
#include "support/text.h"

namespace tpu::platform {

using namespace ir;

Hash PallasKernels::fingerprint() const {
  Hash hash;
  for (const std::string& file : exporter_.files) hash.add(host::library_fingerprint(file));
  return hash;
}

std::shared_ptr<const Foreign> PallasKernels::find_or_export(
    const std::vector<std::string>& arguments) {
  const Hash key = fingerprint().add(join(arguments));
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = exported_.find(key); found != exported_.end()) return found->second;
  }
  const auto function = run_exporter(key, arguments);
  const std::scoped_lock lock(mutex_);
  return exported_[key] = function;
}

// JAX runs in a process of its own, so that a cut never needs Python's lock. What it exports is
// kept in the disk cache.
std::shared_ptr<const Foreign> PallasKernels::run_exporter(
    const Hash& key, const std::vector<std::string>& arguments) {
  const auto id = static_cast<int64_t>(key.word() >> 1);
  host::DiskCache disk(settings::cache_directory(), settings::cache_bytes(), {},
                       [this](std::string text) { reports_.warn(std::move(text)); });
  std::optional<std::string> text = disk.read(key);
  if (!text) {
    std::vector<std::string> command = exporter_.command;
    command.push_back(Foreign::symbol(id));
    command.insert(command.end(), arguments.begin(), arguments.end());
    try {
      text = host::output_of(std::move(command));
    } catch (const Error& error) {
      reports_.warn(str("JAX could not export the ", arguments[0],
                        " attention kernel, so attention is plain StableHLO: ", error.what()));
      has_failed_ = true;
      return nullptr;
    }
    disk.write(key, *text);
  }
  return std::make_shared<Foreign>(Foreign{id, *text, *text});
}

Values PallasKernels::call(const Request& request, const std::string& chip) {
  const Mode mode = mode_;
  const bool wanted = mode == Mode::Interpreted || (mode == Mode::On && !chip.empty());
  if (!wanted || exporter_.command.empty()) return {};

  std::vector<std::string> words{std::string(request.name), chip,
                                 str("interpreted=", mode == Mode::Interpreted ? 1 : 0)};
  for (const auto& [name, value] : request.settings) words.push_back(str(name, '=', value));
  Values arguments;
  for (const auto& [name, x] : request.arguments) {
    if (!x) continue;
    words.push_back(str(name, '=', info(x.dtype()).mlir_name, ':', join(x.shape(), ",")));
    arguments.push_back(x);
  }
  const auto function = find_or_export(words);
  return function ? ir::call(function, arguments, request.results) : Values();
}

}  // namespace tpu::platform
