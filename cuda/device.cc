#include "device.h"

#include <map>
#include <mutex>

#include "cublas.h"

namespace jax_cutensor {
namespace {

// A value for each device, made once. A failure to make it is not remembered.
template <typename T>
class PerDevice {
 public:
  template <typename Make>
  T Get(int ordinal, Make make) {
    std::lock_guard lock(mutex_);
    auto found = values_.find(ordinal);
    if (found == values_.end()) found = values_.emplace(ordinal, make()).first;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<int, T> values_;
};

// XLA runs in the primary context too, and has initialised the driver.
CUcontext PrimaryContext(int ordinal) {
  static auto* contexts = new PerDevice<CUcontext>;
  return contexts->Get(ordinal, [ordinal] {
    CUdevice device;
    CUcontext context;
    GetDriver().GetDevice(&device, ordinal);
    GetDriver().RetainPrimaryContext(&context, device);
    return context;
  });
}

}  // namespace

ActiveDevice::ActiveDevice(int ordinal) : ordinal_(ordinal) {
  GetDriver().PushContext(PrimaryContext(ordinal));
}

ActiveDevice::~ActiveDevice() {
  CUcontext popped;
  WarnOnFailure([&] { GetDriver().PopContext(&popped); });
}

int ActiveDevice::Attribute(CUdevice_attribute attribute) const {
  CUdevice device;
  int value;
  GetDriver().GetDevice(&device, ordinal_);
  GetDriver().GetDeviceAttribute(&value, attribute, device);
  return value;
}

cutensorHandle_t ActiveDevice::handle() const {
  static auto* handles = new PerDevice<cutensorHandle_t>;
  return handles->Get(ordinal_, [] {
    cutensorHandle_t handle;
    GetCutensor().Create(&handle);
    return handle;
  });
}

void* ActiveDevice::cublas_handle() const {
  static auto* handles = new PerDevice<Cublas::Object>;
  return handles->Get(ordinal_, [] {
    Cublas::Object handle;
    GetCublas().Create(&handle);
    return handle;
  });
}

}  // namespace jax_cutensor
