#include "programs/compiler.h"

#include <chrono>
#include <deque>

#include "host/interrupt.h"
#include "host/settings.h"
#include "ir/donation.h"
#include "ir/results.h"
#include "pjrt/compile_options.h"

namespace tpu::programs {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kMostBlocks = 512, kMostJobs = 256;

}  // namespace

class Compiler::Job {
 public:
  Hash key;
  // All but its executable.
  Block block;
  std::unique_ptr<diagnostics::Dump> dump;
  std::string stablehlo;
  pjrt::Options flags;
  std::vector<int64_t> devices;
  int64_t lines = 0;
  std::atomic<bool> is_started{false};
  // Another process that is at it may have been stopped, so it is only waited for until then.
  Clock::time_point patience;
  std::promise<Outcome> promise;
  std::shared_future<Outcome> done = promise.get_future();
};

struct Compiler::Queue {
  Mutex mutex;
  std::deque<JobPtr> jobs;

  JobPtr pop() {
    const std::scoped_lock lock(mutex);
    if (jobs.empty()) return nullptr;
    JobPtr job = std::move(jobs.front());
    jobs.pop_front();
    return job;
  }
  void push(JobPtr job) {
    const std::scoped_lock lock(mutex);
    jobs.push_back(std::move(job));
  }
};

Compiler::Compiler(const platform::Backend& backend, host::DiskCache& disk,
                   diagnostics::Diagnostics& diagnostics)
    : backend_(backend),
      disk_(disk),
      diagnostics_(diagnostics),
      memory_(kMostBlocks),
      jobs_(kMostJobs) {}

BlockPtr Compiler::from_memory(const Hash& key) {
  const std::scoped_lock lock(mutex_);
  const BlockPtr* block = memory_.find(key);
  return block != nullptr ? *block : nullptr;
}

BlockPtr Compiler::from_disk(const Hash& key) {
  // Only the compiler can dump what it made of a block.
  const BlockPtr block = settings::dump_directory() || find_job(key) ? nullptr : load(key);
  return block ? remember(block) : nullptr;
}

BlockPtr Compiler::load(const Hash& key) {
  const auto entry = disk_.read(key);
  if (!entry) return nullptr;
  const diagnostics::Timeline::Scope span(diagnostics_.timeline, diagnostics::Track::Compiles,
                                          "load from the disk cache");
  try {
    return std::make_shared<Block>(Block::deserialize(key, *entry, backend_.client));
  } catch (const std::exception&) {
    return nullptr;  // Compiling again replaces the entry.
  }
}

BlockPtr Compiler::remember(const BlockPtr& block) {
  BlockPtr evicted;
  const std::scoped_lock lock(mutex_);
  BlockPtr& entry = memory_.find_or_add(block->key, evicted);
  return entry ? entry : entry = block;
}

void Compiler::shrink_to(size_t count) {
  std::vector<BlockPtr> evicted;
  const std::scoped_lock lock(mutex_);
  while (memory_.size() > count) evicted.push_back(memory_.evict());
}

void Compiler::clear_memory() {
  RecentMap<Hash, BlockPtr> blocks(kMostBlocks);
  RecentMap<Hash, JobPtr> jobs(kMostJobs);
  const std::scoped_lock lock(mutex_);
  std::swap(memory_, blocks);
  std::swap(jobs_, jobs);
}

Compiler::JobPtr Compiler::find_job(const Hash& key) {
  const std::scoped_lock lock(mutex_);
  const JobPtr* job = jobs_.find(key);
  return job != nullptr ? *job : nullptr;
}

void Compiler::forget(const JobPtr& job) {
  const std::scoped_lock lock(mutex_);
  if (JobPtr* entry = jobs_.find(job->key); entry != nullptr && *entry == job) *entry = nullptr;
}

