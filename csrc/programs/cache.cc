#include "programs/cache.h"

#include <chrono>

#include "diagnostics/progress.h"
#include "host/interrupt.h"
#include "host/machine.h"
#include "host/settings.h"
#include "ir/donation.h"
#include "pjrt/compile_options.h"

namespace tpu::programs {
namespace {

using diagnostics::Timeline;
using diagnostics::Track;
using Clock = std::chrono::steady_clock;

// XLA:CPU maps several regions for each program, and Linux allows a process about 65,000.
constexpr size_t kMostPrograms = 512;
constexpr size_t kMostCompiles = 64;

std::vector<ir::Dims> shapes_of(const std::vector<ir::Value>& values) {
  std::vector<ir::Dims> shapes;
  shapes.reserve(values.size());
  for (const ir::Value& value : values) shapes.push_back(value.shape());
  return shapes;
}

}  // namespace

struct ProgramCache::Compile {
  Clock::time_point start = Clock::now();
  std::shared_ptr<Program> program;
  std::unique_ptr<diagnostics::Dump> dump;
  std::string stablehlo, options;
  int64_t lines = 0;
  // Gives the seconds that it took, once `program` has its executable.
  std::promise<double> promise;
  std::shared_future<double> done = promise.get_future();
};

ProgramCache::ProgramCache(platform::Platforms& platforms, const platform::Backend& backend,
                           diagnostics::Diagnostics& diagnostics)
    : platforms_(platforms),
      backend_(backend),
      diagnostics_(diagnostics),
      disk_(settings::cache_directory(), settings::cache_bytes(), backend.fingerprint,
            [&diagnostics](std::string text) { diagnostics.reports.warn(std::move(text)); }),
      memory_(kMostPrograms),
      compiles_(kMostCompiles) {}

ProgramPtr ProgramCache::from_memory(const Hash& key) {
  const std::scoped_lock lock(mutex_);
  const ProgramPtr* program = memory_.find(key);
  if (program == nullptr) return nullptr;
  ++diagnostics_.metrics.cache_hits_memory;
  return *program;
}

ProgramPtr ProgramCache::remember(const ProgramPtr& program) {
  ProgramPtr evicted;
  const std::scoped_lock lock(mutex_);
  ProgramPtr& entry = memory_.find_or_add(program->key, evicted);
  return entry ? entry : entry = program;
}

void ProgramCache::clear_memory() {
  RecentMap<Hash, ProgramPtr> dropped(kMostPrograms);
  const std::scoped_lock lock(mutex_);
  std::swap(memory_, dropped);
}

ProgramPtr ProgramCache::from_disk(const Recipe& recipe) {
  // Only the compiler can dump what it made of a program.
  const auto entry = settings::dump_directory() ? std::nullopt : disk_.read(recipe.key);
  if (!entry) return nullptr;
  const Timeline::Scope span(diagnostics_.timeline, Track::Compiles, "load from the disk cache");
  ProgramPtr program;
  try {
    program = std::make_shared<Program>(Program::deserialize(recipe.key, *entry, backend_.client));
  } catch (const std::exception&) {
    return nullptr;  // Compiling again replaces the entry.
  }
  if (auto* verifier = platforms_.verifier())
    verifier->verify(recipe.graph(), program->donations, recipe.ranks);
  ++diagnostics_.metrics.cache_hits_disk;
  return remember(program);
}

ProgramPtr ProgramCache::find_or_compile(const Recipe& recipe, const std::string& reason) {
  ProgramPtr program = from_memory(recipe.key);
  if (!program) program = from_disk(recipe);
  return program ? program : compile(recipe, reason);
}

std::shared_ptr<ProgramCache::Compile> ProgramCache::lower(const Recipe& recipe,
                                                           const ir::Graph& graph) {
  auto compile = std::make_shared<Compile>();
  compile->program = std::make_shared<Program>(Program{
      .parameter_shapes = shapes_of(graph.parameters),
      .result_shapes = shapes_of(graph.results),
      .donations = ir::pair_donations(graph, recipe.donatable),
      .key = recipe.key,
  });
  compile->dump = std::make_unique<diagnostics::Dump>(recipe.key.hex(), diagnostics_.reports);
  compile->stablehlo = backend_.platform->to_stablehlo(
      graph, compile->program->donations, platform::observe_passes(diagnostics_, *compile->dump));
  compile->lines = std::ranges::count(compile->stablehlo, '\n');
  pjrt::Options flags = backend_.platform->compiler_flags(graph);
  flags.insert(flags.end(), recipe.flags.begin(), recipe.flags.end());
  compile->dump->add_stablehlo(compile->stablehlo, flags);
  compile->options = pjrt::compile_options(flags, recipe.devices);
  return compile;
}

// On a thread of its own, so that Ctrl-C can end the wait for it.
void ProgramCache::run(Compile& compile) {
  Program& program = *compile.program;
  try {
    const auto dump = std::move(compile.dump);
    program.executable = backend_.client.compile(std::move(compile.stablehlo), compile.options);
  } catch (const std::exception&) {
    forget(compile);
    return compile.promise.set_exception(std::current_exception());
  }
  program.temporary_bytes = program.executable.temporary_bytes();
  const double seconds = std::chrono::duration<double>(Clock::now() - compile.start).count();
  ++diagnostics_.metrics.compilations;
  diagnostics_.metrics.compile_seconds += seconds;
  try {
    if (disk_.enabled()) disk_.write(program.key, program.serialize());
  } catch (const std::exception& error) {
    diagnostics_.reports.warn(str("a compiled program cannot be saved: ", error.what()));
  }
  compile.promise.set_value(seconds);
}

void ProgramCache::forget(const Compile& compile) {
  const std::scoped_lock lock(mutex_);
  if (auto* entry = compiles_.find(compile.program->key); entry && entry->get() == &compile)
    *entry = nullptr;
}

ProgramPtr ProgramCache::compile(const Recipe& recipe, const std::string& reason) {
  const Timeline::Scope span(diagnostics_.timeline, Track::Compiles, "compile");
  const ir::Graph graph = recipe.graph();
  const std::shared_ptr<Compile> own = lower(recipe, graph);
  std::shared_ptr<Compile> compile, evicted;
  {
    const std::scoped_lock lock(mutex_);
    if (const ProgramPtr* program = memory_.find(recipe.key)) return *program;
    std::shared_ptr<Compile>& entry = compiles_.find_or_add(recipe.key, evicted);
    compile = entry ? entry : entry = own;
  }
  {
    const diagnostics::Progress progress(str("compiling ", compile->lines, " lines: ", reason));
    // The compiler's threads cannot reuse what this one freed, such as a model's weights on the
    // host, nor this one what they will free. Either can be hundreds of megabytes.
    constexpr int64_t kLongProgram = 500;
    if (compile->lines > kLongProgram) host::release_free_heap();
    try {
      if (compile == own) host::detach([this, own] { run(*own); });
    } catch (const std::exception&) {
      forget(*own);
      own->promise.set_exception(std::current_exception());
    }
    host::await(compile->done);
    if (compile->lines > kLongProgram) host::release_free_heap();
  }
  const auto milliseconds = static_cast<int64_t>(compile->done.get() * 1000);
  if (compile == own)
    diagnostics_.reports.note_compile(
        str(compile->lines, " lines in ", milliseconds, " ms: ", reason));
  if (auto* verifier = platforms_.verifier())
    verifier->verify(graph, compile->program->donations, recipe.ranks);
  ProgramPtr program = remember(compile->program);
  forget(*compile);
  return program;
}

}  // namespace tpu::programs
