// Gives the runtime's timeline to torch.profiler, as a plugin of Kineto.
#include "torch/dispatch/registration.h"

#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)
#define USE_KINETO
#define FMT_HEADER_ONLY
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include <charconv>
#include <sstream>

#include "runtime/runtime.h"

namespace tpu::device {
namespace {

using diagnostics::Span;
using diagnostics::Track;
using libkineto::ActivityType;

constexpr std::array kTrackNames = {"Recording", "Compiles", "Executions", "Transfers"};

// Only what occupies the device counts as its time in the profiler's tables.
ActivityType type_of(Track track) {
  return track == Track::Executions  ? ActivityType::CONCURRENT_KERNEL
         : track == Track::Transfers ? ActivityType::GPU_MEMCPY
                                     : ActivityType::PRIVATEUSE1_DRIVER;
}

int32_t row_of(const Span& span) {
  return span.device * static_cast<int32_t>(kTrackNames.size()) + static_cast<int32_t>(span.track);
}

// TpuProfilerConfig writes "torch_tpu" and then each field in hexadecimal, with colons between.
// Kineto reads its configuration by lines and knows comments, so a path cannot go in as it is.
diagnostics::PluginProfile parse_profile(const std::string& config) {
  diagnostics::PluginProfile profile;
  std::istringstream fields(config);
  std::string digits;
  if (!std::getline(fields, digits, ':') || digits != "torch_tpu") return profile;
  for (std::string* field : {&profile.directory, &profile.worker, &profile.options}) {
    std::getline(fields, digits, ':');
    field->assign(digits.size() / 2, '\0');
    for (size_t i = 0; i < field->size(); ++i) {
      uint8_t byte = 0;
      std::from_chars(&digits[2 * i], &digits[2 * i + 2], byte, 16);
      (*field)[i] = static_cast<char>(byte);
    }
  }
  return profile;
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(diagnostics::PluginProfile profile) : profile_(std::move(profile)) {}

  void start() override {
    runtime::Runtime& runtime = runtime::Runtime::get();
    runtime.diagnostics.timeline.start([&]() -> auto& { return runtime.backend().client.plugin(); },
                                       profile_);
  }
  void stop() override { spans_ = runtime::Runtime::get().diagnostics.timeline.stop(); }
  std::vector<std::string> errors() override { return {}; }

  void processTrace(libkineto::ActivityLogger& logger) override {
    for (const Span& span : spans_) {
      buffer_->emplace_activity(buffer_->span, type_of(span.track), span.name);
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = span.start;
      activity.endTime = span.end;
      activity.resource = activity.threadId = row_of(span);
      if (span.bytes > 0) activity.addMetadata("bytes", span.bytes);
      activity.log(logger);
    }
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    constexpr int64_t kAfterTheHost = 5'000'000;
    return std::make_unique<libkineto::DeviceInfo>(0, kAfterTheHost, "torch_tpu", "tpu");
  }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::vector<libkineto::ResourceInfo> rows;
    std::set<int32_t> seen;
    for (const Span& span : spans_) {
      if (!seen.insert(row_of(span)).second) continue;
      rows.push_back({row_of(span), row_of(span), 0,
                      "tpu:" + std::to_string(span.device) + " " +
                          kTrackNames.at(static_cast<size_t>(span.track))});
    }
    return rows;
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }

 private:
  diagnostics::PluginProfile profile_;
  std::vector<Span> spans_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  using Types = std::set<ActivityType>;
  using SessionPtr = std::unique_ptr<libkineto::IActivityProfilerSession>;

  const std::string& name() const override { return name_; }
  const Types& availableActivities() const override { return types_; }
  SessionPtr configure(const Types& wanted, const libkineto::Config& config) override {
    if (!std::ranges::includes(wanted, types_)) return nullptr;
    return std::make_unique<Session>(parse_profile(config.getCustomConfig()));
  }
  SessionPtr configure(int64_t /*start*/, int64_t /*duration*/, const Types& wanted,
                       const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "torch_tpu";
  Types types_{ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY,
               ActivityType::PRIVATEUSE1_DRIVER};
};

}  // namespace

void register_profiler() { torch::profiler::impl::RegisterPrivateUse1Profiler<Profiler>(); }

}  // namespace tpu::device
#else
// Older versions of torch take no such plugin.
void tpu::device::register_profiler() {}
#endif
