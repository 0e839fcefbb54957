#include "torch/graphs/graph.h"

#if __has_include(<ATen/core/GraphImplInterface.h>)
#define TORCH_HAS_GRAPH_INTERFACE
#include <ATen/core/GraphImplInterface.h>
#endif

#include <fstream>

#include "ir/build/builder.h"
#include "ir/print.h"
#include "runtime/cut.h"
#include "runtime/function.h"
#include "runtime/runtime.h"
#include "torch/device/guard.h"
#include "torch/tensor/allocator.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"
#include "torch/tensor/tape.h"
#include "torch/tensor/view.h"

namespace tpu::device {

using ir::Value;
using runtime::Function;
using runtime::Slot;

struct Graph::Captured {
  struct Argument {
    c10::Storage storage;
    size_t bytes;
    ir::Type type;
  };
  struct Result {
    c10::Storage storage;
    size_t bytes;
    bool is_new;
  };

  explicit Captured(Tape::Contents contents)
      : device(contents.entries.empty() ? current_device()
                                        : contents.entries[0].storage.device().index()),
        draws(std::move(contents.draws)) {
    std::vector<Value> placeholders;
    std::vector<bool> overwritten;
    std::vector<Function::Result> values;
    for (auto& [storage, placeholder, value, is_new] : contents.entries) {
      TORCH_CHECK(storage.device().index() == device,
                  "a graph is captured on one device, but this one uses tpu:", +device, " and ",
                  storage.device());
      if (placeholder) {
        arguments.push_back(
            {storage, storage.nbytes(), {placeholder.dtype(), placeholder.shape()}});
        placeholders.push_back(placeholder);
        overwritten.push_back(static_cast<bool>(value));
      }
      if (!value) continue;
      results.push_back({storage, storage.nbytes(), is_new});
      // The next replay then finds it as this one did.
      values.push_back({placeholder ? as(value, arguments.back().type) : value, placeholder});
    }
    for (const Function::Result& result : values) graph.results.push_back(result.value);
    function.emplace(device, std::move(placeholders), overwritten, std::move(values),
                     *contents.capture, pjrt::Options(), /*is_replay=*/true);
  }

  static Value as(const Value& x, const ir::Type& type) {
    return reshape(reinterpret(x, type.dtype, ir::product(type.shape)), type.shape);
  }

  static Slot& unresized(const c10::Storage& storage, size_t bytes) {
    TORCH_CHECK(storage.nbytes() == bytes, "a tensor of this graph had ", bytes,
                " bytes when it was captured, and has ", storage.nbytes());
    return slot_of(storage);
  }

  // A replay is all or nothing, like the step of an optimiser. So what it updates is sound either
  // way and gets no doubt, which spares the next replay a wait for this one.
  void replay() {
    Operation operation("a replayed graph", device);
    std::vector<Slot*> given, written;
    given.reserve(arguments.size());
    for (const auto& [storage, bytes, type] : arguments) {
      Slot& slot = *given.emplace_back(&unresized(storage, bytes));
      runtime::DoubtPtr doubt;
      const Value value = slot.get(nullptr, &doubt);
      operation.depend_on(doubt);
      if (!value || value.dtype() != type.dtype || value.shape() != type.shape)
        slot.set(value ? as(value, type) : ir::zeros(type.shape, type.dtype), doubt);
    }
    for (const Result& result : results)
      written.push_back(&unresized(result.storage, result.bytes));
    runtime::cut(device);

    // Or the outputs of two replays would take memory at once.
    static const std::exception_ptr kLost = std::make_exception_ptr(Error(
        ErrorKind::Runtime, "this tensor has no values, since the replay of its graph failed"));
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].is_new) written[i]->spoil(kLost);
    }
    for (Tape::Draws& each : draws) {
      const std::scoped_lock lock(each.generator.mutex());
      *each.state = {each.generator.current_seed(), each.generator.get_offset()};
      each.generator.set_offset(each.generator.get_offset() + each.advance);
    }
    operation.depend_on(function->call(given, written, operation.doubt()));
    for (size_t i = 0; i < results.size(); ++i) {
      written[i]->set_doubt(nullptr);
      if (!function->can_drop(i)) operation.mark(*written[i], nullptr);
    }
    if (runtime::Runtime::get().eager_mode() == EagerMode::DeferNeverAndLaunchBlocking)
      runtime::synchronize(device);
  }

  c10::DeviceIndex device;
  std::vector<Tape::Draws> draws;
  std::vector<Argument> arguments;
  std::vector<Result> results;
  ir::Graph graph;
  std::optional<Function> function;
};

