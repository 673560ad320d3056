// Stands for another SYCL library, such as PyTorch: it has queues and memory of its own, in the
// default context, and knows nothing of restride.

#include <semaphore>
#include <sycl/sycl.hpp>

namespace {

std::counting_semaphore<> gate(0);

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// `number` is the device's id in DLPack.
sycl::queue* outside_queue(int number, bool is_in_order) {
  const sycl::device device = sycl::device::get_devices().at(number);
  return new sycl::queue(
      device.get_platform().khr_get_default_context(), device,
      is_in_order ? sycl::property_list(sycl::property::queue::in_order()) : sycl::property_list());
}

int32_t* outside_allocate(sycl::queue* queue, int64_t count) {
  return sycl::malloc_device<int32_t>(count, *queue);
}

/// The queue stands still until `outside_resume`.
void outside_pause(sycl::queue* queue) {
  queue->submit([](sycl::handler& handler) { handler.host_task([] { gate.acquire(); }); });
}

void outside_resume() { gate.release(); }

/// Element i becomes `first + i`.
void outside_count(sycl::queue* queue, int32_t* data, int64_t count, int32_t first) {
  queue->parallel_for(sycl::range<1>(count),
                      [=](sycl::id<1> i) { data[i] = first + static_cast<int32_t>(i); });
}

/// False unless it is device memory of this context.
bool outside_read(sycl::queue* queue, int32_t* to, const int32_t* data, int64_t count) {
  if (sycl::get_pointer_type(data, queue->get_context()) != sycl::usm::alloc::device) return false;
  queue->copy(data, to, count).wait();
  return true;
}
}
#pragma GCC visibility pop
