// The functions that Python calls, through ctypes.
#include "kernels.h"

using namespace simulated_gpu;

// It must come before TensorFlow lists its devices.
extern "C" void install(int cards, int megabytes) {
  tensorflow::DeviceFactory::Register("GPU", std::make_unique<CardFactory>(cards, megabytes),
                                      /*priority=*/1000, /*is_pluggable_device=*/true);
  tensorflow::CopyTensor::Register("GPU", "GPU", CopyBetweenCards, /*is_pluggable_device=*/true)
      .IgnoreError();
  tensorflow::RegisterDefaultCustomKernelCreator(new XlaForHost);
  ReplaceGpuKernels();
}

extern "C" void pose_as_cpu(bool posing) { posing_as_cpu = posing; }

// The text is valid until the next call.
extern "C" const char* take_counts() {
  static std::string text;
  text = tally.Take();
  return text.c_str();
}
