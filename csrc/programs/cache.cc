#include "programs/cache.h"

#include <chrono>

#include "diagnostics/progress.h"
#include "host/machine.h"
#include "host/settings.h"
#include "ir/results.h"
#include "pjrt/compile_options.h"

namespace tpu::programs {
namespace {

constexpr size_t kMostPrograms = 512, kMostHeldBlocks = 2048;
constexpr size_t kFewestPrograms = 32, kBlocksBetweenChecks = 8;
// Each takes memory, and XLA spreads a large block over several cores by itself.
constexpr int kMostThreads = 16;

Hash note_key(const Recipe& recipe) { return Hash(recipe.key).add("split"); }

BlockSource source_of(blocks::Split::Block block, const Recipe& recipe) {
  BlockSource source{.graph = std::move(block.graph),
                     .donatable = std::move(block.donatable),
                     .flags = recipe.flags};
  if (!recipe.ranks.empty() && std::ranges::count(ir::topological_order(source.graph),
                                                  ir::Op::Collective, &ir::Node::op) > 0) {
    source.ranks = recipe.ranks;
    source.devices = recipe.devices;
  }
  source.key = ir::hash_of(source.graph)
                   .add_all(source.donatable)
                   .add_all(source.ranks)
                   .add(pjrt::compile_options(source.flags, source.devices));
  return source;
}

ProgramPtr as_new(ProgramPtr program, bool is_new) {
  program->is_new = is_new;
  return program;
}

ProgramPtr whole_program(const BlockPtr& block, blocks::Signature signature) {
  const std::vector<ir::Type>&parameters = block->parameters, &results = block->results;
  return std::make_shared<Program>(
      std::vector{block},
      blocks::whole_schedule(std::ssize(parameters), std::ssize(results), signature),
      std::vector(parameters.begin(), parameters.end() - (signature.words > 0)),
      std::vector(results.begin(), results.end() - (signature.checks > 0)));
}

}  // namespace

// A program whose blocks are being gathered.
struct ProgramCache::Draft {
  explicit Draft(const Recipe& recipe) {
    ir::Graph graph = recipe.graph();
    auto split = blocks::split(graph, recipe.signature, recipe.donatable, recipe.splitting);
    if (split) {
      inputs = ir::types_of(std::span(graph.parameters)
                                .first(graph.parameters.size() - (recipe.signature.words > 0)));
      outputs = ir::types_of(
          std::span(graph.results).first(graph.results.size() - (recipe.signature.checks > 0)));
      schedule = std::move(split->schedule);
      for (blocks::Split::Block& block : split->blocks)
        sources.push_back(source_of(std::move(block), recipe));
    } else {
      sources.push_back({recipe.key, std::move(graph), recipe.donatable, recipe.flags, recipe.ranks,
                         recipe.devices});
    }
    blocks.resize(sources.size());
  }

  // Takes what the caches have, and gives the rest.
  std::vector<const BlockSource*> gather(Compiler& compiler) {
    std::vector<const BlockSource*> missing;
    for (size_t i = 0; i < sources.size(); ++i) {
      blocks[i] = compiler.from_memory(sources[i].key);
      if (blocks[i]) continue;
      blocks[i] = compiler.from_disk(sources[i].key);
      blocks[i] ? void(has_loaded = true) : missing.push_back(&sources[i]);
    }
    return missing;
  }