Graph::Graph() = default;

Graph::~Graph() {
  if (tape_ != nullptr && tape_ == Tape::current()) Tape::end();
}

c10::MempoolId_t Graph::new_pool() {
  static std::atomic<c10::CaptureId_t> count{0};
  return {0, ++count};
}

void Graph::begin(c10::MempoolId_t pool) {
  runtime::Runtime::get().backend();
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!captured_ && tape_ == nullptr,
              "this graph has been captured already. Call reset() first, or make a new one");
  tape_ = &Tape::begin(Tape::Purpose::Graph);
  pool_ = pool == c10::MempoolId_t() ? new_pool() : pool;
}

void Graph::end() {
  std::unique_lock lock(mutex_);
  TORCH_CHECK(tape_ != nullptr && tape_ == Tape::current(),
              "capture_end needs a capture_begin of the same graph on the same thread");
  tape_ = nullptr;
  lock.unlock();
  auto made = std::make_shared<Captured>(Tape::end());
  lock.lock();
  captured_.swap(made);
}

std::shared_ptr<Graph::Captured> Graph::captured(const char* action) const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(captured_, action, " needs a graph that has been captured");
  return captured_;
}

void Graph::instantiate() const { captured("instantiate")->function->prepare(); }

void Graph::replay() {
  TORCH_CHECK(runtime::Executor::current().runs_what_is_recorded,
              "a graph cannot be replayed while another is being captured");
  captured("replay")->replay();
}

void Graph::reset() {
  std::shared_ptr<Captured> dropped;
  std::unique_lock lock(mutex_);
  TORCH_CHECK(tape_ == nullptr || tape_ == Tape::current(),
              "another thread is capturing this graph");
  dropped.swap(captured_);
  const bool is_capturing = std::exchange(tape_, nullptr) != nullptr;
  lock.unlock();
  if (is_capturing) Tape::end();
}

c10::MempoolId_t Graph::pool() const {
  captured("pool");
  return pool_;
}

void Graph::dump(const std::string& path) const {
  const std::string text = ir::to_text(captured("debug_dump")->graph);
  TORCH_CHECK((std::ofstream(path) << text).flush(), "debug_dump cannot write to ", path);
}

#ifdef TORCH_HAS_GRAPH_INTERFACE
namespace {

class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    translate_errors([&] { graph_.begin(pool); });
  }
  void capture_end() override {
    translate_errors([&] { graph_.end(); });
  }
  void instantiate() override {
    translate_errors([&] { graph_.instantiate(); });
  }
  void replay() override {
    translate_errors([&] { graph_.replay(); });
  }
  void reset() override { graph_.reset(); }
  c10::MempoolId_t pool() const override { return graph_.pool(); }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& path) override { graph_.dump(path); }

 private:
  Graph graph_;
};

}  // namespace

void register_graphs() {
  // The key is the device's name, which is given to PyTorch only after this.
  at::GraphImplRegistry()->Register(
      "TPU", [](const at::GraphImplArgs& /*arguments*/) -> std::unique_ptr<at::GraphImplInterface> {
        return std::make_unique<AcceleratorGraph>();
      });
}
#else
void register_graphs() {}
#endif

}  // namespace tpu::device
