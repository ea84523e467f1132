// Counts what the simulated devices do, until Python takes the counts.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace simulated_gpu {

class Tally {
 public:
  // `what` is a copy's route or an op's device, and `name` the tensor or the op's type.
  void Note(absl::string_view kind, absl::string_view what, absl::string_view name, long bytes) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto& [count, total] = counts_[absl::StrCat(kind, "\t", what, "\t", name)];
    count += 1;
    total += bytes;
  }

  // One line for each thing noted since the last call: kind, what, name, count and bytes.
  std::string Take() {
    std::lock_guard<std::mutex> lock(mutex_);
    std::string text;
    for (const auto& [key, sums] : std::exchange(counts_, {})) {
      absl::StrAppend(&text, key, "\t", sums.first, "\t", sums.second, "\n");
    }
    return text;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::pair<long, long>> counts_;
};

// Never destroyed, as TensorFlow's threads outlive static objects.
inline Tally& tally = *new Tally;

}  // namespace simulated_gpu
