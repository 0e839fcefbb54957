#include "runtime/program_cache.h"

#include <chrono>
#include <fstream>

#include "pjrt/compile_options.h"
#include "runtime/backend.h"
#include "runtime/metrics.h"
#include "runtime/settings.h"
#include "runtime/verify.h"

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

Program deserialize(std::string_view bytes) {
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
  Program program{.donations = entry.list(), .temporary_bytes = header.at(1)};
  program.parameter_shapes = read_shapes(std::ssize(program.donations));
  program.result_shapes = read_shapes(header.at(0));
  program.executable = Backend::get().client().deserialize(entry.rest());
  return program;
}

void dump(const Hash& key, const std::string& stablehlo) {
  const auto directory = settings::dump_directory();
  if (!directory) return;
  std::error_code ignored;
  std::filesystem::create_directories(*directory, ignored);
  if (!(std::ofstream(*directory / (key.hex() + ".mlir")) << stablehlo << std::flush)) {
    report(Report::Kind::Warning, str("cannot write to TORCH_TPU_DUMP_DIR, ", directory->string()));
  }
}

}  // namespace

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
  const auto entry = disk_.read(recipe.key);
  if (!entry) return nullptr;
  ProgramPtr program;
  try {
    program = std::make_shared<Program>(deserialize(*entry));
  } catch (const std::exception&) {
    return nullptr;  // Compiling again replaces the entry.
  }
  if (const Verifier* verifier = Verifier::get())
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
  const Backend& backend = Backend::get();
  const ir::Graph graph = recipe.graph();
  const auto program = std::make_shared<Program>(Program{
      .parameter_shapes = shapes_of(graph.parameters),
      .result_shapes = shapes_of(graph.results),
      .donations = ir::pair_donations(graph, recipe.donatable),
  });

  const auto start = std::chrono::steady_clock::now();
  std::string stablehlo = backend.target().to_stablehlo(graph, program->donations);
  const auto lines = std::ranges::count(stablehlo, '\n');
  dump(recipe.key, stablehlo);
  pjrt::Options flags = backend.target().compiler_flags(graph);
  flags.insert(flags.end(), recipe.flags.begin(), recipe.flags.end());
  program->executable =
      backend.client().compile(std::move(stablehlo), pjrt::compile_options(flags, recipe.devices));
  program->temporary_bytes = program->executable.temporary_bytes();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  ++metrics().compilations;
  metrics().compile_seconds += elapsed.count();
  report(Report::Kind::Compilation,
         str(lines, " lines in ", static_cast<int64_t>(elapsed.count() * 1000), " ms: ", reason));

  if (const Verifier* verifier = Verifier::get())
    verifier->verify(graph, program->donations, recipe.ranks);
  try {
    if (disk_.enabled()) disk_.write(recipe.key, serialize(*program));
  } catch (const Error& error) {
    report(Report::Kind::Warning, str("a compiled program cannot be saved: ", error.what()));
  }
  return memory_[recipe.key] = program;
}

}  // namespace tpu::runtime
