// Connects lowerings to the dispatcher, deriving the forms of each op from its schemas.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torch/dispatch/call.h"
#include "torch/dispatch/recording.h"
#include "torch/dispatch/registration.h"
#include "torch/tensor/convert.h"
#include "torch/tensor/operation.h"

namespace tpu::device {
namespace {

using Form = Call::Form;

Form form_of(const c10::FunctionSchema& schema) {
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return Form::Out;
  if (schema.arguments().empty()) return Form::Functional;
  const c10::AliasInfo* alias = schema.arguments()[0].alias_info();
  return alias != nullptr && alias->isWrite() ? Form::InPlace : Form::Functional;
}

bool same_inputs(const c10::FunctionSchema& a, const c10::FunctionSchema& b) {
  const auto inputs = [](const c10::FunctionSchema& schema) {
    return schema.arguments() | std::views::filter(std::not_fn(&c10::Argument::is_out));
  };
  return a.returns().size() == b.returns().size() &&
         std::ranges::equal(inputs(a), inputs(b), [](const auto& x, const auto& y) {
           return *x.real_type() == *y.real_type();
         });
}

class Adapter final : public c10::OperatorKernel {
 public:
  Adapter(const c10::FunctionSchema& schema, Kernel kernel, uint32_t id)
      : name_(schema.name()),
        form_(form_of(schema)),
        argument_count_(schema.arguments().size()),
        result_count_(schema.returns().size()),
        kernel_(std::move(kernel)),
        id_(id) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  c10::Stack* stack) {
    Call call(name_.c_str(), form_, torch::jit::last(*stack, argument_count_), result_count_);
    translate_errors(
        [&] {
          const bool updates = form_ == Form::InPlace && call.argument(0).isTensor();
          const Operation operation(name_.c_str(), call.device(),
                                    updates ? &call.argument(0).toTensor() : nullptr);
          kernel_(call);
        },
        name_);
    Call::Returns returns = call.take_returns();
    torch::jit::drop(*stack, argument_count_);
    for (c10::IValue& result : returns) stack->push_back(std::move(result));
    finish_op(call.device(), id_);
  }

 private:
  std::string name_;
  Form form_;
  size_t argument_count_, result_count_;
  Kernel kernel_;
  uint32_t id_;
};

std::vector<void (*)()>& families() {
  static std::vector<void (*)()> all;
  return all;
}

// Set only while register_lowerings runs.
struct Registry {
  torch::Library& aten;
  std::unordered_multimap<std::string, c10::OperatorName> overloads;
  uint32_t count = 0;

  void add(const c10::OperatorHandle& op, const Kernel& kernel) {
    aten.impl(c10::toString(op.operator_name()).c_str(),
              torch::CppFunction::makeFromBoxedFunctor(
                  std::make_unique<Adapter>(op.schema(), kernel, ++count)));
  }
};
Registry* registry = nullptr;

}  // namespace

OpFamily::OpFamily(void (*definitions)()) noexcept { families().push_back(definitions); }

void define(const char* overload, const Kernel& kernel) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const std::string_view text = overload;
  const size_t dot = std::min(text.find('.'), text.size());
  const std::string name = str("aten::", text.substr(0, dot));
  const c10::OperatorHandle op =
      dispatcher.findSchemaOrThrow(name.c_str(), overload + std::min(dot + 1, text.size()));
  registry->add(op, kernel);
  if (form_of(op.schema()) != Form::Functional) return;

  for (const std::string& related : {name, name + '_'}) {
    for (auto [it, end] = registry->overloads.equal_range(related); it != end; ++it) {
      const auto other = dispatcher.findSchema(it->second);
      // A composite form gets its derivative from the ops that it calls, so it must stay.
      if (other && form_of(other->schema()) != Form::Functional &&
          same_inputs(op.schema(), other->schema()) &&
          !other->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
        registry->add(*other, kernel);
      }
    }
  }
}

void register_lowerings(torch::Library& aten) {
  Registry open{aten};
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    open.overloads.emplace(name.name, name);
  }
  registry = &open;
  for (const auto definitions : families()) definitions();
  registry = nullptr;
}

}  // namespace tpu::device