Compiler::JobPtr Compiler::lower(const BlockSource& source) {
  const platform::Platform& platform = *backend_.platform;
  auto job = std::make_shared<Job>();
  job->key = source.key;
  job->block = {.parameters = ir::types_of(source.graph.parameters),
                .results = ir::types_of(source.graph.results),
                .donations = ir::pair_donations(source.graph, source.donatable),
                .has_collectives = !source.ranks.empty(),
                .key = source.key};
  job->dump = std::make_unique<diagnostics::Dump>(source.key.hex(), diagnostics_.reports);
  ir::Graph graph = source.graph;
  std::vector<int64_t> donations = job->block.donations;
  // For runtime::Device::turn.
  if (job->block.has_collectives && source.devices.empty()) {
    graph.parameters.push_back(ir::make(ir::Op::Parameter, ir::DType::U32, {1}));
    graph.results.push_back(graph.parameters.back());
    donations.push_back(-1);
  }
  job->stablehlo =
      platform.to_stablehlo(graph, donations, platform::observe_passes(diagnostics_, *job->dump));
  job->lines = std::ranges::count(job->stablehlo, '\n');
  // XLA ends the process if it runs out while it compiles.
  constexpr int64_t kBytesToBegin = 16 << 20, kBytesPerLine = 32 << 10;
  platform.require_memory(kBytesToBegin + job->lines * kBytesPerLine, [] {});
  job->flags = platform.compiler_flags(source.graph);
  job->flags.insert(job->flags.end(), source.flags.begin(), source.flags.end());
  job->devices = source.devices;
  job->patience = Clock::now() + 20s + job->lines * 50ms;
  return job;
}

std::vector<Compiler::JobPtr> Compiler::start(const std::vector<const BlockSource*>& sources,
                                              int threads) {
  std::vector<JobPtr> jobs;
  for (const BlockSource* source : sources) {
    const JobPtr known = find_job(source->key);
    jobs.push_back(known ? known : lower(*source));
  }
  const auto queue = std::make_shared<Queue>();
  for (JobPtr& job : jobs) {
    JobPtr evicted, duplicate;
    const std::scoped_lock lock(mutex_);
    JobPtr& entry = jobs_.find_or_add(job->key, evicted);
    if (!job->is_started.exchange(true) && !entry) queue->jobs.push_back(entry = job);
    if (entry) duplicate = std::exchange(job, entry);
  }
  // The longest first, so that the threads end together.
  std::ranges::stable_sort(queue->jobs, std::greater(), &Job::lines);
  threads = std::min(threads, static_cast<int>(queue->jobs.size()));
  for (int started = 0; started < threads; ++started) {
    try {
      host::detach([this, queue] { serve(*queue); });
    } catch (const std::system_error&) {
      serve(*queue);  // The system has no more threads to give.
    }
  }
  return jobs;
}

void Compiler::serve(Queue& queue) {
  while (const JobPtr job = queue.pop()) {
    try {
      std::shared_ptr<void> claim = disk_.try_claim(job->key);
      if (!claim && Clock::now() < job->patience) {
        queue.push(job);
        std::this_thread::sleep_for(10ms);
        continue;
      }
      Outcome outcome = run(*job);
      claim = nullptr;
      job->promise.set_value(std::move(outcome));
    } catch (const std::exception&) {
      forget(job);
      job->promise.set_exception(std::current_exception());
    }
  }
}

Compiler::Outcome Compiler::run(Job& job) {
  const auto dump = std::move(job.dump);
  if (BlockPtr theirs = dump->is_on() ? nullptr : load(job.key)) return {std::move(theirs), 0};
  const auto block = std::make_shared<Block>(std::move(job.block));
  dump->add_stablehlo(job.stablehlo, job.flags);
  block->executable = backend_.client.compile(std::move(job.stablehlo),
                                              pjrt::compile_options(job.flags, job.devices));
  block->temporary_bytes = block->executable.temporary_bytes();
  ++diagnostics_.metrics.blocks_compiled;
  try {
    if (disk_.enabled() && !backend_.platform->has_lost_kernels())
      disk_.write(job.key, block->serialize());
  } catch (const Error& error) {
    diagnostics_.reports.warn(str("a compiled program cannot be saved: ", error.what()));
  }
  return {block, job.lines};
}

int64_t Compiler::lines_of(const Job& job) { return job.lines; }

Compiler::Outcome Compiler::finish(const JobPtr& job) {
  host::await(job->done);
  Outcome outcome = job->done.get();
  outcome.block = remember(outcome.block);
  forget(job);
  return outcome;
}

}  // namespace tpu::programs
