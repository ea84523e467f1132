// Kernels for the simulated cards. Each has a real GPU kernel's types and host-memory arguments,
// which are all that placement depends on, and computes with the CPU's kernel.
#pragma once

#include "devices.h"
#include "tensorflow/core/common_runtime/function.h"
#include "tensorflow/core/framework/kernel_def.pb.h"
#include "tensorflow/core/framework/node_properties.h"

namespace simulated_gpu {

using tensorflow::OpKernelConstruction;

class OnCpu : public OpKernel {
 public:
  OnCpu(OpKernelConstruction* context, OpKernel* inner) : OpKernel(context), inner_(inner) {}
  void Compute(OpKernelContext* context) override { inner_->Compute(context); }

 private:
  std::unique_ptr<OpKernel> inner_;
};

class AsyncOnCpu : public AsyncOpKernel {
 public:
  AsyncOnCpu(OpKernelConstruction* context, OpKernel* inner)
      : AsyncOpKernel(context), inner_(inner) {}
  void ComputeAsync(OpKernelContext* context, DoneCallback done) override {
    inner_->AsAsync()->ComputeAsync(context, std::move(done));
  }

 private:
  std::unique_ptr<OpKernel> inner_;
};

// An op that only a real card can run, such as cuDNN's LSTM. It is placed, and fails when it runs.
class CardOnly : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* context) override {
    context->SetStatus(absl::UnimplementedError(type_string() + " needs a real GPU"));
  }
};

// The parts meet by the real kernel's key, so an all-reduce that lacks one hangs here too.
class NcclAllReduce : public AsyncOpKernel {
 public:
  using AsyncOpKernel::AsyncOpKernel;

  void ComputeAsync(OpKernelContext* context, DoneCallback done) override {
    const std::vector<Part> parts = Meet({context, std::move(done)});
    if (parts.empty()) return;
    Tensor sum(context->input(0).dtype(), context->input(0).shape());
    std::memset(sum.data(), 0, sum.TotalBytes());
    for (const Part& part : parts) Add(part.context->input(0), sum);
    for (const Part& part : parts) {
      Tensor* output = nullptr;
      const absl::Status status = part.context->allocate_output(0, sum.shape(), &output);
      if (status.ok()) std::memcpy(output->data(), sum.data(), sum.TotalBytes());
      part.context->SetStatus(status);
      part.done();
    }
  }

 private:
  struct Part {
    OpKernelContext* context;
    DoneCallback done;
  };

  // All parts in the order of their devices if this one is the last to come, and else none.
  std::vector<Part> Meet(Part own) {
    static auto& mutex = *new std::mutex;
    static auto& waiting = *new std::map<std::string, std::vector<Part>>;
    const auto frame = own.context->frame_iter();
    const std::string key = absl::StrCat(def().attr().at("shared_name").s(), ";",
                                         own.context->step_id(), ";", frame.frame_id, ":",
                                         frame.iter_id);
    std::lock_guard<std::mutex> lock(mutex);
    waiting[key].push_back(std::move(own));
    if (static_cast<int64_t>(waiting[key].size()) < def().attr().at("num_devices").i()) return {};
    std::vector<Part> parts = std::move(waiting.extract(key).mapped());
    std::sort(parts.begin(), parts.end(), [](const Part& left, const Part& right) {
      return left.context->device()->name() < right.context->device()->name();
    });
    return parts;
  }

  static void Add(const Tensor& term, Tensor& sum) {
    switch (sum.dtype()) {  // the op has no other types
      case tensorflow::DT_HALF: return AddAs<Eigen::half>(term, sum);
      case tensorflow::DT_FLOAT: return AddAs<float>(term, sum);
      case tensorflow::DT_DOUBLE: return AddAs<double>(term, sum);
      case tensorflow::DT_INT32: return AddAs<int32_t>(term, sum);
      default: return AddAs<int64_t>(term, sum);
    }
  }

  template <class T>
  static void AddAs(const Tensor& term, Tensor& sum) {
    const T* from = static_cast<const T*>(term.data());
    T* to = static_cast<T*>(sum.data());
    for (int64_t i = 0, count = sum.NumElements(); i < count; i++) to[i] += from[i];
  }
};

inline OpKernel* CreateKernel(OpKernelConstruction* context) {
  if (context->def().op() == "NcclAllReduce") return new NcclAllReduce(context);
  Twin* twin = &static_cast<Card*>(context->device()->UnderlyingDevice())->twin;
  std::shared_ptr<const tensorflow::NodeProperties> node;
  OpKernel* inner = nullptr;
  absl::Status status = tensorflow::NodeProperties::CreateFromNodeDef(
      context->def(), tensorflow::OpRegistry::Global(), &node);
  if (status.ok()) {
    status = CreateOpKernel(tensorflow::DeviceType("CPU"), twin, twin->GetAllocator({}),
                            context->function_library(), context->resource_manager(), node,
                            context->graph_def_version(), &inner);
  }
  if (!status.ok()) return new CardOnly(context);
  if (inner->AsAsync()) return new AsyncOnCpu(context, inner);
  return new OnCpu(context, inner);
}

// Registers every GPU kernel again, at a higher priority.
inline void ReplaceGpuKernels() {
  // Any look-up makes the registry finish its own set-up.
  FindKernelDef("CPU", tensorflow::NodeDef(), nullptr, nullptr).IgnoreError();
  const tensorflow::KernelList all = tensorflow::GetAllRegisteredKernels();
  std::set<std::string> prefer_cpu;  // tf.data's ops do, by a priority that must keep winning
  for (const auto& kernel : all.kernel()) {
    if (kernel.device_type() == "CPU" && kernel.priority()) prefer_cpu.insert(kernel.op());
  }
  for (const auto& kernel : all.kernel()) {
    if (kernel.device_type() != "GPU" || KeepsItsKernel(kernel.op())) continue;
    if (prefer_cpu.count(kernel.op())) continue;
    auto* copy = new tensorflow::KernelDef(kernel);  // the registrar takes it
    copy->set_priority(kernel.priority() + 1);
    if (copy->label() == "JITCompiledKernel") copy->clear_label();
    tensorflow::kernel_factory::OpKernelRegistrar(copy, "SimulatedGpuKernel", CreateKernel);
  }
}

// Has XLA compile a card's programs for the host.
class XlaForHost : public tensorflow::CustomKernelCreator {
 public:
  // Registering this creator deletes TensorFlow's. That has no state but its vtable pointer, so a
  // copy of the pointer serves as the object.
  XlaForHost()
      : vtable_(*reinterpret_cast<void* const*>(tensorflow::GetDefaultCustomKernelCreator())) {}

  bool CanCreateKernel(
      const tensorflow::FunctionLibraryRuntime& runtime,
      const std::shared_ptr<const tensorflow::NodeProperties>& node) const override {
    return original().CanCreateKernel(runtime, node);
  }

  absl::Status CreateKernel(tensorflow::FunctionLibraryRuntime* runtime,
                            const std::shared_ptr<const tensorflow::NodeProperties>& node,
                            std::unique_ptr<OpKernel>* kernel) const override {
    posing_as_cpu = true;
    const absl::Status status = original().CreateKernel(runtime, node, kernel);
    posing_as_cpu = false;
    return status;
  }

 private:
  const CustomKernelCreator& original() const {
    return *reinterpret_cast<const CustomKernelCreator*>(&vtable_);
  }

  void* const vtable_;
};

}  // namespace simulated_gpu
