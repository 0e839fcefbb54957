// Ops always record the same nodes into the same slots. What then becomes of those is up to the
// thread's executor, of which there are three:
//
//   Runner   compiles and launches them.
//   DryRun   notes the programs that would run, for the planner.
//   Capture  keeps them, to be run later and many times.
#pragma once

#include <functional>

#include "collectives/group.h"
#include "pjrt/plugin.h"
#include "programs/selector.h"
#include "runtime/launch.h"
#include "shapes/trace.h"

namespace tpu::runtime {

struct Device;

// A trace, with all that one launch of it needs.
struct Request {
  Device& device;
  const shapes::Trace& trace;
  // The Data nodes that stand for the trace's inputs this time, and which of them it may overwrite.
  const std::vector<const ir::Node*>& inputs;
  const std::vector<bool>& donatable;
  // The words of its scalars.
  std::vector<uint32_t> scalars;
  // For the compiler, besides the platform's own.
  pjrt::Options flags;
  // Whether it is a graph that the user has captured, to replay it often.
  bool is_replay = false;
  // Its program, if the ranks have agreed on one already.
  const programs::Selection* agreed = nullptr;
};

// The nodes at some positions of a trace.
std::vector<const ir::Node*> nodes_at(const shapes::Trace& trace,
                                      const std::vector<int32_t>& positions);

// A request for which all that takes long has been done.
class Prepared {
 public:
  virtual ~Prepared() = default;
  // Gives the outputs. It is told anew what is donatable, which may have become less.
  //
  // If a block cannot be launched, this throws and nothing has changed. But once an earlier block
  // has overwritten an input, its results are all that is left of that. Then this gives the outputs
  // that it has, null for the others, and sets `failure`.
  virtual std::vector<ir::Value> launch(const std::vector<bool>& donatable) = 0;

  std::exception_ptr failure;
  // Null in a dry run.
  LaunchPtr launched;
};

class Executor {
 public:
  // This thread's capture, else the dry run if one is under way, else the runner.
  static Executor& current();

  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  // Whether cuts take the slots that are made under it.
  const bool runs_what_is_recorded;
  // Whether it gives stand-ins for results, and plays the other ranks of a job.
  const bool is_dry;
  // Whether collectives join the program, as they do under spmd_safe.
  bool fuses_collectives = false;

  // Throws if tensors have no values that the host could see.
  virtual void require_values() const {}
  // Has `value` computed though no tensor holds it, for the sake of its effects.
  virtual void keep(Device& device, ir::Value value) = 0;
  // The two scalars of a random op's key, low word first. `next` advances the generator.
  virtual ir::Values random_key(std::function<uint64_t()> next) = 0;
  // Is told of an op that has to run on the host. False if that is only noted, and no real event.
  virtual bool admit_fallback(const std::string& op) = 0;

  virtual ir::Value upload(Device& device, const void* source, ir::DType dtype,
                           const ir::Dims& shape) = 0;
  virtual void download(const ir::Value& value, void* destination) = 0;
  // May compile and wait. The request must outlive the result.
  virtual std::unique_ptr<Prepared> prepare(const Request& request) = 0;
  // Runs a collective of a ready value as a program of its own, among these members of the group.
  virtual ir::Value exchange(Device& device, collectives::Group& group,
                             const std::vector<int>& members, const ir::Collective& collective,
                             const ir::Value& x) = 0;

 protected:
  Executor(bool runs_what_is_recorded, bool is_dry)
      : runs_what_is_recorded(runs_what_is_recorded), is_dry(is_dry) {}

  // Makes `executor` this thread's own, and gives the one before. Null stands for none.
  static Executor* install(Executor* executor);
  static ir::Values key_words(uint64_t key);
};

}  // namespace tpu::runtime
