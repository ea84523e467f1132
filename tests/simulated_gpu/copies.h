// Copies to, from and between simulated cards. Each is counted.
#pragma once

#include <cstring>

#include "tally.h"
#include "tensorflow/core/common_runtime/copy_tensor.h"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/platform/env.h"

namespace simulated_gpu {

using tensorflow::Device;
using tensorflow::StatusCallback;
using tensorflow::Tensor;

inline std::string ShortName(const Device* device) {
  return absl::StrCat(device->parsed_name().type, ":", device->parsed_name().id);
}

inline void Copy(const std::string& source, const std::string& destination, absl::string_view name,
                 const Tensor* from, Tensor* to, StatusCallback done) {
  if (!tensorflow::DataTypeCanUseMemcpy(from->dtype())) {  // a real card refuses these too
    const std::string type = tensorflow::DataTypeString(from->dtype());
    return done(absl::InternalError("GPU copy from non-DMA " + type));
  }
  // An edge that only orders two ops carries an empty tensor. Its receiver waits all the same.
  const size_t bytes = from->TotalBytes();
  if (bytes && !to->IsInitialized()) {  // the card was full, which a real one tells in these words
    return done(absl::InternalError("Dst tensor is not initialized."));
  }
  if (source != destination) {
    tally.Note(bytes ? "copy" : "signal", source + ">" + destination, name, bytes);
  }
  if (bytes) std::memcpy(to->data(), from->data(), bytes);
  done(absl::OkStatus());
}

class CopyingContext : public tensorflow::DeviceContext {
 public:
  void CopyCPUTensorToDevice(const Tensor* from, Device* card, Tensor* to, StatusCallback done,
                             bool) const override {
    Copy("host", ShortName(card), "", from, to, done);
  }

  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view name, Device* card, Tensor* to,
                             StatusCallback done) override {
    Copy(ShortName(card), "host", name, from, to, done);
  }

  void CopyTensorInSameDevice(const Tensor* from, Device* card, Tensor* to,
                              StatusCallback done) const override {
    Copy(ShortName(card), ShortName(card), "", from, to, done);
  }

  absl::Status ThenExecute(Device*, stream_executor::Stream*, std::function<void()> work) override {
    tensorflow::Env::Default()->SchedClosure(std::move(work));
    return absl::OkStatus();
  }
};

inline void CopyBetweenCards(tensorflow::DeviceContext*, tensorflow::DeviceContext*, Device* source,
                             Device* destination, tensorflow::AllocatorAttributes,
                             tensorflow::AllocatorAttributes, const Tensor* from, Tensor* to, int,
                             StatusCallback done) {
  Copy(ShortName(source), ShortName(destination), "", from, to, done);
}

}  // namespace simulated_gpu
