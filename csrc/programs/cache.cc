#include "programs/cache.h"

#include <chrono>

#include "diagnostics/metrics.h"
#include "diagnostics/progress.h"
#include "diagnostics/timeline.h"
#include "host/interrupt.h"
#include "host/machine.h"
#include "host/settings.h"
#include "ir/donation.h"
#include "pjrt/compile_options.h"
#include "platform/tpu/compiler.h"
#include "programs/dump.h"
#include "runtime/backend.h"

namespace tpu::runtime {
namespace {

// XLA:CPU maps several regions for each program, and Linux allows a process about 65,000.
constexpr size_t kMostPrograms = 512;

std::vector<ir::Dims> shapes_of(const std::vector<ir::Value>& values) {
  std::vector<ir::Dims> shapes;
  shapes.reserve(values.size());
  for (const ir::Value& value : values) shapes.push_back(value.shape());
  return shapes;
}

std::string serialize(const Program& program) {
  EntryWriter entry;
  entry.list(std::array{std::ssize(program.result_shapes), program.temporary_bytes});
  entry.list(program.donations);
  for (const ir::Dims& shape : program.parameter_shapes) entry.list(shape);
  for (const ir::Dims& shape : program.result_shapes) entry.list(shape);
  return entry.finish(program.executable.serialize());
}

Program deserialize(const Hash& key, std::string_view bytes) {
  EntryReader entry(bytes);
  const auto read_shapes = [&](int64_t count) {
    std::vector<ir::Dims> shapes;
    while (std::ssize(shapes) < count) {
      const auto sizes = entry.list();
      shapes.emplace_back(sizes.begin(), sizes.end());
    }
    return shapes;
  };
  const auto header = entry.list();
  Program program{.donations = entry.list(), .temporary_bytes = header.at(1), .key = key};
  program.parameter_shapes = read_shapes(std::ssize(program.donations));
  program.result_shapes = read_shapes(header.at(0));
  program.executable = Backend::get().client().deserialize(entry.rest());
  return program;
}

std::future<pjrt::Executable> start_compiling(const Recipe& recipe, std::string stablehlo,
                                              pjrt::Options flags) {
  const auto task = std::make_shared<std::packaged_task<pjrt::Executable()>>(
      [name = recipe.key.hex(), devices = recipe.devices, stablehlo = std::move(stablehlo),
       flags = std::move(flags)]() mutable {
        const Dump dump(name, stablehlo, flags);
        return Backend::get().client().compile(std::move(stablehlo),
                                               pjrt::compile_options(flags, devices));
      });
  std::future<pjrt::Executable> executable = task->get_future();
  detach([task] { (*task)(); });
  return executable;
}

}  // namespace

pjrt::Execution Program::execute(int device, std::span<PJRT_Buffer* const> arguments,
                                 std::span<const int64_t> kept, int launch_id) const {
  const int64_t start = timeline::is_on() ? timeline::now() : 0;
  pjrt::Execution execution = executable.execute(Backend::get().device(device), arguments,
                                                 result_shapes.size(), kept, launch_id);
  ++metrics().executions;
  if (start != 0) {
    execution.done.on_ready([start, device, name = "program " + key.hex()] {
      timeline::add({timeline::Track::Executions, name, device, start, timeline::now()});
    });
  }
  return execution;
}

ProgramCache& ProgramCache::get() {
  static auto& cache = *new ProgramCache;
  return cache;
}

ProgramCache::ProgramCache()
    : memory_(kMostPrograms),
      disk_(settings::cache_directory(), settings::cache_bytes(), Backend::get().fingerprint()) {}

ProgramPtr ProgramCache::from_memory(const Hash& key) {
  const ProgramPtr* program = memory_.find(key);
  if (program == nullptr) return nullptr;
  ++metrics().cache_hits_memory;
  return *program;
}

ProgramPtr ProgramCache::from_disk(const Recipe& recipe) {
  // Only the compiler can dump what it made of a program.
  const auto entry = settings::dump_directory() ? std::nullopt : disk_.read(recipe.key);
  if (!entry) return nullptr;
  const timeline::Scope span(timeline::Track::Compiles, "load from the disk cache");
  ProgramPtr program;
  try {
    program = std::make_shared<Program>(deserialize(recipe.key, *entry));
  } catch (const std::exception&) {
    return nullptr;  // Compiling again replaces the entry.
  }
  if (const TpuCompiler* verifier = TpuCompiler::get())
    verifier->verify(recipe.graph(), program->donations, recipe.ranks);
  ++metrics().cache_hits_disk;
  return memory_[recipe.key] = program;
}

ProgramPtr ProgramCache::find_or_compile(const Recipe& recipe, const std::string& reason) {
  ProgramPtr program = from_memory(recipe.key);
  if (!program) program = from_disk(recipe);
  return program ? program : compile(recipe, reason);
}

ProgramPtr ProgramCache::compile(const Recipe& recipe, const std::string& reason) {
  const timeline::Scope span(timeline::Track::Compiles, "compile");
  const Backend& backend = Backend::get();
  const ir::Graph graph = recipe.graph();
  const auto program = std::make_shared<Program>(Program{
      .parameter_shapes = shapes_of(graph.parameters),
      .result_shapes = shapes_of(graph.results),
      .donations = ir::pair_donations(graph, recipe.donatable),
      .key = recipe.key,
  });

  const auto start = std::chrono::steady_clock::now();
  std::string stablehlo = backend.target().to_stablehlo(graph, program->donations);
  const auto lines = std::ranges::count(stablehlo, '\n');

  pjrt::Options flags = backend.target().compiler_flags(graph);
  flags.insert(flags.end(), recipe.flags.begin(), recipe.flags.end());
  {
    const Progress progress(str("compiling ", lines, " lines: ", reason));
    // The compiler's threads cannot reuse what this one freed, such as a model's weights on the
    // host, nor this one what they will free. Either can be hundreds of megabytes.
    constexpr int64_t kLongProgram = 500;
    if (lines > kLongProgram) release_free_heap();
    // One compile that was interrupted is kept, since the same program usually comes again.
    if (!compiling_.valid() || compiling_key_ != recipe.key) {
      compiling_key_ = recipe.key;
      compiling_ = start_compiling(recipe, std::move(stablehlo), std::move(flags));
    }
    await(compiling_);
    program->executable = compiling_.get();
    if (lines > kLongProgram) release_free_heap();
  }
  program->temporary_bytes = program->executable.temporary_bytes();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  ++metrics().compilations;
  metrics().compile_seconds += elapsed.count();
  report(Report::Kind::Compilation,
         str(lines, " lines in ", static_cast<int64_t>(elapsed.count() * 1000), " ms: ", reason));

  if (const TpuCompiler* verifier = TpuCompiler::get())
    verifier->verify(graph, program->donations, recipe.ranks);
  try {
    if (disk_.enabled()) disk_.write(recipe.key, serialize(*program));
  } catch (const Error& error) {
    report(Report::Kind::Warning, str("a compiled program cannot be saved: ", error.what()));
  }
  return memory_[recipe.key] = program;
}

}  // namespace tpu::runtime