  std::vector<BlockSource> sources;
  std::vector<BlockPtr> blocks;
  bool has_loaded = false;
  // Only if it was split.
  std::optional<blocks::Schedule> schedule;
  std::vector<ir::Type> inputs, outputs;
};

ProgramCache::ProgramCache(platform::Platforms& platforms, const platform::Backend& backend,
                           diagnostics::Diagnostics& diagnostics)
    : platforms_(platforms),
      diagnostics_(diagnostics),
      disk_(settings::cache_directory(), settings::cache_bytes(), backend.fingerprint,
            [&diagnostics](std::string text) { diagnostics.reports.warn(std::move(text)); }),
      compiler_(backend, disk_, diagnostics),
      memory_(kMostPrograms) {}

ProgramPtr ProgramCache::from_memory(const Hash& key) {
  const std::scoped_lock lock(mutex_);
  const ProgramPtr* program = memory_.find(key);
  if (program == nullptr) return nullptr;
  ++diagnostics_.metrics.cache_hits_memory;
  return *program;
}

// XLA:CPU maps a few regions of memory for each loop of a block, and crashes if Linux refuses one.
void ProgramCache::leave_mappings_free(size_t new_blocks) {
  const size_t unchecked = blocks_since_check_ += new_blocks;
  if (unchecked < kBlocksBetweenChecks) return;
  blocks_since_check_ = 0;
  if (!host::is_short_of_mappings()) return;
  std::vector<ProgramPtr> evicted;
  std::unique_lock lock(mutex_);
  const size_t kept = std::max(memory_.size() / 2, kFewestPrograms);
  while (memory_.size() > kept)
    blocks_in_memory_ -= evicted.emplace_back(memory_.evict())->blocks.size();
  lock.unlock();
  compiler_.shrink_to(kept);
}

ProgramPtr ProgramCache::remember(const Hash& key, const ProgramPtr& program) {
  leave_mappings_free(program->blocks.size());
  std::vector<ProgramPtr> evicted;
  const std::scoped_lock lock(mutex_);
  if (const ProgramPtr* known = memory_.find(key)) return *known;
  blocks_in_memory_ += program->blocks.size();
  while (memory_.size() == kMostPrograms ||
         (memory_.size() > 0 && blocks_in_memory_ > kMostHeldBlocks))
    blocks_in_memory_ -= evicted.emplace_back(memory_.evict())->blocks.size();
  return memory_.find_or_add(key, evicted.emplace_back()) = program;
}

void ProgramCache::replace(const Hash& key, ProgramPtr program) {
  const std::scoped_lock lock(mutex_);
  ProgramPtr* known = memory_.find(key);
  if (known == nullptr) return;
  blocks_in_memory_ += program->blocks.size() - (*known)->blocks.size();
  std::swap(*known, program);
}

void ProgramCache::clear_memory() {
  compiler_.clear_memory();
  RecentMap<Hash, ProgramPtr> dropped(kMostPrograms);
  const std::scoped_lock lock(mutex_);
  std::swap(memory_, dropped);
  blocks_in_memory_ = 0;
}

ProgramPtr ProgramCache::from_disk(const Recipe& recipe) {
  const BlockPtr whole = compiler_.from_disk(recipe.key);
  if (whole && !platforms_.verifier.is_on()) {
    diagnostics_.metrics.cache_hits_disk += recipe.is_counted;
    return as_new(remember(recipe.key, whole_program(whole, recipe.signature)), true);
  }
  if (!whole && !disk_.read(note_key(recipe))) return nullptr;
  Draft draft(recipe);
  if (!draft.gather(compiler_).empty()) return nullptr;
  diagnostics_.metrics.cache_hits_disk += recipe.is_counted;
  return as_new(complete(recipe, draft), true);
}

ProgramPtr ProgramCache::find_or_compile(const Recipe& recipe, const std::string& reason) {
  ProgramPtr program = from_memory(recipe.key);
  if (!program) program = from_disk(recipe);
  return program ? program : compile(recipe, reason);
}

void ProgramCache::prepare(const Recipe& recipe) {
  Draft draft(recipe);
  // One thread, to leave the cores to the work at hand.
  compiler_.start(draft.gather(compiler_), 1);
}

ProgramPtr ProgramCache::compile(const Recipe& recipe, const std::string& reason) {
  const diagnostics::Timeline::Scope span(diagnostics_.timeline, diagnostics::Track::Compiles,
                                          "compile");
  const auto start = std::chrono::steady_clock::now();
  Draft draft(recipe);
  const std::vector<const BlockSource*> missing = draft.gather(compiler_);
  const std::vector<Compiler::JobPtr> jobs =
      compiler_.start(missing, std::min(host::core_count(), kMostThreads));
  int64_t wanted_lines = 0, lines = 0, compiled = 0;
  for (const Compiler::JobPtr& job : jobs) wanted_lines += Compiler::lines_of(*job);
  {
    const diagnostics::Progress progress(str("compiling ", wanted_lines, " lines: ", reason));
    // The compiler's threads cannot reuse what this one freed, such as a model's weights on the
    // host, nor this one what they will free. Either can be hundreds of megabytes.
    constexpr int64_t kLongProgram = 500;
    if (wanted_lines > kLongProgram) host::release_free_heap();
    for (size_t i = 0; i < jobs.size(); ++i) {
      Compiler::Outcome outcome = compiler_.finish(jobs[i]);
      draft.blocks[missing[i] - draft.sources.data()] = std::move(outcome.block);
      lines += outcome.lines;
      compiled += outcome.lines > 0;
    }
    if (wanted_lines > kLongProgram) host::release_free_heap();
  }

  diagnostics::Metrics& metrics = diagnostics_.metrics;
  const bool is_new = draft.has_loaded || !jobs.empty();
  if (compiled == 0) {
    (is_new ? metrics.cache_hits_disk : metrics.cache_hits_memory) += recipe.is_counted;
  } else {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    metrics.compilations += recipe.is_counted;
    metrics.compile_seconds += elapsed.count();
    const std::string parts =
        !draft.schedule ? ""
                        : str(" (", compiled, " of ", draft.blocks.size(), " blocks, for ",
                              draft.schedule->steps.size(), " launches)");
    diagnostics_.reports.note_compile(str(lines, " lines in ",
                                          static_cast<int64_t>(elapsed.count() * 1000), " ms",
                                          parts, ": ", reason));
  }
  if (draft.schedule) disk_.write(note_key(recipe), "");
  return as_new(complete(recipe, draft), is_new);
}

ProgramPtr ProgramCache::complete(const Recipe& recipe, Draft& draft) {
  if (platforms_.verifier.is_on()) {
    for (size_t i = 0; i < draft.sources.size(); ++i)
      platforms_.verifier.verify(draft.sources[i].graph, draft.blocks[i]->donations,
                                 draft.sources[i].ranks);
    ++diagnostics_.metrics.programs_verified;
  }
  if (!draft.schedule)
    return remember(recipe.key, whole_program(draft.blocks[0], recipe.signature));
  return remember(recipe.key,
                  std::make_shared<Program>(std::move(draft.blocks), std::move(*draft.schedule),
                                            std::move(draft.inputs), std::move(draft.outputs)));
}

}  // namespace tpu::programs
